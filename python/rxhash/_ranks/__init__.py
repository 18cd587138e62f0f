"""One digest of a model or checkpoint that is spread over the ranks of a process group."""
