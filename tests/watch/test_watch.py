"""`watch`, its log, and `rxhash log`."""

import io
import json
import math
import os
import threading

import pytest
import torch
from support import FROZEN, ROOT, cli, entry, python, raw_file
from torch_support import small_net

from rxhash import FormatError, MismatchError, digest, watch
from rxhash._watch import handle as handle_module
from rxhash._watch import log as log_module


def train(net, optimizer, steps, after=lambda step: None):
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        net(torch.randn(5, 4, generator=torch.Generator().manual_seed(step))).square().sum().backward()
        optimizer.step()
        after(step)


def setup():
    net = small_net()
    net[0].requires_grad_(False)
    return net, torch.optim.SGD(net.parameters(), lr=0.01)


def logged(path):
    return {step: manifest for _, step, manifest in records_in(path)}


def records_in(path):
    with log_module.read(path) as records:
        return [(each.run, each.step, each.contents.manifest()) for each in records]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("scheme", ["tree", "strict"])
def test_each_record_equals_a_plain_digest(tmp_path, background, scheme):
    net, optimizer = setup()
    plain = {0: digest(net, scheme=scheme)}
    with watch(net, optimizer, every=2, log=tmp_path / "log", background=background, scheme=scheme) as handle:
        train(net, optimizer, 5, lambda step: plain.update({step: digest(net, scheme=scheme)}))
        assert handle.latest == plain[4]
        assert [handle.find(plain[step]) for step in range(5)] == [0, None, 2, None, 4]
        assert handle.find(str(plain[2])) == 2
    train(net, optimizer, 2)
    assert logged(tmp_path / "log") == {step: plain[step] for step in (0, 2, 4, 5)}


@pytest.fixture
def gate(monkeypatch):
    """Holds the background thread back until it is set."""
    from rxhash._watch import capture as capture_module

    gate, original = threading.Event(), capture_module.after_queued_work
    monkeypatch.setattr(
        capture_module, "after_queued_work", lambda devices: lambda: gate.wait(60) and original(devices)()
    )
    return gate


