"""The two ways for tensors on a GPU: pull their bytes to the host, or hash their leaves where they are."""
