"""Images with one label each, to pre-train backbones."""
