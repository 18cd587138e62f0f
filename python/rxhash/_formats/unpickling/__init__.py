"""Reads pickles, as torch and NumPy write them. Nothing that a pickle names is imported or run."""
