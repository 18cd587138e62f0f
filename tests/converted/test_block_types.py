"""The bound of each block type. libggml quantised the tensor `source` of the files into all the others."""

import gguf
import numpy as np
import pytest
from gguf_editing import VECTORS, Editable

import rxhash

TYPES = ["Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K", "IQ4_NL", "IQ4_XS"]


class Case:
    def __init__(self, file, kind, folder):
        self._file, self._path = Editable(VECTORS / file), folder / "one.gguf"
        self.source = self._file.tensors["source"]
        self._file.types["w"] = self._file.types[kind]
        self.blocks = self._file.tensors[kind].reshape(-1, gguf.GGML_QUANT_SIZES[self._file.types[kind]][1])

    def finding(self, source, **options):
        self._file.tensors = {"w": self.blocks.reshape(4, -1)}
        (finding,) = rxhash.diff({"w": source}, self._file.save(self._path), **options).findings
        return finding


@pytest.fixture(params=["blocks.gguf", "blocks-imatrix.gguf"])
def file(request):
    return request.param


@pytest.fixture(params=TYPES)
def case(request, file, tmp_path):
    return Case(file, request.param, tmp_path)


def test_what_ggml_makes_passes(case):
    finding = case.finding(case.source, values=True)
    assert finding.cause == "quantized"
    assert 0 < finding.values["rel_l2"] < 0.6


def test_another_tensor_fails(case):
    source = case.source
    stale = source + np.random.default_rng(0).normal(0, 0.02 * source.std(), source.shape).astype("f4")
    with_nan = source.copy()
    with_nan[1, 7] = np.nan
    for other in (stale, source[::-1].copy(), -source, 2 * source, source / 2, 0 * source, with_nan):
        assert case.finding(other).cause is None


def test_one_damaged_block_fails(case):
    good, rng = case.blocks[1].copy(), np.random.default_rng(0)
    torn = good.copy()
    torn[8:16] = torn[16:24] if len(good) >= 24 else ~torn[8:16]
    for damaged in (0, 255, case.blocks[2], rng.integers(0, 256, len(good)), torn):
        case.blocks[1] = damaged
        finding = case.finding(case.source)
        assert finding.cause is None
        assert "beyond the type's error" in finding.detail


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1"])
def test_a_subnormal_scale_may_have_been_rounded(kind, tmp_path):
    case = Case("blocks.gguf", kind, tmp_path)
    noise = np.random.default_rng(0).uniform(-1, 1, case.source.shape)
    source = (noise * np.array([[1e-6], [1e-5], [1e-4], [3e-4]])).astype("f4")
    case.blocks = gguf.quants.quantize(source, gguf.GGMLQuantizationType[kind])
    assert case.finding(source).cause in ("converted", "quantized")
    assert case.finding(source * 1.5).cause is None


def test_a_type_with_no_bound_gets_no_cause_but_is_measured(file, tmp_path):
    case = Case(file, "IQ3_S", tmp_path)
    finding = case.finding(case.source, values=True)
    assert (finding.cause, "no bound" in finding.detail) == (None, True)
    assert 0 < finding.values["rel_l2"] < 0.5
