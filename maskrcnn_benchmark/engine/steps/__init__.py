"""The training step: plain, of fixed shapes, or a user's own."""
