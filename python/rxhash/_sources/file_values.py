"""One file's tensors, for the commands that pick among them by `--key`."""

from __future__ import annotations

from .._files import is_url
from .base import Reading, Tensor


def file_values(path: str) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors of a local or remote file by name, and the names of the other values in it."""
    if is_url(path):
        from .remote import remote_shard

        group = remote_shard(path).group()
    else:
        from .local import open_shard

        group = open_shard(path, Reading()).group()
    return {tensor.name: tensor for tensor in group.tensors}, list(group.extras)
