"""How the text report shows causes, and what it advises about them."""

import numpy as np
import pytest
from report_support import layer_names, result_of, with_map
from support import weights

from rxhash import diff
from rxhash._diff.findings import CAUSE_NAMES, Difference, Unchecked
from rxhash._diff.report.wording import MARKS

NAMES = layer_names(30)


def quantized(names):
    return [Difference("unexpected", f"{name}_scale", cause="quantized", is_part=True) for name in names] + [
        Difference("changed", name, note="bf16 to fp8", cause="quantized") for name in names
    ]


@pytest.mark.parametrize("cause", CAUSE_NAMES)
def test_a_cause_is_shown_and_only_quantized_is_suggested(cause):
    findings = [Difference("changed", name, note="how", cause=cause) for name in NAMES[:14:7]]
    text = with_map(result_of(findings, NAMES))
    word = "ACCEPTED" if cause in ("merged", "converted") else "DIFFERENT"
    assert text.startswith(f"{word}: 2 {cause} (210 tensors compared)\n")
    assert f"  {cause:<11} layers.{{0..1}}.attn.q.weight (2): how\n" in text
    assert f" {MARKS[cause] * 2}{'.' * 28}\n" in text
    assert f"{MARKS[cause]} {cause}" in text
    assert "--values" not in text
    assert ("--allow" in text) == (cause == "quantized")


def test_no_two_labels_share_a_mark():
    assert len(set(MARKS.values())) == len(MARKS)


def test_a_healthy_quantised_model_fits_on_a_screen():
    lines = with_map(result_of(quantized(NAMES), NAMES)).splitlines()
    assert len(lines) <= 24
    assert lines[-1] == "If this is intended: --allow quantized (allow=['quantized'])"


def test_damage_comes_before_what_is_healthy_and_its_scale_is_not_waved_through():
    findings = [
        *quantized(NAMES[1:]),
        Difference("unexpected", f"{NAMES[0]}_scale"),
        Difference("changed", NAMES[0]),
    ]
    text = with_map(result_of(findings, NAMES))
    assert text.startswith("DIFFERENT: 1 unexpected, 1 changed, 418 quantized ")
    assert f" #{'q' * 29}\n" in text
    assert text.endswith("To accept the explained part: --allow quantized (allow=['quantized'])")


def test_a_kind_is_not_suggested_if_that_would_accept_a_cause_that_changes_values():
    plain = Difference("reshaped", "a", note="transposed")
    assert "--allow reshaped" in str(result_of([plain]))
    assert "--allow" not in str(result_of([plain, Difference("reshaped", "b", cause="reinterpreted")]))


def test_damage_is_drawn_over_healthy_experts_and_keeps_its_row():
    names = [
        f"layers.{n}.{module}.{e}.weight" for n in range(2) for module in "abcdefghijklmnz" for e in range(2)
    ]
    findings = [
        Difference("changed", n, cause="scaled" if n == "layers.1.z.0.weight" else "quantized") for n in names
    ]
    assert "  layers.*.z.*  q*\n" in with_map(result_of(findings, names))


@pytest.mark.parametrize(
    ("templates", "line"),
    [
        (["b.{}"], "b.0, b.1"),
        (
            ["model.layers.{}.self_attn.attn._k_scale", "model.layers.{}.self_attn.attn._v_scale"],
            "model.layers.{0..1}.self_attn.attn._k_scale (2), model.layers.{0..1}.self_attn.attn._v_scale (2)",
        ),
    ],
)
def test_two_unchecked_names_fold_in_a_long_line(templates, line):
    entries = tuple(Unchecked(each.format(layer)) for layer in range(2) for each in templates)
    result = result_of([], ["w"], outside=entries)
    assert str(result).splitlines()[1] == f"  unchecked   {line}"


@pytest.mark.parametrize("values", [False, True])
def test_a_model_whose_scales_are_all_stale_fits_on_a_screen(values):
    base, stale = weights(*NAMES, shape=(16, 16)), {}
    for name, weight in base.items():
        scale = np.abs(weight).max(axis=1, keepdims=True) / 127
        stale |= {name: np.round(weight / scale).astype(np.int8), f"{name}_scale": scale / 2}
    text = with_map(diff(base, stale, values=values))
    assert text.startswith("DIFFERENT: 210 unexpected, 210 changed ")
    assert len(text.splitlines()) <= 24
    assert "--allow" not in text


def test_a_report_says_which_findings_fail_when_only_some_are_allowed():
    weight = np.float32([5.001, 5.002, 5.003])
    sides = {"a": weight, "b": -weight}, {"a": weight.astype(np.float16)}
    assert "The check fails because of 1 missing. The other" in str(diff(*sides, allow="rounded"))
    for allow in ((), ("rounded", "missing")):
        assert "The check fails" not in str(diff(*sides, allow=allow))
