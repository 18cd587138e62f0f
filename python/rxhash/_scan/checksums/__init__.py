"""Checks, offline, the checksums that files on disk carry with them."""
