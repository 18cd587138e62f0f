"""What `values=True` leads with where most tensors differ."""

import io
import pickle
import sys

import numpy as np
from report_support import fine_tune, with_map

from rxhash import diff
from rxhash._cli.diff import print_diff


def relative(base, tuned, names):
    old, new = (
        np.concatenate([side[name].ravel() for name in names]).astype(float) for side in (base, tuned)
    )
    return np.linalg.norm(new - old) / np.linalg.norm(old)


def test_the_overall_change_counts_the_tensors_that_did_not_move():
    base, tuned = fine_tune()
    base["embed.weight"] *= 30
    most = sorted(base, key=lambda name: -relative(base, tuned, [name]))[:4]
    result = diff(base, tuned, values=True)
    _, overall, *moved, unmoved = str(result).splitlines()
    assert f"relative L2 {relative(base, tuned, base):.3g} over all 29 tensors; no new NaN" in overall
    assert [line.split()[-2:] for line in moved] == [[f"{relative(base, tuned, [n]):.3g}", n] for n in most]
    assert unmoved == "  not moved   8 tensors: embed.weight, layers.0.*"
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


def test_a_layer_is_named_whole_only_if_nothing_in_it_moved():
    base, tuned = fine_tune()
    tuned["layers.0.attn.q.weight"] = tuned["layers.1.attn.q.weight"]
    assert "layers.0.*" not in str(diff(base, tuned, values=True))


def test_new_nans_and_infinities_come_first():
    base, tuned = fine_tune()
    tuned["layers.1.mlp.up.weight"][0, :3] = np.nan
    tuned["layers.2.mlp.up.weight"][0, 0] = np.inf
    text = with_map(diff(base, tuned, values=True))
    assert text.splitlines()[1:3] == [
        "  new NaN     3 values in 1 tensor: layers.1.mlp.up.weight",
        "  new inf     1 value in 1 tensor: layers.2.mlp.up.weight",
    ]
    assert "no new NaN" not in text
    assert " .!!█\n" in text


def test_a_step_counter_does_not_drown_the_weights():
    base, tuned = fine_tune()
    text = str(diff(base | {"step": np.array([1000])}, tuned | {"step": np.array([9000])}, values=True))
    assert f"relative L2 {relative(base, tuned, base):.3g} over 29 of 30 tensors" in text


def test_a_cast_and_other_findings_are_still_listed():
    base, tuned = fine_tune()
    tuned = {name: array.astype(np.float16) for name, array in tuned.items()}
    text = str(diff(base | {"gone": np.ones(3)}, tuned, values=True))
    assert f"relative L2 {relative(base, tuned, base):.3g} over all 29" in text
    assert "  not moved   8 tensors" in text
    assert "  changed     21 tensors: f32 to f16" in text
    assert "  missing     gone" in text


def test_the_map_is_shaded_also_where_the_terminal_has_only_ascii(monkeypatch):
    result = diff(*fine_tune(), values=True)
    assert "  layers.*.attn.q    .░▒█\n" in with_map(result).replace("▓", "▒")
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    print_diff(result, False, None, None, "a", "b")
    terminal.seek(0)
    assert "  layers.*.attn.q    .124\n" in terminal.read().replace("3", "2")


def test_a_few_changed_tensors_are_listed_as_ever():
    base, tuned = fine_tune(2)
    text = str(diff(base, tuned, values=True))
    assert "overall" not in text
    assert "values changed" in text


def test_the_fill_value_of_a_mask_does_not_drown_the_weights():
    base, tuned = fine_tune()
    fill = {"masked_bias": np.array(-1e4, np.float32)}
    text = str(diff(base | fill, tuned | fill, values=True))
    assert f"relative L2 {relative(base, tuned, base):.3g} over 29 of 30 tensors" in text


def test_a_model_of_nans_is_not_said_to_have_moved_by_zero():
    base, _ = fine_tune()
    result = diff(base, {name: array * np.nan for name, array in base.items()}, values=True)
    for text in (str(result), result._repr_html_()):
        assert "unknown: no finite value moved" in text
        assert "moved most" not in text
