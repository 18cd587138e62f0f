"""Token ids: where they come from, and the windows that are pinned in them."""
