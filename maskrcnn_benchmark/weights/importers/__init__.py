"""Other projects' weights, one module for each source."""
