"""detectron2's configs: its keys, their translation into this project's, and its model zoo."""
