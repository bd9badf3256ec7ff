"""The head that classifies proposals and refines their boxes."""