def test_what_a_forward_pass_changes_is_taken_at_once(gate):
    net = torch.nn.Sequential(torch.nn.Embedding(9, 4, max_norm=0.1), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    with watch(net, optimizer, background=True) as handle:
        optimizer.step()
        expected = digest(net)
        net(torch.arange(9)).sum().backward()
        threading.Timer(0.2, gate.set).start()
        waited = []
        optimizer.register_step_pre_hook(lambda *_: waited.append(handle._latest))
        optimizer.step()
        assert gate.is_set()
        assert waited == [expected]
        assert handle.find(expected) == 1


def test_a_change_without_waiting_is_an_error_and_not_a_record(gate):
    net, optimizer = setup()
    with watch(net, optimizer, background=True) as handle:
        train(net, optimizer, 1)
        net[0].weight.add_(1)
        gate.set()
        with pytest.raises(RuntimeError, match=r"'0\.weight' changed while"):
            handle.wait()


def test_moved_and_frozen():
    net, optimizer = setup()
    with watch(net, optimizer) as handle:
        train(net, optimizer, 2)
        handle.assert_moved()
        handle.assert_frozen("0.*")
        with pytest.raises(MismatchError, match="None of the 2"):
            handle.assert_moved("0.*")
        for check in (handle.assert_moved, handle.assert_frozen):
            with pytest.raises(FormatError, match="matches nothing"):
                check("lora*")
        original = net[0].weight.data
        net[0].weight.data = original.bfloat16().float()  # As a merge and unmerge would leave it.
        with pytest.raises(MismatchError) as caught:
            handle.assert_frozen("0.*")
        assert caught.value.names == ["0.weight"]
        train(net, optimizer, 1)
        net[0].weight.data = original
        train(net, optimizer, 1)
    with pytest.raises(MismatchError, match=r"step 3: '0\.weight'"):
        handle.assert_frozen("0.*")


def test_a_closed_watch_that_saw_no_step_passes_nothing():
    with watch(*setup()) as handle:
        pass
    with pytest.raises(RuntimeError, match="step 0"):
        handle.assert_frozen("*")


def test_a_step_that_calls_its_parents_counts_once():
    class Child(torch.optim.SGD):
        def step(self):
            super().step()

    net, _ = setup()
    optimizer = Child(net.parameters(), lr=0.1)
    with watch(net, optimizer) as handle:
        train(net, optimizer, 3)
        assert handle.find(net) == 3


@pytest.mark.parametrize("with_log", [False, True])
def test_memory_is_bounded_and_the_log_fills_the_gap(tmp_path, monkeypatch, with_log):
    monkeypatch.setattr(handle_module, "HISTORY", 3)
    net, optimizer = setup()
    seen = [digest(net)]
    with watch(net, optimizer, log=tmp_path / "log" if with_log else None) as handle:
        train(net, optimizer, 8, lambda _: seen.append(digest(net)))
    assert len(handle._history) == 3 * 40
    assert (handle.find(seen[0]), handle.find(seen[7])) == (0, 7)
    if with_log:
        assert handle.find(seen[2]) == 2
    else:
        with pytest.warns(UserWarning, match="log="):
            assert handle.find(seen[2]) is None


def run(path, steps=4, fault=None):
    net, optimizer = setup()
    with watch(net, optimizer, log=path):
        train(net, optimizer, steps, lambda step: step == fault and net[2].bias.data.add_(1e-3))
    return path


def test_the_command_names_the_step_and_the_tensors(tmp_path):
    a, short, b = run(tmp_path / "a"), run(tmp_path / "short", steps=2), run(tmp_path / "b", fault=2)
    done = cli("log", a, short)
    assert (done.returncode, "steps 4 and 2" in done.stdout) == (0, True)
    done = cli("log", a, b)
    assert (done.returncode, "part at step 3" in done.stdout, "2.bias" in done.stdout) == (1, True, True)
    assert json.loads(cli("log", a, b, "--json").stdout)["step"] == 3


@pytest.mark.filterwarnings("ignore:.*cut short")
def test_a_log_reads_and_grows_after_a_kill_at_any_byte(tmp_path):
    content = run(tmp_path / "whole", steps=1).read_bytes()
    for cut in range(content.index(b"\n"), len(content) - 1, 7):
        (tmp_path / "log").write_bytes(content[:cut])
        assert list(logged(tmp_path / "log")) == [0]
    for cut in (content.index(b"\n") + 5, len(content) - 40):
        (tmp_path / "log").write_bytes(content[:cut])
        assert list(logged(tmp_path / "log")) == [0]
        assert [(number, step) for number, step, _ in records_in(run(tmp_path / "log", 1))] == [
            (1, 0),
            (2, 0),
            (2, 1),
        ]


def test_damage_inside_a_run_and_other_files_are_refused(tmp_path):
    lines = run(tmp_path / "log").read_text().splitlines()
    for middle in (lines[1][99:], lines[1].replace("2.bias", "0.bias"), "[]", lines[2]):
        (tmp_path / "bad").write_text("\n".join([lines[0], middle, *lines[2:]]))
        assert cli("log", tmp_path / "log", tmp_path / "bad").returncode == 2
    (tmp_path / "bad").write_text("\n".join([*lines[:-1], lines[-1][:-1] + ",}"]))
    assert cli("log", tmp_path / "log", tmp_path / "bad").returncode == 2
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(FormatError, match="not a watch log"):
        run(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"


def test_the_frozen_log_opens():
    records = logged(FROZEN / "watch-1.jsonl")
    assert records == {step: digest({"weight": torch.full((1, 2), 1.0 - step)}) for step in range(3)}


@pytest.mark.parametrize(
    ("example", "says"), [("lora_loop.py", "stayed frozen"), ("weight_sync.py", "equals step 0")]
)
def test_the_examples(example, says):
    done = python(ROOT / "examples" / example)
    assert done.returncode == 0, done.stderr
    assert says in done.stdout


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("scheme", ["tree", "strict"])
def test_an_overwritten_buffer_is_not_frozen(background, scheme):
    net, optimizer = setup()
    with watch(net, optimizer, background=background, scheme=scheme) as handle:
        optimizer.step()
        handle.assert_frozen("*")
        original = net[1].cache.clone()
        net[1].cache.zero_()
        optimizer.step()
        net[1].cache.copy_(original)
        with pytest.raises(MismatchError, match=r"step 2: '1\.cache'"):
            handle.assert_frozen("*")


@pytest.mark.parametrize("scheme", ["tree", "strict"])
def test_buffers_alone_are_no_training(scheme):
    net = small_net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0)
    with watch(net, optimizer, scheme=scheme) as handle:
        net[1].cache.zero_()
        train(net, optimizer, 1)
        with pytest.raises(MismatchError, match="Only buffers moved"):
            handle.assert_moved()
        handle.assert_moved("*.running_mean")
    with pytest.raises(MismatchError, match="None of the 6"):
        handle.assert_moved()


@pytest.mark.filterwarnings("ignore:NaN first")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2])
@pytest.mark.parametrize(("value", "says"), [(math.nan, "NaN"), (-math.inf, "infinity")])
def test_a_move_to_nan_or_infinity_is_no_training(dtype, value, says):
    net, optimizer = setup()
    net.scale = torch.nn.Parameter(torch.ones(2).to(dtype), requires_grad=False)
    with watch(net, optimizer) as handle:
        net.scale.data = torch.tensor([1, value]).to(dtype)
        train(net, optimizer, 1)
        handle.assert_moved("2.*")
        with pytest.raises(MismatchError, match=f"moved to {says}: 'scale'"):
            handle.assert_moved()
    with pytest.raises(MismatchError, match=f"moved to {says}: 'scale'"):
        handle.assert_moved()


