"""Decides which tensor of the expected side goes with which of the actual side. Start at `pairs.py`."""
