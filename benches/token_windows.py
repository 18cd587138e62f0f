"""Token digests against NumPy and `hashlib`."""

import hashlib

import numpy as np
from common import ROUNDS, report, report_limit, run_measured, title

import rxhash
from rxhash._bench import timing
from rxhash._bench.timing import Contender, race

CORPUS = "numpy.random.default_rng(0).integers(50_000, size=200_000_000, dtype='uint16')"


def plain(ids: np.ndarray) -> str:
    return hashlib.sha256(ids.astype("<i8")).hexdigest()


def compare(work: str, ours: object, theirs: object, goal: float) -> None:
    is_right = timing.equals(theirs())
    times = race({"ours": Contender(ours, is_right), "plain": Contender(theirs, is_right)}, ROUNDS)
    report(work, times["ours"], times["plain"], "NumPy and hashlib", goal)


if __name__ == "__main__":
    title("200 million uint16 ids")
    ids = np.random.default_rng(0).integers(50_000, size=200_000_000, dtype="uint16")
    starts = np.random.default_rng(1).integers(len(ids) - 2048, size=50_000).tolist()
    compare(
        "50,000 windows of 2,048",
        lambda: rxhash.tokens.window_digests(ids, starts, 2048),
        lambda: [plain(ids[start : start + 2048]) for start in starts],
        3,
    )
    compare("token_digest", lambda: rxhash.token_digest(ids), lambda: plain(ids), 1.1)
    output, peak = run_measured(
        f"import numpy; from rxhash import token_digest; ids = {CORPUS}; start(); print(token_digest(ids))"
    )
    assert output == plain(ids)
    report_limit("token_digest, extra memory", peak, 100, "MB")
