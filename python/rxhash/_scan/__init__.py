"""Says what is wrong with a model when there is nothing to compare it with."""
