"""Resumed runs, and the first NaN."""

import copy
import math

import numpy as np
import pytest
import torch
from logs import report, verdict
from support import cli
from torch_support import small_net

from rxhash import FormatError, RxhashError, watch


def run(log, first=0, last=6, *, rate=lambda step: 0.01, restores=True, before=None, **options):
    """Train up to step `first` unwatched, restart from a checkpoint of it, and watch the steps up to `last`."""

    def train(steps):
        for step in steps:
            optimizer.param_groups[0]["lr"] = rate(step)
            net(torch.randn(5, 4, generator=torch.Generator().manual_seed(step))).square().sum().backward()
            if before:
                before(step, net)
            optimizer.step()
            optimizer.zero_grad()

    net = small_net().eval()
    optimizer = torch.optim.Adam(net.parameters())
    train(range(1, first + 1))
    saved, optimizer = copy.deepcopy(optimizer.state_dict()), torch.optim.Adam(net.parameters())
    if restores:
        optimizer.load_state_dict(saved)
    with watch(net, optimizer, log=log, **options) as handle:
        train(range(first + 1, last + 1))
    run.handle = handle
    return log


@pytest.fixture
def whole(tmp_path):
    return run(tmp_path / "whole")


@pytest.mark.parametrize("background", [False, True])
def test_start_numbers_a_resumed_run(tmp_path, whole, background):
    result = verdict(whole, run(tmp_path / "b", 3, start=3, every=2, background=background))
    assert (result["identical"], result["compared"], result["aligned"]) == (True, 3, [])
    assert result["uncompared"][0]["steps"] == [0, 1, 2, 5]
    assert run.handle.find(run.handle.latest) == 6
    assert verdict(whole, run(tmp_path / "c", 3, start=3, restores=False))["step"] == 4
    assert verdict(whole, run(tmp_path / "d", 3, start=2))["step"] == 2


def test_a_resumed_watch_that_saw_no_step_passes_nothing(tmp_path):
    run(tmp_path / "a", 3, 3, start=3)
    assert run.handle.find(run.handle.latest) == 3
    with pytest.raises(RxhashError, match=r"Only step 3 .* no step"):
        run.handle.assert_frozen("*")


@pytest.mark.parametrize("start", [-1, 1.5, True, "3", 1 << 64])
def test_a_bad_start(tmp_path, start):
    with pytest.raises(FormatError, match="start is"):
        run(tmp_path / "a", start=start)


@pytest.mark.parametrize("kind", [np.int64, torch.tensor])
def test_start_may_be_any_integer(tmp_path, whole, kind):
    assert verdict(whole, run(tmp_path / "b", 3, start=kind(3)))["identical"]


@pytest.mark.parametrize("start", [2, 4])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_start_that_is_off_gets_a_hint(tmp_path, whole, start, in_place):
    if in_place:
        run(tmp_path / "b", 0, 3)
    status, text = report(whole, run(tmp_path / "b", 3, start=start))
    assert (status, "watch(start=3)" in text) == (1, True)
    assert "start=" not in report(whole, run(tmp_path / "c", 3, start=3, restores=False))[1]


@pytest.mark.parametrize("died_at", [3, 5])
def test_a_run_goes_on_in_its_own_log(tmp_path, whole, died_at):
    log = run(run(tmp_path / "b", 0, died_at), 3, start=3)
    result = verdict(whole, log)
    assert (result["identical"], result["compared"], result["uncompared"]) == (True, 7, [])
    assert result["resumed"][0]["replaced"] == list(range(4, died_at + 1))
    assert report(log)[1].count("Resumed") == 1
    assert f"as before, up to step {died_at}" in report(whole, log)[1]


def test_the_last_attempt_counts_and_the_earlier_is_named(tmp_path, whole):
    log = run(run(tmp_path / "b", 0, 5), 3, start=3, restores=False)
    status, text = report(whole, log)
    assert (status, "part at step 4" in text, "at step 4 are not those" in text) == (1, True, True)
    status, text = report(whole, run(log, 2, start=2))
    assert (status, "replaces 4 earlier records (3, 4, 5, 6)" in text) == (0, True)
    assert verdict(whole, run(log, 1, start=2))["step"] == 2


@pytest.mark.parametrize("restores", [True, False])
def test_a_run_without_start_is_aligned(tmp_path, whole, restores):
    resumed = run(tmp_path / "b", 3, restores=restores)
    for a, b, log in ((whole, resumed, "b"), (resumed, whole, "a")):
        result = verdict(a, b)
        assert result["aligned"] == [{"log": log, "run": 1, "start": 3}]
        assert result["step"] == (None if restores else 4)
    done = cli("log", run(tmp_path / "c", 1, start=1), resumed)
    assert (done.returncode, "Aligned" in done.stdout) == (0 if restores else 1, True)


@pytest.mark.parametrize("start", [0, 6])
def test_sharing_only_the_first_record_is_no_agreement(tmp_path, whole, start):
    with pytest.raises(FormatError, match="share only step 6"):
        verdict(whole, run(tmp_path / "b", 6, 9, start=start))


def test_several_equal_records_are_not_guessed_among(tmp_path):
    def paused(step):
        return 0.0 if step == 3 else 0.01

    whole = run(tmp_path / "a", rate=paused)
    with pytest.raises(FormatError, match=r"steps 2 and 3.*start="):
        verdict(whole, run(tmp_path / "b", 3, rate=paused))
    assert verdict(whole, run(tmp_path / "c", 3, rate=paused, start=3))["identical"]


