"""One module for each family of kernels. Each adds launches to a `Work`."""
