"""Reads the outputs that `rxhash.parity` compares."""
