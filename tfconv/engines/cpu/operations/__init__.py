"""Generated kernels for the ops around convolutions."""
