"""Writes the text that a user reads, from the `Summary` of a comparison. Start at `text.py`."""
