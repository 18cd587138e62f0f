"""Compares quantised weights by their values, once their scales are applied."""
