"""`watch(trace=True)`, and the first cause that `rxhash log` names."""

import contextlib
import copy
import functools
import hashlib
import json
import math
import pickle
import random
import warnings

import pytest
import torch
from logs import cause, report, verdict
from support import FROZEN, tensor_digest
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import checkpoint

from rxhash import FormatError, digest, watch
from rxhash._watch import log as log_module
from rxhash._watch import recorder
from rxhash._watch.compare import compare

SELECTIVE = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])


class Net(nn.Module):
    def __init__(self, dropout=0.3, checkpointing=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.checkpointing = nn.Linear(4, 8), checkpointing
        # Selective checkpointing forbids changing a saved output in place.
        in_place = "context_fn" not in (checkpointing or ())
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 8), nn.ReLU(in_place), nn.Dropout(dropout)) for _ in range(2)
        )
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = checkpoint.checkpoint(layer, x, **self.checkpointing) if self.checkpointing else layer(x)
        return self.head(x)


class Run:
    """Three steps. `fault` is called with the run at the place `at` of step 2."""

    def __init__(self, log, fault=None, at="start", *, passes=1, autocast=False, evaluation=None, **options):
        self.net = Net(options.pop("dropout", 0.3), options.pop("checkpointing", None))
        self.optimizer = torch.optim.AdamW(self.net.parameters(), lr=0.01)
        self.log, wrap = log, options.pop("wrap", lambda net: net)
        model = wrap(self.net)
        watched = self.net if options.pop("inner", False) else model
        with contextlib.ExitStack() as stack:
            if log:
                stack.enter_context(watch(watched, self.optimizer, log=log, **{"trace": True} | options))
            for step in range(1, 4):
                self.batches = torch.randn(passes, 5, 4, generator=torch.Generator().manual_seed(step))
                self.target, plant = 0, {at: fault} if step == 2 and fault else {}
                plant.get("start", id)(self)
                for batch in self.batches:
                    with torch.autocast("cpu", enabled=autocast):
                        loss = (model(batch) - self.target).square().sum()
                    loss.backward()
                nn.utils.clip_grad_norm_(self.net.parameters(), 0.1)
                plant.get("clipped", id)(self)
                self.optimizer.step()
                self.optimizer.zero_grad()
                if evaluation:
                    with evaluation():
                        self.net.eval()(torch.ones(step, 4))
                    self.net.train()

    def outcome(self):
        return digest({"net": self.net, "optimizer": self.optimizer, "rng": torch.get_rng_state()})


def traces(path):
    with log_module.opened(path) as file:
        return [each.notes.traces for each in log_module.records(file, "log")]


def nudged(tensor):
    return tensor * 1.01 + 0.01


def nudge_update(run):
    def hook(*_):
        run.net.head.bias.data.add_(1e-3)

    run.optimizer.register_step_post_hook(hook)
    run.optimizer._optimizer_step_post_hooks.move_to_end(
        next(reversed(run.optimizer._optimizer_step_post_hooks)), False
    )


def nudge_gradient(run):
    weight = run.net.layers[0][0].weight
    hook = weight.register_hook(nudged)
    # The tracer's hook came first, and a faulty kernel would come before both.
    for key in [key for key in weight._backward_hooks if key != hook.id]:
        weight._backward_hooks[key] = weight._backward_hooks.pop(key)


def nudge_output(run):
    run.net.layers[1][0].register_forward_hook(lambda *call: nudged(call[2]), prepend=True)


FAULTS = {
    ("batch", "x"): (lambda run: run.batches[-1, 0, 0].add_(1), "start"),
    ("rng", "torch"): (lambda run: torch.rand(1), "start"),
    ("forward", "layers.1.0"): (nudge_output, "start"),
    ("backward", ""): (lambda run: setattr(run, "target", 1), "start"),
    ("backward", "layers.0.0.weight"): (nudge_gradient, "start"),
    ("backward", "head.bias"): (lambda run: run.net.head.bias.grad.mul_(2), "clipped"),
    ("optimizer", "lr"): (lambda run: run.optimizer.param_groups[0].update(lr=0.02), "start"),
    ("optimizer", "head.weight"): (
        lambda run: run.optimizer.state[run.net.head.weight]["exp_avg"].zero_(),
        "start",
    ),
    ("weights", "head.bias"): (nudge_update, "start"),
}
SETUPS = {
    "plain": {},
    "accumulation": {"passes": 3},
    "reentrant": {"checkpointing": {"use_reentrant": True}},
    "not reentrant": {"checkpointing": {"use_reentrant": False}, "passes": 2},
    "selective": {"checkpointing": {"use_reentrant": False, "context_fn": SELECTIVE}},
    "autocast": {"autocast": True},
    "evaluation": {"evaluation": torch.inference_mode},
    "background": {"background": True},
}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_trace_changes_no_bit_and_names_each_fault(tmp_path, setup):
    options = SETUPS[setup]
    assert Run(None, **options).outcome() == Run(tmp_path / "a", **options).outcome()
    result = verdict(tmp_path / "a", Run(tmp_path / "b", **options).log)
    assert (result["identical"], result["traced"], result["cause"]) == (True, 3, None)
    assert set(result["unchecked"]) <= {"checkpointing.context_fn"}
    for number, (expected, (fault, at)) in enumerate(FAULTS.items()):
        assert cause(tmp_path / "a", Run(tmp_path / str(number), fault, at, **options).log) == (2, *expected)


