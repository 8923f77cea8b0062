"""Reads ONNX files and `torch.export` programs into the graph."""
