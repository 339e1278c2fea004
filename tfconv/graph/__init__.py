"""Tensors, the op protocol, shapes and dtypes, traversal and errors."""
