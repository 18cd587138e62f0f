"""Reads and compares model outputs, such as logprobs, for `rxhash.parity` and `rxhash parity`."""
