"""torch's tensors and modules."""
