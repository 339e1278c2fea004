"""The generated building blocks that the algorithms share."""
