"""From a graph to a program that is generic in shape and holds no user data."""
