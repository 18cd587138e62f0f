"""The whole rule, for each pair of kinds of source.

After one change to any item, the check fails or names the item as outside. The `allow` that accepts that change
accepts no second one.
"""

import copy
import dataclasses
import json
import random

import numpy as np
import pytest
import torch
from signing_support import Keys
from support import finish_gguf, save, save_sharded, tar_of, weights

import rxhash
from rxhash import MismatchError, digest, verify
from rxhash._diff.findings import Difference
from rxhash._diff.summary import Context
from rxhash._diff.verdict import Allow, Evidence, Ledger, Outcome, Sort, conclude

NAMES = ("embed.weight", "layers.0.up.weight", "layers.0.down.weight", "layers.1.up.weight", "norm.weight")
TRIALS = 4


@dataclasses.dataclass
class Model:
    tensors: dict
    ties: dict = dataclasses.field(default_factory=lambda: {"head.weight": "embed.weight"})
    buffers: dict = dataclasses.field(default_factory=lambda: {"table": np.float32([1, 2])})
    values: dict = dataclasses.field(default_factory=lambda: {"lr": 0.5})
    files: dict = dataclasses.field(
        default_factory=lambda: {"notes.txt": "one", "trainer_state.json": json.dumps({"step": 1})}
    )

    def arrays(self):
        return {name: each.copy() for name, each in self.tensors.items()}

    def state(self):
        state = {name: torch.from_numpy(each) for name, each in self.arrays().items()}
        return state | {name: state[twin] for name, twin in self.ties.items() if twin in state}


def as_module(model, path):
    module = torch.nn.Module()
    for name, tensor in model.state().items():
        owner = module
        *parents, leaf = name.split(".")
        for parent in parents:
            if not hasattr(owner, parent):
                owner.add_module(parent, torch.nn.Module())
            owner = getattr(owner, parent)
        owner.register_buffer(leaf, tensor)
    for name, array in model.buffers.items():
        module.register_buffer(name, torch.tensor(array), persistent=False)
    return module


def as_folder(model, path):
    save_sharded(path / "model", model.arrays())
    for name, text in model.files.items():
        (path / "model" / name).write_text(text)
    return path / "model"


def as_archive(model, path):
    files = {each.name: each.read_bytes() for each in as_folder(model, path).iterdir()}
    (path / "model.tar.gz").write_bytes(tar_of(files, "w:gz"))
    return path / "model.tar.gz"


def as_torch_file(model, path):
    torch.save(model.state() | model.values, path / "model.pt")
    return path / "model.pt"


def as_npz(model, path):
    np.savez(path / "model.npz", **model.arrays())
    return path / "model.npz"


def as_gguf(model, path):
    import gguf

    writer = gguf.GGUFWriter(path / "model.gguf", "plain")
    for name, array in model.arrays().items():
        writer.add_tensor(name, array)
    finish_gguf(writer)
    return path / "model.gguf"


def stored(build, scheme="tree"):
    def as_manifest(model, path):
        digest(build(model, path), scheme=scheme).save(path / "manifest.json")
        return path / "manifest.json"

    return as_manifest


#: How to build each kind of source, and what it holds beside the tensors.
KINDS = {
    "dict": (lambda model, path: model.state() | model.values, {"ties", "values"}),
    "module": (as_module, {"ties", "buffers"}),
    "iterator": (lambda model, path: iter(model.arrays().items()), set()),
    "safetensors": (lambda model, path: save(path / "model.safetensors", model.arrays()), set()),
    "folder": (as_folder, {"files"}),
    "archive": (as_archive, {"files"}),
    "torch file": (as_torch_file, {"ties", "values"}),
    "npz": (as_npz, set()),
    "gguf": (as_gguf, set()),
    "manifest of a module": (stored(as_module), {"ties", "buffers"}),
    "manifest of a folder": (stored(as_folder), {"files"}),
}
#: These can be only the expected side, and take no `allow`.
PROMISES = ("signature", "digest")


