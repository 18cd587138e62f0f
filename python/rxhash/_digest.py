"""`rxhash.digest`."""

from __future__ import annotations

import os

from ._base.libraries import is_engine
from ._base.parsing import Globs
from ._hashing.digester import Digester
from ._hashing.options import CastTo, DigestOptions, Rename, Split
from ._hashing.workers import Progress
from ._manifest import Manifest


def digest(
    source: object,
    *,
    whole: bool = False,
    as_saved: bool = False,
    scheme: str = "tree",
    rename: Rename = None,
    split: Split = None,
    include: Globs = None,
    exclude: Globs = None,
    cast: CastTo = None,
    variant: str | None = None,
    lenient: bool = False,
    on_device: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Manifest:
    """Digest the tensors of a checkpoint, a model, a running engine, an array, or a mapping or iterable of them.

    Tensors that come without names, as from `model.parameters()`, are named by their position.

    Args:
        whole: Leave nothing outside the digest. Buffers, plain values and all files of a folder become entries.
        as_saved: Give a transformers or PEFT model the names and layout that `save_pretrained` would write,
            and so the digest of its folder.
        scheme: `tree` is the fastest. `flat` gives each tensor's plain SHA-256, and `strict` the
            digests of sglang-omni's weight checker.
        rename: `{regex: replacement}`, applied in order as by `re.sub`, or a function of the name.
        split: `{regex: (axis, [(replacement, size), ...])}`, or a value from `rxhash.layouts`.
        include, exclude: Globs that pick tensors by their whole name.
        cast: A dtype for all floating tensors, or `{glob: dtype}`.
        variant: Which files of a folder to read, such as `fp16`.
        lenient: Read a file whose tensors are intact though the file breaks the format's rules.
        on_device: Hash the leaves of CUDA tensors on their GPU. It has not yet run on hardware.
        threads: The default is `RXHASH_THREADS`, or else every core that this process may use.
        progress: Called now and then with the bytes done and the bytes known of so far.
    """
    options = DigestOptions.among(locals())
    if is_engine(source):
        from ._engines.check import manifest_of

        source = manifest_of(source, options)
    if not isinstance(source, str | Manifest | os.PathLike) and options.are_plain():
        from ._hashing.small import digest_if_plain  # A digest of files has no need of it.

        if manifest := digest_if_plain(source, scheme, threads):
            return manifest
    return Digester(options).digest(source)
