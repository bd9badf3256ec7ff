"""What a run shows and writes about itself: the console, metrics files, curves and pictures."""