def with_nan(array):
    array = array.copy()
    array.flat[3] = np.nan
    return array


def flipped(array):
    array = array.copy()
    array.reshape(-1).view(np.uint8)[array.itemsize] ^= 1
    return array


def through_bf16(array):
    return torch.tensor(array).bfloat16().double().numpy().astype(array.dtype)


NEW_VALUES = {
    "flip": flipped,
    "nan": with_nan,
    "round": lambda array: array.astype(np.float16),
    "widen": lambda array: array.astype(np.float64),
    "detour": through_bf16,
    "reshape": lambda array: array.reshape(2, -1, 2),
    "zero": np.zeros_like,
    "scale": lambda array: array * 2,
    "offset": lambda array: array + 1,
    "slice": lambda array: array[: len(array) // 2],
}
OF_TENSORS = (*NEW_VALUES, "rename", "drop", "add")
#: Each of the other changes, with the sort of its item and the name by which a report may call that.
OF_OTHERS = {
    "add a tie": ("ties", "layers.2.up.weight"),
    "drop a tie": ("ties", "head.weight"),
    "retie": ("ties", "head.weight"),
    "buffer": ("buffers", "table"),
    "value": ("values", "lr"),
    "key": ("files", "trainer_state.json"),
    "text": ("files", "notes.txt"),
    "add a file": ("files", "more.txt"),
}


def changed(model, change, name):
    model = copy.deepcopy(model)
    name = name if name in model.tensors else f"model.{name}"
    if change in NEW_VALUES:
        model.tensors[name] = NEW_VALUES[change](model.tensors[name])
    elif change == "rename":
        model.tensors[f"model.{name}"] = model.tensors.pop(name)
    elif change == "drop":
        del model.tensors[name]
    elif change == "add":
        model.tensors["gate.bias"] = np.float32([3, 1, 4])
    elif change == "add a tie":
        model.ties["layers.2.up.weight"] = "embed.weight"
    elif change == "drop a tie":
        model.ties.pop("head.weight", None)
    elif change == "retie":
        model.ties["head.weight"] = "layers.0.up.weight"
    elif change == "buffer":
        model.buffers["table"][1] += 1
    elif change == "value":
        model.values["lr"] = 0.25
    else:
        model.files[OF_OTHERS[change][1]] = json.dumps({"step": 2})
    return model


class Checks:
    """Compares changed copies of one model with the original."""

    def __init__(self, expected_kind, actual_kind, scratch):
        self.original = Model(weights(*NAMES, shape=(8, 4)))
        self._kind = expected_kind
        self._build, self.holds = KINDS[actual_kind]
        self._folders = (scratch / str(number) for number in range(1000))
        self._options = {}
        if expected_kind == "signature":
            # The signed files have neither, and a signature accepts nothing that was added.
            self.original.ties = {}
            self.original.values = {}
            keys = Keys(scratch)
            rxhash.sign(as_folder(self.original, scratch), key=keys.private, out=scratch / "model.sig")
            self._options = {"against": scratch / "model.sig", "key": keys.public}
        elif expected_kind == "digest":
            self._options = {"against": str(digest(self.original.tensors))}
        elif expected_kind != "iterator":
            self._options = {"against": KINDS[expected_kind][0](self.original, scratch)}

    def run(self, model, allow=()):
        """Whether it passes, and the result if there is one."""
        folder = next(self._folders)
        folder.mkdir()
        options = self._options or {"against": KINDS["iterator"][0](self.original, None)}
        try:
            return True, verify(self._build(model, folder), allow=allow, **options)
        except MismatchError as error:
            return False, error.diff

    def assert_is_noticed(self, model, change, allow=()):
        passes, result = self.run(model, allow)
        if not passes:
            return result
        assert change in OF_OTHERS, f"{change} passes with allow={allow}:\n{result}"
        if change == "drop a tie" and "ties" not in KINDS.get(self._kind, (None, ()))[1]:
            return result  # Neither side has the name now.
        name = OF_OTHERS[change][1]
        assert any(each.startswith(name) for each in result.unchecked), f"{change} is not named:\n{result}"
        return result


def hides(first, second, allow):
    """Whether a second change to the same tensor is within what was allowed, or undoes the first."""
    if first in ("drop", "zero") or second == "add":
        return second != "add"
    if second == "nan":
        return any(rule.startswith("nan:") for rule in allow)
    is_unexplained = any(rule.startswith(("changed:", "missing:", "nan:")) for rule in allow)
    is_another_sort = second in ("rename", "round", "widen", "reshape", "slice")
    return is_unexplained and not (is_another_sort and first in ("flip", "nan", "detour"))


def pairs():
    for expected in (*KINDS, *PROMISES):
        for actual in KINDS:
            # Anyone can write a manifest, so a signature refuses one. An archive or a GGUF file that stands in
            # for a signed folder brings what nobody signed.
            is_refused = actual.startswith("manifest") or actual == "gguf"
            if not (expected == "signature" and is_refused):
                yield expected, actual


@pytest.mark.parametrize(("expected", "actual"), list(pairs()))
def test_a_change_is_noticed_and_its_allow_accepts_no_other(tmp_path, expected, actual):
    rng = random.Random(f"{expected} {actual}")
    checks = Checks(expected, actual, tmp_path)
    assert checks.run(checks.original)[0]
    others = [change for change, (sort, _) in OF_OTHERS.items() if sort in checks.holds]
    for first in (*others, *rng.sample(OF_TENSORS, TRIALS)):
        name = rng.choice(NAMES[1:])
        once = changed(checks.original, first, name)
        result = checks.assert_is_noticed(once, first)
        if expected in PROMISES or first in ("add a tie", "drop a tie", "retie"):
            continue
        allow = [f"{each.cause or each.kind}:{each.name}" for each in result.findings]
        if not checks.run(once, allow)[0]:
            # It has a NaN, or its values can't be read, so that a new dtype or shape is not explained.
            lacking = [
                (kind, each.name)
                for each in checks.run(once, allow)[1]._summary.failing
                for kind in each.lacks
            ]
            allow += map(":".join, lacking)
            assert checks.run(once, allow)[0]
        for is_same_tensor in True, False:
            second = rng.choice([each for each in (*OF_TENSORS, *others) if each != first])
            other = name if is_same_tensor else rng.choice([each for each in NAMES[1:] if each != name])
            if (
                is_same_tensor
                and first in OF_TENSORS
                and second in OF_TENSORS
                and hides(first, second, allow)
            ):
                continue
            checks.assert_is_noticed(changed(once, second, other), second, allow)


def concluded(outcomes, allow=()):
    ledger = Ledger({Sort.TENSOR: (["a", "b"], ["a", "c"])}, outcomes)
    return conclude(Evidence([ledger], Context("", "", {})), Allow.parse(allow))


def test_an_item_that_nothing_judged_fails_unless_it_is_allowed_by_name():
    equal = Outcome(Sort.TENSOR, ["a"], ["a"], compared=1, has_values=True)
    summary = concluded([equal])
    assert not summary.passes
    assert [(each.kind, each.name) for each in summary.differences] == [
        ("unchecked", "b"),
        ("unchecked", "c"),
    ]
    assert not concluded([equal], ["missing", "unexpected", "unchecked:b"]).passes
    assert concluded([equal], ["unchecked:b", "unchecked:c"]).passes


def test_an_item_has_only_one_outcome_and_a_check_of_nothing_fails():
    everything = Outcome(Sort.TENSOR, ["a", "b"], ["a", "c"], [Difference("missing", "b")])
    assert not concluded([everything], "missing").passes
    for stray in "a", "d":
        with pytest.raises(RuntimeError, match="twice"):
            concluded([everything, Outcome(Sort.TENSOR, [stray])])
