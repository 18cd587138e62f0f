"""Are these the same weights, tokens or outputs, and if not, what differs?"""

# Everything loads on first use, so that importing the package costs next to nothing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import callbacks as callbacks
    from . import distributed as distributed
    from . import layouts as layouts
    from . import lora as lora
    from . import parity as parity
    from . import tinker as tinker
    from . import tokens as tokens
    from ._base.json_digest import json_digest
    from ._checker.actions import StrictWeightChecker
    from ._compare import diff, verify
    from ._diff.findings import Finding
    from ._diff.result import Diff
    from ._digest import digest
    from ._errors import FormatError, MismatchError, RxhashError
    from ._hashing.small import sha256_many, tensor_digest
    from ._hashing.streams import Hasher
    from ._hashing.whole_files import sha256_file
    from ._manifest import Manifest, TensorDigest
    from ._ranks.tap import tap
    from ._scan.api import scan
    from ._scan.result import Scan
    from ._signing.signer import sign
    from ._tokens.ids import token_digest
    from ._watch.handle import Watch, watch

    __version__: str

__all__ = [
    "Diff",
    "Finding",
    "FormatError",
    "Hasher",
    "Manifest",
    "MismatchError",
    "RxhashError",
    "Scan",
    "StrictWeightChecker",
    "TensorDigest",
    "Watch",
    "diff",
    "digest",
    "json_digest",
    "scan",
    "sha256_file",
    "sha256_many",
    "sign",
    "tap",
    "tensor_digest",
    "token_digest",
    "verify",
    "watch",
]

_HOMES = {
    "._checker.actions": ("StrictWeightChecker",),
    "._compare": ("diff", "verify"),
    "._diff.result": ("Diff", "Finding"),
    "._digest": ("digest",),
    "._errors": ("FormatError", "MismatchError", "RxhashError"),
    "._hashing.streams": ("Hasher",),
    "._ranks.tap": ("tap",),
    "._hashing.small": ("sha256_many", "tensor_digest"),
    "._manifest": ("Manifest", "TensorDigest"),
    "._base.json_digest": ("json_digest",),
    "._hashing.whole_files": ("sha256_file",),
    "._scan.api": ("scan",),
    "._scan.result": ("Scan",),
    "._signing.signer": ("sign",),
    "._tokens.ids": ("token_digest",),
    "._watch.handle": ("Watch", "watch"),
}
_SUBMODULES = ("callbacks", "distributed", "layouts", "lora", "parity", "tinker", "tokens")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in _SUBMODULES:
            return import_module(f".{name}", __name__)
        if name == "__version__":
            return import_module("._native", __name__).VERSION
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(home, __name__), name)
                return globals()[name]
        raise AttributeError(f"module 'rxhash' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted([*__all__, *_SUBMODULES, "__version__"])


del TYPE_CHECKING
