"""One training step on whole networks, beside PyTorch."""
