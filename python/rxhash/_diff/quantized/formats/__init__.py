"""A module for each way to store a quantised weight. They look at names, dtypes and shapes, without NumPy."""
