"""Whole runs and tests: from a request to frozen settings, and from those to a finished folder."""
