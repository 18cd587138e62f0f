"""OpenSSF Model Signing bundles, whose signed statement also holds the tensors' manifest."""
