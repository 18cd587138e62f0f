"""A module for each check, and `table.py`, which lists them."""
