"""The options of a digest, and the one path by which tensors reach the core."""
