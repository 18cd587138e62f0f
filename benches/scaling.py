"""The part of a digest that runs on one thread, and what Amdahl's law makes of it on more cores."""

import numpy as np
from common import MODELS, ROUNDS, model_folder, title

from rxhash import _native
from rxhash._bench import timing
from rxhash._bench.timing import Contender, race


def model(name: str) -> None:
    title(name)
    arrays = {
        key: view.copy() for key, view in timing.mapped(str(model_folder(name) / "model.safetensors")).items()
    }
    # With 32 bytes in place of each leaf, all that is left is the work around the leaves: Python,
    # planning, folding the leaves' digests, and the aggregate. Some of that is parallel, so this is a bound.
    shrunk = {key: np.zeros(32 * -(-array.nbytes // _native.LEAF), np.uint8) for key, array in arrays.items()}
    one_leaf_each = [np.zeros(_native.LEAF, np.uint8)] * 32
    expected = _native.leaves(one_leaf_each, (1, None))
    contenders = {
        "whole": timing.ours(arrays, timing.expected(arrays, "tree"), threads=1),
        "around": timing.ours(shrunk, timing.expected(shrunk, "tree"), threads=1),
        "last batch": Contender(lambda: _native.leaves(one_leaf_each, (2, None)), timing.equals(expected)),
    }
    times = {key: timed.median for key, timed in race(contenders, ROUNDS).items()}
    serial = times["around"] + times["last batch"]  # Waking the threads, and one batch at the end.
    share = serial / times["whole"]
    print(f"Serial: {1000 * serial:.2f} ms of {1000 * times['whole']:.0f} ms, or {share:.2%}")
    print(
        "Predicted speed-up:",
        {cores: round(1 / (share + (1 - share) / cores), 1) for cores in (2, 16, 64, 200)},
    )


if __name__ == "__main__":
    for name in MODELS:
        model(name)
