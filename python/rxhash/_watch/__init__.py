"""Digests inside a training loop, the log of them, and the comparison of two logs."""
