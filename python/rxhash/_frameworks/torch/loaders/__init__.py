"""Sees a live module as its library's checkpoints hold it. There is a file for each library."""
