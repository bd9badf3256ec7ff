"""Heads that refine proposals."""