def test_an_infinity_from_the_start_is_no_divergence():
    net, optimizer = setup()
    net.mask = torch.nn.Parameter(torch.tensor([0, -math.inf]))
    with watch(net, optimizer) as handle:
        net.mask.data[0] = 1
        handle.assert_moved()


@pytest.mark.filterwarnings("ignore:NaN first")
@pytest.mark.parametrize("background", [False, True])
def test_a_model_that_is_gone_by_closing_is_judged_by_its_last_record(background):
    net, optimizer = setup()
    with watch(net, optimizer, background=background) as handle:
        train(net, optimizer, 1)
        net[0].bias.data[0] = math.nan
        optimizer.step()
        handle.wait()
        net.to("meta")
    handle.assert_moved("2.*")
    with pytest.raises(MismatchError) as caught:
        handle.assert_moved()
    assert caught.value.names == ["0.bias"]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("every", [2, 10])
def test_the_steps_after_the_last_record_are_covered(tmp_path, background, every):
    net, optimizer = setup()
    with watch(net, optimizer, every=every, background=background, log=tmp_path / "log") as handle:
        train(net, optimizer, 2)
        net[0].weight.requires_grad_(True)
        train(net, optimizer, 1)
        last = digest(net)
        assert handle.find(last) == 3
    train(net, optimizer, 1)
    with pytest.raises(MismatchError) as caught:
        handle.assert_frozen("0.*")
    assert caught.value.names == ["0.weight"]
    handle.assert_frozen("0.bias")
    handle.assert_moved("0.*")
    assert (handle.find(last), handle.find(net)) == (3, None)
    assert list(logged(tmp_path / "log")) == [*range(0, 3, every), 3]


@pytest.mark.parametrize("every", [1, 2, 5])
def test_closing_sees_a_change_after_the_last_step(every):
    net, optimizer = setup()
    with watch(net, optimizer, every=every) as handle:
        train(net, optimizer, 2)
        net[0].weight.data += 1
    with pytest.raises(MismatchError) as caught:
        handle.assert_frozen("0.*")
    assert caught.value.names == ["0.weight"]


def test_a_nan_after_the_last_record_is_no_training():
    net, optimizer = setup()
    handle = watch(net, optimizer, every=3)
    train(net, optimizer, 4)
    net[0].bias.data[0] = math.nan
    optimizer.step()
    with pytest.warns(UserWarning, match="steps 4 to 5"):
        handle.close()
    with pytest.raises(MismatchError) as caught:
        handle.assert_moved()
    assert caught.value.names == ["0.bias"]


def test_steps_that_could_not_be_read_pass_nothing():
    net, optimizer = setup()
    with watch(net, optimizer, every=2) as handle:
        train(net, optimizer, 3)
        net.to("meta")
    for check in (handle.assert_moved, handle.assert_frozen):
        with pytest.raises(RuntimeError, match="after step 2"):
            check("0.*")


def test_what_is_unread_or_empty_passes_nothing():
    net, optimizer = setup()
    net[0].absorbed = net[0].weight.T.contiguous()
    net.register_buffer("hollow", torch.ones(0))
    with watch(net, optimizer) as handle:
        with pytest.warns(UserWarning, match=r"'0\.absorbed'"):
            handle.assert_frozen("0.*")
        for check in (handle.assert_moved, handle.assert_frozen):
            for pattern, says in (("*absorbed", "not read"), ("hollow", "only empty")):
                with pytest.raises(FormatError, match=says):
                    check(pattern)
        with pytest.raises(FormatError, match="matches no weights"):
            handle.assert_moved("*.cache")
    with pytest.raises(FormatError, match="empty"):
        watch({"w": torch.ones(0)}, optimizer)


