"""Names the way in which two paired tensors differ, with a file for each cause. Start at `table.py`."""