@pytest.mark.parametrize("size", [256, recorder.BUFFER])
def test_the_events_are_in_order_and_equal_hashlibs(tmp_path, monkeypatch, size):
    monkeypatch.setattr(recorder, "BUFFER", size)
    net = Net(dropout=0)
    optimizer, batch = torch.optim.SGD(net.parameters(), momentum=0.9), torch.randn(4, 5).T
    before_relu = net.layers[0][0](net.first(batch))
    with watch(net, optimizer, log=tmp_path / "a", trace=True):
        net(batch).sum().backward()
        optimizer.step()
    events = traces(tmp_path / "a")[1][0].events
    assert list(dict.fromkeys(each.stage for each in events)) == [
        "batch",
        "rng",
        "forward",
        "backward",
        "optimizer",
    ]
    gradients = [each.name for each in events if each.kind == "gradient"]
    assert (len(gradients), gradients[0][:4], gradients[-1][:5]) == (8, "head", "first")
    values = {(each.kind, each.name): each.value for each in events}
    for key, tensor in {
        ("batch", "x"): batch,
        ("output", "layers.0.0"): before_relu,
        ("gradient", "first.weight"): net.first.weight.grad,
        ("final gradient", "head.bias"): net.head.bias.grad,
        ("state", "head.weight"): optimizer.state[net.head.weight]["momentum_buffer"],
    }.items():
        text = f"F32{tuple(tensor.shape)}{tensor_digest('tree', tensor.detach().numpy().tobytes()).hex()}"
        assert values[key] == hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("evaluation", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_evaluation_and_recomputation_are_no_difference(tmp_path, evaluation):
    other = Run(
        tmp_path / "b", evaluation=evaluation, checkpointing={"use_reentrant": evaluation is torch.no_grad}
    )
    result = verdict(Run(tmp_path / "a").log, other.log)
    assert (result["identical"], [each for each in result["unchecked"] if "checkpointing" not in each]) == (
        True,
        [],
    )


def test_a_generator_that_has_no_effect_is_only_noted(tmp_path):
    def draw(run):
        torch.rand(1)
        run.net.head.register_forward_hook(lambda *_: random.random() and None)

    def draw_and_change(run):
        draw(run)
        run.optimizer.param_groups[0]["lr"] = 0.5

    a = Run(tmp_path / "a", dropout=0).log
    status, text = report(a, Run(tmp_path / "b", draw, dropout=0).log)
    assert (status, "torch random number generator's state first differs at step 2" in text) == (0, True)
    c = Run(tmp_path / "c", draw_and_change, dropout=0).log
    assert "step 2: the optimizer's lr (group 0), '0.01' against '0.5'." in report(a, c)[1]


def looped(log, step, seed=0, **options):
    """Three calls of `step` with a linear model, its optimizer and the step's number."""
    torch.manual_seed(0)
    net = nn.Linear(2, 2)
    optimizer = torch.optim.SGD([net.weight], lr=0.1)
    torch.manual_seed(seed)
    with watch(net, optimizer, log=log, trace=True, **options), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No optimizer holds")  # Some tests step the bias themselves.
        for number in range(1, 4):
            net.zero_grad()
            step(net, number)
            optimizer.step()
    return log


@pytest.mark.parametrize(
    ("loss", "stage", "likely"),
    [
        (lambda net: net(torch.randn(2)), "batch", ["torch"]),
        (lambda net: net(torch.ones(2)) * torch.randn(2), "backward", ["torch"]),
        (lambda net: torch.randn(2) * net(torch.ones(2)), "backward", ["torch"]),
        (lambda net: net(torch.ones(2) * torch.initial_seed()), "batch", []),
    ],
)
def test_noise_from_outside_the_model(tmp_path, loss, stage, likely):
    logs = [looped(tmp_path / str(seed), lambda net, _: loss(net).sum().backward(), seed) for seed in (1, 2)]
    found, line = verdict(*logs)["cause"], report(*logs)[1].splitlines()[1]
    assert (found["stage"], found["likely_rng"]) == (stage, likely)
    assert ("likely cause is the torch" if likely else "torch random number generator's state also") in line


def test_another_optimizer_of_the_model(tmp_path):
    def logged(name, lr=0.1, momentum=0.0, unrelated=0.1):
        def step(net, number):
            torch.optim.SGD([torch.zeros(1)], unrelated).step()
            other = torch.optim.SGD([net.bias], lr if number == 2 else 0.1, 0.9)
            other.state[net.bias]["momentum_buffer"] = torch.full((2,), momentum)
            net(torch.ones(2)).sum().backward()
            other.step()
            net(torch.ones(2)).sum().backward()

        return looped(tmp_path / name, step)

    a = logged("a")
    assert verdict(a, logged("b", unrelated=0.5))["identical"]
    text = report(a, logged("c", lr=0.5))[1]
    assert "step 2: another optimizer's lr (the group with bias), '0.1' against '0.5'." in text
    assert "after a step of another optimizer" in report(a, logged("d", momentum=1.0))[1]


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.jacrev, torch.func.jacfwd])
def test_calls_under_a_transform_are_unseen(tmp_path, transform):
    def step(net, number):
        transform(net)(torch.ones(3, 2)).sum().backward()

    with pytest.warns(UserWarning, match="can't see the calls under torch.func"):
        log = looped(tmp_path / "a", step)
    assert verdict(log, log)["unchecked"] == ["the calls under torch.func transforms"]
    assert "final gradient" in {each.kind for each in traces(log)[1][0].events}


