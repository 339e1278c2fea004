"""The ways to compute a correlation or its filter gradient, each with its cost model."""
