"""From annotation files to batches."""

from maskrcnn_benchmark.data.loading.build import make_data_loader

__all__ = ["make_data_loader"]