def test_a_nan_between_two_records_gets_no_step_and_no_source(tmp_path):
    def step(net, number):
        net(torch.full((2,), math.nan if number == 2 else 1.0)).sum().backward()

    with pytest.warns(UserWarning, match="at one of steps 1 to 3"):
        log = looped(tmp_path / "a", step, every=3)
    text = report(log)[1]
    assert (text.count("at one of steps 1 to 3"), "first seen" in text) == (1, False)


@pytest.mark.filterwarnings("ignore:NaN first")
def test_a_nan_that_healthy_steps_had_is_not_the_source(tmp_path):
    def step(net, number):
        net.forward = lambda x: nn.Linear.forward(net, x.nan_to_num())
        (net(torch.tensor([1, math.nan])).sum() * (math.nan if number == 3 else 1)).backward()

    log = looped(tmp_path / "a", step)
    assert verdict(log, log)["nan"][0]["origin"] == "the gradient of the output of the model"


def test_a_pass_that_only_one_run_has(tmp_path):
    def repeat(run):
        run.batches = run.batches.repeat(2, 1, 1)

    a, b = Run(tmp_path / "a").log, Run(tmp_path / "b", repeat).log
    assert cause(a, b) == (2, "batch", "x")
    assert "which only the second run has" in report(a, b)[1]


def test_a_difference_that_has_not_reached_the_weights_parts_the_runs(tmp_path):
    def spoil(run):
        run.optimizer.param_groups[0]["initial_lr"] = spoil.value

    logs = [Run(tmp_path / str(spoil.value), spoil).log for spoil.value in (1, 2)]
    status, text = report(*logs)
    assert (status, "initial_lr" in text, "weights are still equal" in text) == (1, True, True)


def test_a_cause_after_skipped_steps_is_qualified(tmp_path):
    a, b = Run(tmp_path / "a", every=3), Run(tmp_path / "b", *FAULTS["batch", "x"], every=3)
    assert "Step 2 was not compared" in report(a.log, b.log)[1]


def test_a_traced_log_compares_with_an_untraced_one(tmp_path):
    plain = Run(tmp_path / "a", trace=False).log
    result = verdict(plain, Run(tmp_path / "b").log)
    assert (result["identical"], result["unchecked"]) == (True, ["the trace that only one log has"])
    result = verdict(plain, Run(tmp_path / "c", *FAULTS["batch", "x"]).log)
    assert (result["step"], result["cause"], result["traced"]) == (2, None, 0)


@pytest.mark.filterwarnings("ignore:NaN first")
def test_the_origin_of_a_nan(tmp_path):
    def spoil(run):
        run.net.layers[1][0].register_forward_hook(lambda *call: call[2] * math.nan, prepend=True)

    log = Run(tmp_path / "a", spoil).log
    status, text = report(log, log)
    assert (status, "at step 2" in text, "first seen in the output of layers.1.0" in text) == (1, True, True)


