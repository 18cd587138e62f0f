"""Compares what two models have beside their tensors, and finds where one contradicts itself."""
