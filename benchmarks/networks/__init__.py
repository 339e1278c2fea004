"""Whole networks, given to every library as the same ONNX model."""
