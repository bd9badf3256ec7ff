"""What `detector.hub` puts around transformers' query-based detectors."""
