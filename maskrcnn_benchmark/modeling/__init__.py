"""Networks. Importing the package fills the registries with the built-in components."""

from maskrcnn_benchmark.modeling import detector, fbnet  # noqa: F401
