"""The record that a callback puts in a training checkpoint, and the check of the files against it."""