@pytest.mark.parametrize("size", [256, recorder.BUFFER])
def test_no_activation_is_kept_alive(tmp_path, monkeypatch, size):
    monkeypatch.setattr(recorder, "BUFFER", size)
    net, storages = Net(), []
    for module in net.modules():
        module.register_forward_hook(lambda *call: storages.append(StorageWeakRef(call[2].untyped_storage())))
    with watch(net, torch.optim.SGD(net.parameters()), log=tmp_path / "a", trace=True):
        net(torch.ones(5, 4))
        net(torch.ones(5, 4)).sum().backward()
        assert (len(storages), all(each.expired() for each in storages)) == (22, True)


def test_copies_errors_and_closing_leave_no_mark(tmp_path):
    def meddle(run):
        with torch.random.fork_rng(devices=[]):
            for twin in (copy.deepcopy(run.net), pickle.loads(pickle.dumps(run.net))):
                twin(torch.ones(1, 4)).sum().backward()
        with pytest.raises(RuntimeError), torch.no_grad():
            run.net(torch.ones(1, 3))

    run = Run(tmp_path / "b", meddle)
    result = verdict(Run(tmp_path / "a").log, run.log)
    assert (result["identical"], result["unchecked"]) == (True, [])
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in run.net.modules())
    assert not any(each._backward_hooks for each in run.net.parameters())


def test_a_frozen_encoder_keeps_its_fused_path(tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Linear(16, 1))
    net[0].requires_grad_(False)
    batch, optimizer = torch.randn(3, 7, 16), torch.optim.SGD(net.parameters())
    with watch(net, optimizer, log=tmp_path / "a", trace=True):
        net(batch).sum().backward()
        optimizer.step()
        net[0].eval()
        traced = net(batch)
    assert torch.equal(traced, net(batch))
    assert "0.linear1" in {each.name for each in traces(tmp_path / "a")[1][0].events}


def test_sparse_gradients_and_a_model_in_eval_mode(tmp_path):
    for name, scale in (("a", 1), ("b", 2)):
        torch.manual_seed(0)
        net = nn.Embedding(9, 4, sparse=True).eval()
        optimizer = torch.optim.SparseAdam(net.parameters())
        net.weight.register_hook(lambda gradient, scale=scale: gradient * scale)
        with watch(net, optimizer, log=tmp_path / name, trace=True):
            net(torch.tensor([1, 1, 3])).sum().backward()
            optimizer.step()
    assert cause(tmp_path / "a", tmp_path / "b") == (1, "backward", "weight")
    assert traces(tmp_path / "a")[1][0].events[0].kind == "batch"


@pytest.mark.parametrize(("inner", "says"), [(False, "inside compiled"), (True, "the batch")])
def test_under_torch_compile(tmp_path, inner, says):
    graphs = []

    def backend(graph, _):
        graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    def compiled(net):
        torch.compiler.reset()
        return torch.compile(net, backend=backend, fullgraph=True)

    expected = Run(None, wrap=compiled).outcome()
    with pytest.warns(UserWarning, match=f"can't see .*{says}"):
        assert Run(tmp_path / "a", wrap=compiled, inner=inner).outcome() == expected
    assert graphs == [graphs[0]] * 2
    result = verdict(tmp_path / "a", Run(tmp_path / "b").log)
    assert (result["identical"], says in result["unchecked"][0]) == (True, True)
    faulty = Run(tmp_path / "c", *FAULTS["backward", "head.bias"]).log
    assert cause(tmp_path / "a", faulty) == (2, "backward", "head.bias")


def test_with_accelerate(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    for name, shift in (("a", 0), ("b", 1)):
        accelerator, net = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), Net()
        net, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters()))
        with watch(net, optimizer, log=tmp_path / name, trace=True):
            for number in range(6):
                with accelerator.accumulate(net):
                    accelerator.backward(net(torch.ones(2, 4) + shift * (number == 3)).sum())
                    optimizer.step()
                    optimizer.zero_grad()
    assert cause(tmp_path / "a", tmp_path / "b") == (2, "batch", "x")


@pytest.mark.filterwarnings("ignore")
def test_with_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, log, factor):
            super().__init__()
            self.net, self.path, self.factor = Net(), log, factor

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_start(self):
            self.watch = watch(self, self.optimizers(), log=self.path, trace=True)

        def training_step(self, batch):
            return self.net(batch).sum()

        def on_before_optimizer_step(self, optimizer):
            self.net.head.bias.grad *= self.factor if self.global_step == 1 else 1

    for name, factor in (("a", 1), ("b", 2)):
        task, quiet = Task(tmp_path / name, factor), {"enable_progress_bar": False, "logger": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, enable_checkpointing=False, **quiet)
        trainer.fit(task, torch.utils.data.DataLoader(torch.ones(6, 4), batch_size=2))
        task.watch.close()
    assert cause(tmp_path / "a", tmp_path / "b") == (2, "backward", "net.head.bias")


