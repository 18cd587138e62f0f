"""Bytes from a file, a pipe, an archive, a URL, the hub or a store. It knows no formats."""
