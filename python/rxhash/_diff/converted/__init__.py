"""Checks a GGUF file against the model that it was converted or quantised from."""