def test_a_full_disk_costs_one_record(tmp_path):
    resource = pytest.importorskip("resource")
    (net, optimizer), log = setup(), tmp_path / "log"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with watch(net, optimizer, log=log) as handle:
        before = log.read_bytes()
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 99, limits[1]))
        try:
            with pytest.raises(OSError, match="log"):
                train(net, optimizer, 1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (log.read_bytes(), handle.find(net)) == (before, 1)
        train(net, optimizer, 2)
    assert list(logged(log)) == [0, 2, 3]


def test_a_line_that_was_torn_inside_a_run_is_skipped(tmp_path):
    first, second, third = run(tmp_path / "log", steps=2).read_bytes().splitlines()
    for cut in range(1, len(second)):
        with pytest.warns(UserWarning, match="line 2"):
            records = list(log_module.records(io.BytesIO(b"\n".join([first, second[:cut], third])), "log"))
        assert [each.step for each in records] == [0, 2]


def test_a_log_is_never_appended_to_weights(tmp_path):
    # The first two bytes, which are of the header's length, spell "{" and a line break.
    weights = raw_file(json.dumps({"w": entry(0, 4)}).encode().ljust(0x0A7B), b"data")
    path = tmp_path / "file"
    for content in (weights, b'{\n  "format": "rxhash-manifest"\n}\n'):
        path.write_bytes(content)
        with pytest.raises(FormatError, match="not a watch log"):
            run(path)
        assert path.read_bytes() == content
    path.unlink()
    net, optimizer = setup()
    with watch(net, optimizer, log=path):
        path.write_bytes(weights)
        with pytest.raises(FormatError, match="not a watch log"):
            optimizer.step()
    assert path.read_bytes() == weights


def sparse_run(path, every, lr=0.01, steps=5, seed=0):
    net = small_net(seed)
    net.absorbed = torch.ones(1)
    optimizer = torch.optim.SGD(net.parameters(), lr=lr)
    with watch(net, optimizer, log=path, every=every):
        train(net, optimizer, steps)
    return path


@pytest.mark.filterwarnings("ignore:NaN first")
def test_logs_that_share_only_step_0_do_not_agree(tmp_path):
    a, b = sparse_run(tmp_path / "a", 2, lr=0.1), sparse_run(tmp_path / "b", 3, steps=7, lr=0.9)
    done = cli("log", a, b)
    assert (done.returncode, "only step 0" in done.stderr) == (2, True)
    assert cli("log", a, sparse_run(tmp_path / "c", 3, seed=1)).returncode == 1
    done = cli("log", sparse_run(a, 1), sparse_run(b, 1))
    assert (done.returncode, "only step 0 in run 1" in done.stderr) == (2, True)


def test_what_two_logs_do_not_share_is_named(tmp_path):
    a, b = sparse_run(sparse_run(tmp_path / "a", 5, seed=1), 1), sparse_run(tmp_path / "b", 2)
    done = cli("log", a, b)
    assert done.returncode == 0
    for words in (f"all of run 1 in {a}", f"2 steps of run 2 in {a} (1, 3)", "absorbed"):
        assert words in done.stdout
    result = json.loads(cli("log", a, b, "--json").stdout)
    assert [(each["log"], each["run"], each["steps"]) for each in result["uncompared"]] == [
        ("a", 1, [0, 5]),
        ("a", 2, [1, 3]),
    ]
    assert result["unchecked"] == ["absorbed"]


@pytest.mark.skipif(os.name != "posix", reason="It needs named pipes.")
def test_a_log_from_a_pipe(tmp_path):
    a, b = run(tmp_path / "a"), run(tmp_path / "b", fault=2)
    for piped, status in ((a, 0), (b, 1)):
        assert cli("log", a, "/dev/stdin", input=piped.read_text()).returncode == status
    os.mkfifo(tmp_path / "pipe")
    done = cli("log", a, tmp_path / "pipe", timeout=60)
    assert (done.returncode, "no writer" in done.stderr) == (2, True)
