"""Models and results for the tests of the report."""

import numpy as np
from support import weights

from rxhash import Diff
from rxhash._diff.report.text import report_text
from rxhash._diff.summary import Context
from rxhash._diff.verdict import Allow, Evidence, Ledger, Outcome, Sort, conclude

MODULES = ("attn.q", "attn.k", "attn.v", "attn.o", "mlp.up", "mlp.gate", "mlp.down")


def layer_names(layers):
    return [f"layers.{layer}.{module}.weight" for layer in range(layers) for module in MODULES]


def fine_tune(layers=4):
    """A base and a copy in which later layers moved further. The embedding and layer 0 are frozen."""
    base = weights("embed.weight", *layer_names(layers), shape=(16, 16))
    noise = weights(*base, seed=1, shape=(16, 16))
    tuned = dict(base)
    for name in layer_names(layers)[len(MODULES) :]:
        tuned[name] = base[name] + np.float32(1e-5 * 10 ** int(name.split(".")[1])) * noise[name]
    return base, tuned


def result_of(differences, names=(), outside=(), allow=(), **context):
    """A result with these differences, so that a test of the report does not depend on how they are found."""
    compared = len(names) or len(differences)
    outcome = Outcome(Sort.TENSOR, (), (), differences, outside, compared, has_values=True)
    context = Context("tree:0", "tree:1", {"expected": {}, "actual": {}}, names=tuple(names), **context)
    evidence = Evidence([Ledger({Sort.TENSOR: ((), ())}, [outcome])], context)
    return Diff(conclude(evidence, Allow.parse(allow)))


def with_map(result):
    return report_text(result._summary, with_map=True)
