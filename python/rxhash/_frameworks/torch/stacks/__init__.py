"""The libraries that spread a model over ranks, each in one file."""
