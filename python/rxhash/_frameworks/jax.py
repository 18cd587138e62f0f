"""JAX's random keys and pytrees. Its arrays are read as NumPy's are."""

from __future__ import annotations

import sys
from typing import Any

from .framework import Contents, Framework, pytree_node


class _Jax(Framework):
    def contents(self, value: Any) -> Contents | None:
        jax = sys.modules["jax"]
        if isinstance(value, jax.Array) and str(value.dtype).startswith("key<"):
            return Contents({"key": jax.random.key_data(value), "kind": str(value.dtype)})
        return None

    def pytree(self, value: object) -> Contents | None:
        trees = sys.modules["jax"].tree_util
        leaves, structure = trees.tree_flatten_with_path(value, is_leaf=lambda each: each is not value)
        node = structure.node_data()
        return pytree_node(((path[0], child) for path, child in leaves), node[1]) if node else None


FRAMEWORK = _Jax()
