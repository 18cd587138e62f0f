"""A named tensor that gives ranges of its bytes, its views, and the sources that hold tensors."""
