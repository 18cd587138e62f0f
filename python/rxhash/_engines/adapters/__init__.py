"""Proves the LoRA adapters that an engine has loaded beside its weights."""
