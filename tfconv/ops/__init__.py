"""One module per family of ops: descriptors, shape rules, NumPy evaluations and builders."""
