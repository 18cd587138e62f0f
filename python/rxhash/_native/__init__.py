"""The Rust core. As a package of its own it is a layer that import-linter can see."""

from ._core import *  # noqa: F403
