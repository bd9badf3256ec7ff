"""A trained detector as one ONNX graph, and the check that the graph computes the same."""
