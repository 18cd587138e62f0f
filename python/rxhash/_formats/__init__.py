"""A module for each file format, the table of them, and the choice of a folder's checkpoint."""
