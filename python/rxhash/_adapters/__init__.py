"""Reads a LoRA adapter in one pass, and judges whether it is fresh or trained."""
