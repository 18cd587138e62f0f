"""Names the way in which two paired tensors differ, with a file for each family of causes. Start at `table.py`."""
