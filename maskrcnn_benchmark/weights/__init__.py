"""Checkpoint files, and other projects' weights."""
