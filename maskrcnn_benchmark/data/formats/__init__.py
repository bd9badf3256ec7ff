"""Annotation formats, one module for each."""