def test_what_a_trace_needs(tmp_path):
    net = Net()
    optimizer = torch.optim.SGD(net.parameters())
    with pytest.raises(FormatError, match="log="):
        watch(net, optimizer, trace=True)
    with pytest.raises(TypeError, match="needs modules"):
        watch(net.state_dict(), optimizer, log=tmp_path / "a", trace=True)


def test_a_damaged_trace_is_refused(tmp_path):
    first, second, *_ = Run(tmp_path / "a").log.read_text().splitlines()
    record = json.loads(second)
    changes = (
        {"events": [[0, 999, ""]]},
        {"kinds": [["odd", ""]]},
        {"names": 1},
        {"nan": [10**6]},
        {"drawn_outside": None},
        {"unseen": [1]},
    )
    for damage in ({"trace": 1}, {"nan": "x"}, *({"trace": [record["trace"][0] | each]} for each in changes)):
        (tmp_path / "b").write_text(f"{first}\n{json.dumps(record | damage)}\n")
        with pytest.raises(FormatError, match=r"line 2: .* damaged"):
            verdict(tmp_path / "a", tmp_path / "b")


def frozen_run(log, start, values):
    """The run of `watch-1.jsonl`, whose weights fall by the batch at each step."""
    net = nn.Linear(2, 1, bias=False)
    nn.init.constant_(net.weight, 1.0 - start)
    optimizer = torch.optim.SGD(net.parameters(), lr=1)
    with watch(net, optimizer, log=log, start=start, trace=True):
        for value in values:
            net(torch.full((1, 2), value)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return log


def test_the_frozen_logs_compare_with_each_other_and_with_new_ones(tmp_path):
    sample = FROZEN / "watch-2.jsonl"
    result = verdict(FROZEN / "watch-1.jsonl", sample)
    assert (result["identical"], result["compared"], result["resumed"][0]["step"]) == (True, 3, 1)
    assert [(each["step"], each["origin"]) for each in result["nan"]] == [(3, "the batch (input)")]
    result = verdict(sample, frozen_run(tmp_path / "a", 0, [1.0, 1.0]))
    assert (result["identical"], result["traced"]) == (True, 2)
    assert cause(sample, frozen_run(tmp_path / "b", 0, [1.0, 2.0])) == (2, "batch", "input")


def test_a_credential_among_the_optimizers_settings_is_not_logged(tmp_path):
    net = nn.Linear(2, 2)
    optimizer = torch.optim.SGD([{"params": net.parameters(), "password": "HUSH"}], lr=0.1)
    with watch(net, optimizer, log=tmp_path / "log", trace=True):
        net(torch.ones(2)).sum().backward()
        optimizer.step()
    text = (tmp_path / "log").read_text()
    assert "password" in text
    assert "HUSH" not in text


class Wobbling(nn.Module):
    """Its backward pass is off by `error`."""

    def __init__(self, error):
        super().__init__()
        self.error = error

    def forward(self, x):
        copy = x.clone()
        copy.register_hook(lambda gradient: gradient + self.error)
        return copy + 0


@pytest.mark.parametrize("steps", [True, False])
def test_the_module_whose_backward_pass_differs_is_named(tmp_path, steps):
    def run(name, error):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh(), Wobbling(error)), nn.Linear(4, 4))
        optimizer = torch.optim.AdamW(model.parameters())
        with watch(model, optimizer, log=tmp_path / name, trace=True):
            model(torch.ones(2, 4)).square().sum().backward()
            if steps:
                optimizer.step()
        return tmp_path / name

    first = run("a", 0)
    assert compare(first, run("b", 0)).passed
    found = compare(first, run("c", 1e-4)).cause
    assert (found["stage"], found["name"]) == ("backward", "1.1")


def test_replays_must_have_the_same_passes_and_final_gradients(tmp_path):
    def run(name, more):
        torch.manual_seed(0)
        model = nn.Linear(4, 4)
        with watch(model, torch.optim.SGD(model.parameters()), log=tmp_path / name, trace=True):
            model(torch.ones(4)).sum().backward()
            more(model)
        return tmp_path / name

    first = run("a", bool)
    assert not compare(first, run("b", lambda model: model(torch.ones(4)))).passed
    assert not compare(first, run("c", lambda model: model.weight.grad.mul_(2))).passed
