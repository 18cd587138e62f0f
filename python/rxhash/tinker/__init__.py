"""Adapter digests, reproducible inits and parity preflights on a Tinker server.

The functions take your own clients. They block, and may be called inside a running event loop.
"""

from .._errors import require

require("tinker", "tinker", "rxhash.tinker")
require("tinker_cookbook", "tinker", "rxhash.tinker")

from ._batch import FixedBatch, fixed_batch, probe  # noqa: E402
from ._init import create_init, verify_restore  # noqa: E402
from ._preflight import preflight  # noqa: E402
from ._sdk import adapter_hash  # noqa: E402

__all__ = ["FixedBatch", "adapter_hash", "create_init", "fixed_batch", "preflight", "probe", "verify_restore"]

del require