def test_runs_that_start_alike_are_never_shifted(tmp_path):
    def warm_up(step):
        return 0.0 if step < 3 else 0.01

    whole = run(tmp_path / "a", rate=warm_up)
    status, text = report(whole, run(tmp_path / "b", 2, rate=warm_up))
    assert (status, "watch(start=2)" in text) == (1, True)
    status, text = report(whole, run(tmp_path / "frozen", rate=lambda step: 0.0))
    assert (status, "part at step 3" in text, "start=" in text) == (1, True, False)


def spoil(step, net):
    if step == 4:
        net[2].bias.grad[0] = math.nan


@pytest.mark.parametrize("background", [False, True])
def test_the_first_nan_is_named(tmp_path, whole, background):
    with pytest.warns(UserWarning, match=r"NaN first appears at step 4, in '2\.bias'\.") as caught:
        log = run(tmp_path / "b", before=spoil, background=background)
    assert len(caught) == 1
    with pytest.raises(AssertionError, match="recorded at step 4"):
        run.handle.assert_moved()
    assert report(whole, log)[1].count("at step 4, in '2.bias'") == 2
    result = verdict(log, log)
    assert (result["identical"], result["passed"]) == (True, False)
    assert [(each["log"], each["step"], each["names"]) for each in result["nan"]] == [
        (side, 4, ["2.bias"]) for side in "ab"
    ]
    assert verdict(whole, run(log, 3, start=3))["nan"] == []


@pytest.mark.filterwarnings("ignore:NaN first")
def test_a_nan_from_the_start_hides_no_later_one(tmp_path):
    net = small_net()
    net.register_buffer("unset", torch.tensor(math.nan))
    optimizer = torch.optim.SGD(net.parameters())
    with watch(net, optimizer, log=tmp_path / "a"):
        optimizer.step()
        net[0].bias.data[0] = math.nan
        optimizer.step()
    found = verdict(tmp_path / "a", tmp_path / "a")["nan"][:2]
    assert [(each["step"], each["names"]) for each in found] == [(0, ["unset"]), (2, ["0.bias"])]


@pytest.mark.filterwarnings("ignore:NaN first")
def test_two_logs_that_are_nan_throughout_fail(tmp_path):
    for name in "ab":
        net = torch.nn.Linear(1, 1, bias=False)
        net.weight.data.fill_(math.nan)
        optimizer = torch.optim.SGD(net.parameters())
        with watch(net, optimizer, log=tmp_path / name):
            optimizer.step()
    result = verdict(tmp_path / "a", tmp_path / "b")
    assert (result["identical"], result["passed"]) == (True, False)
    assert report(tmp_path / "a", tmp_path / "b")[1].startswith("FAILED")


def test_a_wrong_resume_fails_although_the_logs_agree(tmp_path):
    log = run(run(tmp_path / "a"), 3, start=3, restores=False)
    twin = run(run(tmp_path / "b"), 3, start=3, restores=False)
    resumed_alone = run(tmp_path / "c", 3, start=3, restores=False)
    too_short = run(tmp_path / "d", 0, 3)
    for other in (log, twin, resumed_alone, too_short):
        for result in (verdict(log, other), verdict(other, log)):
            assert (result["identical"], result["passed"]) == (True, False)
    right = run(run(tmp_path / "e"), 3, start=3)
    assert verdict(right, right)["passed"]


def closed(log, last, value=None, start=0, **options):
    """A run in which the weights are given `value` after the last step."""
    net = torch.nn.Linear(2, 2, bias=False)
    net.weight.data.fill_(-start)
    net.weight.grad = torch.ones(2, 2)
    optimizer = torch.optim.SGD(net.parameters(), lr=1)
    with watch(net, optimizer, log=log, start=start, **options):
        for _ in range(start, last):
            optimizer.step()
        if value is not None:
            net.weight.data[0] = value
    return log


@pytest.mark.filterwarnings("ignore:NaN first")
@pytest.mark.parametrize("every", [1, 3, 4, 10])
@pytest.mark.parametrize(("value", "field"), [(math.nan, "nan"), (math.inf, "infinite")])
def test_a_log_ends_with_the_model_at_closing(tmp_path, every, value, field):
    log = closed(tmp_path / "bad", 6, value, every=every)
    result = verdict(log, log)
    assert (result["passed"], result[field][0]["step"], result[field][0]["names"]) == (False, 6, ["weight"])
    good = closed(tmp_path / "good", 6, every=2)
    assert verdict(good, log)["step"] == verdict(log, good)["step"] == 6
    assert verdict(good, closed(tmp_path / "same", 6, every=every))["last_equal"] == 6
    # A resume goes on from its checkpoint, whatever the first attempt closed with.
    closed(log, 8, start=6, every=every)
    assert verdict(log, closed(tmp_path / "long", 8, every=every))["passed"]


def test_a_log_that_closed_earlier_than_the_other(tmp_path):
    long = closed(tmp_path / "long", 8)
    assert verdict(long, closed(tmp_path / "a", 6, every=4))["last_equal"] == 6
    assert verdict(long, closed(tmp_path / "b", 6, 7.0, every=4))["step"] == 6
    # The step has a record of its own, and the longer run never came to what followed it.
    assert verdict(long, closed(tmp_path / "c", 6, 7.0))["passed"]
    result = verdict(closed(tmp_path / "d", 8, every=4), tmp_path / "a")
    assert [each["steps"] for each in result["uncompared"]] == [[8], [6]]


def test_a_step_to_infinity_fails(tmp_path):
    def spoil(step, net):
        if step == 6:
            net[0].bias.data[0] = math.inf
            net[0].bias.grad.zero_()

    log = run(tmp_path / "a", before=spoil)
    result = verdict(log, log)
    assert (result["passed"], result["nan"], result["infinite"][0]["step"]) == (False, [], 6)
