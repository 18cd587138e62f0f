"""Callbacks that watch a training run, and check that a resume brings back what was saved."""

# Each class loads on first use, because it needs a library that the other does not.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._lightning import LightningCallback
    from ._trainer import TrainerCallback

__all__ = ["LightningCallback", "TrainerCallback"]

_HOMES = {"LightningCallback": "._lightning", "TrainerCallback": "._trainer"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in _HOMES:
            raise AttributeError(f"module 'rxhash.callbacks' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)

    def __dir__() -> list[str]:
        return list(__all__)


del TYPE_CHECKING
