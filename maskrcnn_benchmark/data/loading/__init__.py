"""From data sets to batches: their order, their views, and the threads that make them."""
