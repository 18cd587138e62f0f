"""A replacement for sglang-omni's weight checker."""
