"""Says what differs between two sources: it pairs their tensors, names the causes, and writes the report."""
