"""The real Tinker SDK against a small server on loopback."""

import asyncio
import copy
import hashlib
import json
import pickle
import runpy
import sys

import pytest
import tinker
from fake_tinker import EMPTY_ADAM, FakeTinker
from peft import LoraConfig
from servers import serving
from support import FROZEN, ROOT, SMOL, cli
from tinker_cookbook import renderers, tokenizer_utils
from tinker_cookbook.recipes.math_rl.math_env import Gsm8kDataset, MathEnv

import rxhash.tinker as api
from rxhash import FormatError, MismatchError, RxhashError, _cli

pytestmark = pytest.mark.hub

EXAMPLE = ROOT / "examples" / "kernel_baseline.py"
ESTIMATORS = ["--candidate", f"{EXAMPLE}:candidate", "--reference", f"{EXAMPLE}:reference"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello there."}]


@pytest.fixture(scope="module")
def model(hub_model):
    return str(hub_model(SMOL))


@pytest.fixture(scope="module")
def renderer(model):
    return renderers.get_renderer("role_colon", tokenizer_utils.get_tokenizer(model))


@pytest.fixture
def server(store, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with serving(FakeTinker(store)) as fake:
        monkeypatch.setenv("TINKER_BASE_URL", fake.url)
        yield fake


@pytest.fixture
def service(server):
    with tinker.ServiceClient(default_headers_overrides={"Modal-Secret": "hush"}) as client:
        yield client


@pytest.fixture
def command(capsys):
    """Runs a command in this process, which has already paid for the imports."""

    def run(*arguments):
        status = _cli._run(["tinker", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


def legacy_datum(renderer, messages):
    model_input, weights = renderer.build_supervised_example(messages)
    ids = model_input.to_ints()
    return {"tokens": ids[:-1], "targets": ids[1:], "weights": weights.tolist()[1:]}


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def failed_restore(service, record, **options):
    with pytest.raises(MismatchError) as caught:
        api.verify_restore(service, record, **options)
    assert caught.value.report["passed"] is False
    return caught.value.report


def test_a_fixed_batch(renderer, model, tmp_path):
    row = {"question": "What is 2 + 2?", "answer": "2 + 2 = 4\n#### 4"}
    (tmp_path / "rows").write_text(
        f"{json.dumps({'messages': CHAT})}\r\n\r\n{json.dumps(row)}\r\n", "utf-8-sig"
    )
    asked = [
        {"role": "user", "content": row["question"] + Gsm8kDataset.question_suffix()},
        {"role": "assistant", "content": row["answer"]},
    ]
    rows = [legacy_datum(renderer, CHAT), legacy_datum(renderer, MathEnv.standard_fewshot_prefix() + asked)]
    batch = api.fixed_batch(tmp_path / "rows", renderer="role_colon", tokenizer=model, fewshot=True)
    assert (batch.sha256, batch.legacy_sha256) == (
        sha256(json.dumps(rows, sort_keys=True, separators=(",", ":"))),
        None,
    )
    assert api.fixed_batch(CHAT, renderer=renderer).legacy_sha256 == sha256(json.dumps(rows[0]))
    for bad, says in (
        ([{"text": "x"}], "no conversation"),
        (CHAT[:1], "no token to score"),
        ([], "no conversations"),
    ):
        with pytest.raises(FormatError, match=says):
            api.fixed_batch(bad, renderer=renderer)


@pytest.mark.parametrize("can_export", [True, False])
def test_init_and_restore(server, service, store, renderer, can_export):
    server.can_export = can_export
    server.archive = "redirect"
    server.stale_urls = 1
    store.cuts = [100]
    record = api.create_init(service, "base", renderer=renderer, rank=4, seed=7, out="init.json")
    assert server.called("create_model")[0]["user_metadata"] == {
        "base_model": "base",
        "rank": "4",
        "seed": "7",
        "renderer_name": "role_colon",
    }
    assert (record["adapter"]["fresh"], record["weights_info"]["lora_rank"]) == (True, 4)
    report = api.verify_restore(service, "init.json")
    assert (report["passed"], report["weights"]["identical"], report["outputs"]["identical"]) == (
        True,
        True,
        True,
    )
    assert {call["ttl_seconds"] for call in server.called("save_weights_external")} == {3600}
    assert all(
        (headers["Modal-Secret"], headers["X-API-Key"]) == ("hush", "tml-dummy") for headers in server.headers
    )
    assert not any(word in str(headers) for headers in store.requests for word in ("hush", "tml-"))
    assert list(server.saved) == [record["checkpoint_uri"]]
    assert bool(server.called("archive")) is not can_export
    server.on_load = lambda model: model | {"seed": 99}
    assert failed_restore(service, record)["weights"]["identical"] is False


@pytest.mark.parametrize(
    ("reply", "says"),
    [
        (({"url": "elsewhere"}, 200), "no archive"),
        ((b"", 200), "no archive"),
        ((b"\x1f\x8b\x08\x00broken", 200), "/archive"),
        (({}, 404), "404"),
        (({}, 410), "410"),
        (({}, 503), "503"),
    ],
)
def test_an_answer_that_is_no_archive_leaves_a_restore_unproved(server, service, renderer, reply, says):
    record = api.create_init(service, "base", renderer=renderer)
    server.can_export = False
    server.archive = reply
    weights = failed_restore(service, record)["weights"]
    assert weights["identical"] is None
    assert says in weights["note"]
    assert list(server.saved) == [record["checkpoint_uri"]]


def test_an_archive_that_fails_records_no_init(server, service, renderer, tmp_path):
    server.can_export = False
    server.archive = ({}, 410)
    with pytest.raises(RxhashError, match="410"):
        api.create_init(service, "base", renderer=renderer, out="init.json")
    assert not list(tmp_path.iterdir())


def test_an_archive_that_fails_after_the_step_leaves_the_optimizer_unproved(server, service, renderer):
    record = api.create_init(service, "base", renderer=renderer)
    server.can_export = False
    archive_reply = server.archive_reply
    server.archive = "redirect"
    server.archive_reply = lambda body: ({}, 410) if server.called("optim_step") else archive_reply(body)
    report = failed_restore(service, record, optimizer=True)
    assert (report["weights"]["passed"], report["optimizer"]["weights_identical"]) == (True, None)


def test_a_sampler_checkpoint_that_cannot_be_loaded_is_read_from_its_archive(server, service):
    client = service.create_lora_training_client("base", rank=4, seed=7).result()
    path = client.save_weights_for_sampler("mine").result().path
    server.on_load = lambda model: model["not for training"]
    with pytest.raises(RxhashError, match="load the checkpoint"):
        api.adapter_hash(path, service=service)
    server.archive = "redirect"
    assert api.adapter_hash(path, service=service) == api.adapter_hash(client)
    assert list(server.saved) == [path]


def test_only_the_exports_that_rxhash_made_are_deleted(server, service):
    client = service.create_lora_training_client("base", rank=4, seed=7).result()
    expected = api.adapter_hash(client).adapter_sha256
    saves = (client.save_state, client.save_weights_for_sampler, client.save_weights_external)
    paths = [save("mine").result().path for save in saves]
    for path in paths:
        assert api.adapter_hash(path, service=service).adapter_sha256 == expected
    assert list(server.saved) == paths
    assert not server.called("archive")
    server.deletion_status = 405
    assert api.adapter_hash(client).adapter_sha256 == expected
    server.deletion_status = 403
    with pytest.warns(UserWarning, match="delete the export"):
        assert api.adapter_hash(client).adapter_sha256 == expected


def test_weights_and_outputs_are_judged_apart(server, service, renderer):
    record = api.create_init(service, "base", renderer=renderer)
    server.on_load = lambda model: model | {"seed": 99}
    report = failed_restore(service, record)
    assert (report["passed"], report["weights"]["identical"], report["outputs"]["identical"]) == (
        False,
        False,
        True,
    )
    server.on_load = lambda model: model | {"drift": 1e-3}
    report = failed_restore(service, record)
    assert (report["passed"], report["weights"]["identical"]) == (False, True)
    assert report["outputs"]["parity"]["max_abs"] == pytest.approx(1e-3, rel=1e-3)
    assert api.verify_restore(service, record, atol=2e-3)["passed"]
    server.can_export = False
    assert failed_restore(service, record, atol=2e-3)["weights"]["identical"] is None
    with pytest.raises(FormatError, match="damaged"):
        api.verify_restore(service, record | {"logprobs": [[0.0]]})


def test_the_optimizer_is_proved_on_a_copy(server, service, renderer, command):
    record = api.create_init(service, "base", renderer=renderer, out="init.json")
    before = copy.deepcopy((server.models, server.saved))
    assert "optimizer" not in api.verify_restore(service, record)
    assert not server.called("optim_step")
    status, text = command("restore", "init.json", "--optimizer")
    assert (status, "optimizer  bit-identical weights and outputs" in text) == (0, True)
    for old, new in zip(before, (server.models, server.saved), strict=True):
        assert old.items() <= new.items()
    assert server.called("save_weights")[-1]["ttl_seconds"] == 3600


@pytest.mark.parametrize(
    ("lost", "says"),
    [
        (EMPTY_ADAM, "different: the step is that of an empty optimizer"),
        ({"m": 0.0}, "different: the same step gave other outputs"),
        ({"v": 0.0}, "different: the same step gave other outputs"),
        ({"steps": 0}, "different: the same step gave other outputs"),
        ({"b": 0.0}, "not checked: a trained checkpoint's outputs moved"),
    ],
)
def test_state_that_a_load_loses(server, service, renderer, lost, says):
    record = api.create_init(service, "base", renderer=renderer)
    server.on_load = lambda model: model | lost
    report = failed_restore(service, record, optimizer=True)
    assert [report[part]["passed"] for part in ("weights", "outputs", "optimizer")] == [True, True, False]
    assert not report["passed"]
    assert report["optimizer"]["note"].startswith(says)


def test_a_step_that_cannot_show_the_state_proves_nothing(server, service, renderer):
    record = api.create_init(service, "base", renderer=renderer)
    server.on_load = lambda model: model | EMPTY_ADAM
    report = failed_restore(service, record, optimizer=True, atol=1.0)
    assert (report["passed"], report["optimizer"]["note"][:10]) == (False, "not proved")
    server.on_optim_step = lambda body: server.future({"metrics": {}})
    report = failed_restore(service, record, optimizer=True)
    assert (report["passed"], report["optimizer"]["note"][:10]) == (False, "not proved")


def test_a_slightly_different_state(server, service, renderer):
    record = api.create_init(service, "base", renderer=renderer)
    server.on_load = lambda model: model | {"m": model["m"] * 1.01}
    assert failed_restore(service, record, optimizer=True)["optimizer"]["identical"] is False
    report = api.verify_restore(service, record, optimizer=True, atol=1e-4)
    assert (report["passed"], report["optimizer"]["identical"]) == (True, False)
    server.on_load = lambda model: model | {"m": model["m"] * (1 + 1e-6)}
    report = failed_restore(service, record, optimizer=True)["optimizer"]
    assert (report["passed"], report["note"]) == (False, "different: the same step gave other weights")


def test_a_restore_with_another_config(server, service, renderer):
    files = server.files
    config = {"r": 32, "target_modules": ["q", "k"], "alpha_pattern": {"q": 4, ".*": 2}, "peft_version": "1"}

    def serve(content):
        server.files = lambda body: files(body) | {"adapter_config.json": json.dumps(content).encode()}

    serve(config)
    record = api.create_init(service, "base", renderer=renderer, out="init.json")
    changes = {
        "lora_alpha": 0,
        "target_modules": ["k"],
        "exclude_modules": ["q"],
        "layers_to_transform": 0,
        "alpha_pattern": {".*": 2, "q": 4},
        "use_dora": True,
        "fan_in_fan_out": True,
        "bias": "all",
        "init_lora_weights": "pissa",
        "a_future_variant": True,
    }
    for key, value in changes.items():
        serve(config | {key: value})
        weights = failed_restore(service, "init.json")["weights"]
        assert (weights["identical"], weights["changed_settings"]) == (False, [key])

    defaults = json.loads(json.dumps(LoraConfig().to_dict()))
    respelled = {"target_modules": ["k", "q"], "lora_alpha": 8.0, "peft_version": "2", "revision": "main"}
    serve(dict(reversed((defaults | config | respelled).items())))
    assert api.verify_restore(service, "init.json")["weights"]["identical"] is True

    # An earlier release recorded only the digest of the config's bytes.
    del record["adapter_settings"]
    serve(config | {"target_modules": ["k"]})
    assert failed_restore(service, record)["weights"]["identical"] is None
    serve(config)
    assert api.verify_restore(service, record)["weights"]["identical"] is True


def test_a_server_that_cannot_export(server, service, renderer):
    server.can_export = False
    with pytest.warns(UserWarning, match="can't export"):
        record = api.create_init(service, "base", renderer=renderer)
    assert record["adapter"] is None
    assert "Copy the adapter's folder" in record["adapter_unavailable"]
    server.on_load = lambda model: model | {"seed": 99}
    report = failed_restore(service, record)
    assert (report["weights"]["identical"], report["outputs"]["identical"]) == (None, True)


def test_an_init_that_is_not_fresh_is_not_recorded(server, service, renderer, tmp_path):
    server.initial_b = 0.5
    with pytest.raises(MismatchError, match="not fresh"):
        api.create_init(service, "base", renderer=renderer, out="init.json")
    assert not list(tmp_path.iterdir())


def test_urls_that_never_work(server, service, renderer):
    server.stale_urls = 99
    with pytest.raises(RxhashError, match="403") as caught:
        api.create_init(service, "base", renderer=renderer)
    assert "SECRET" not in str(caught.value)
    assert not any("external_weights" in path for path in server.saved)


def test_a_record_from_someones_own_script(server, service, renderer, model, command, tmp_path):
    ours = api.create_init(service, model, renderer=renderer, batch=api.fixed_batch(CHAT, renderer=renderer))
    theirs = {
        "init_checkpoint_uri": ours["checkpoint_uri"],
        "fixed_batch_sha256": sha256(json.dumps(legacy_datum(renderer, CHAT))),
        "creator_output_sha256": sha256(json.dumps(ours["logprobs"][0])),
        "creator_logprobs_first8": ours["logprobs"][0][:8],
    }
    (tmp_path / "old.json").write_text(json.dumps(theirs))
    (tmp_path / "chat.json").write_text(json.dumps(CHAT, indent=2))
    restore = ["restore", "old.json", "--renderer", "role_colon"]
    status, text = command(*restore, "--conversations", "chat.json", "--json")
    report = json.loads(text)
    assert (status, report["weights"]["identical"], report["outputs"]["passed"]) == (1, None, True)
    assert command(*restore)[0] == command(*restore[:2])[0] == 2
    server.on_load = lambda model: model | {"drift": 0.25}
    status, text = command(*restore, "--conversations", "chat.json")
    assert (status, "first 8 is 0.25" in text) == (1, True)


def test_commands_close_the_session_with_its_true_status(server, model, command, monkeypatch):
    monkeypatch.setenv("MODAL_PROXY_TOKEN_ID", "id")
    monkeypatch.setenv("MODAL_PROXY_TOKEN_SECRET", "hush")
    init = ["init", "--model", model, "--renderer", "role_colon", "--rank", 4, "-o", "init.json"]
    status, text = command(*init, "--json", "--header", "X-Team: red")
    assert (status, server.headers[-1]["X-Team"], server.headers[-1]["Modal-Key"]) == (0, "red", "id")
    uri = json.loads(text)["checkpoint_uri"]
    assert command("restore", "init.json")[0] == command("adapter", uri, "--expect", "fresh")[0] == 0
    assert command("adapter", uri, "--expect", "trained")[0] == 1
    assert command("adapter", "tinker://no/weights/such")[0] == command(*init)[0] == 2

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(api, "adapter_hash", interrupt)
    assert command("adapter", uri)[0] == 130
    assert [call["reason"]["type"] for call in server.called("finish")] == ["success"] * 3 + [
        "errored"
    ] * 3 + ["interrupted"]


def test_a_preflight_inside_an_event_loop(server, service, renderer, tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    functions = {name: example[name] for name in ("candidate", "reference", "reward")}

    async def main():
        return api.preflight(service, "base", renderer=renderer, out="run", **functions)

    report = asyncio.run(main())
    assert report["passed"], report["failures"]
    assert report == json.loads((tmp_path / "run" / "report.json").read_text())
    assert (
        report["estimators"]["candidate"]["file_sha256"] == hashlib.sha256(EXAMPLE.read_bytes()).hexdigest()
    )
    assert (report["server_metrics"], report["nonzero_gradients"]["candidate_on"] > 128) == (
        {"loss:sum": 1.5},
        True,
    )
    (request,) = server.called("forward_backward")
    assert (request.forward_only, request.loss_fn, len(request.data)) == (True, "importance_sampling", 64)
    assert not server.called("optim_step")


def test_equal_rewards_prove_nothing(server, model, command):
    status, text = command(
        "preflight", *ESTIMATORS, "--model", model, "--renderer", "role_colon", "-o", "run", "--group-size", 2
    )
    assert (status, "every gradient is zero" in text) == (1, True)


@pytest.mark.parametrize(
    ("right", "wrong", "failure"),
    [
        ("np.fill_diagonal(kernel, 0)", "pass", "reference_gradient:"),
        (
            "return compute_advantages(groups)",
            "return [a / 2 for a in compute_advantages(groups)]",
            "baseline_gradient:",
        ),
        ("rewards - baseline", "rewards - baseline * np.nan", "reference_loss:"),
    ],
)
def test_a_planted_bug_fails_the_replay_of_the_frozen_batch(server, command, tmp_path, right, wrong, failure):
    replay = ["preflight", *ESTIMATORS, "--replay", FROZEN / "preflight-1"]
    assert command(*replay)[0] == 0
    assert right in EXAMPLE.read_text()
    (tmp_path / "bug.py").write_text(EXAMPLE.read_text().replace(right, wrong))
    status, text = command(*replay, "--candidate", "bug.py:candidate")
    assert (status, failure in text, server.calls) == (1, True, [])


def test_a_failed_preflight_raises_with_its_report(tmp_path):
    def constant(groups, enabled=True):
        return [[0.5] * len(group.trajectories_G) for group in groups]

    with pytest.raises(MismatchError) as caught:
        api.preflight(candidate=constant, reference=constant, replay=FROZEN / "preflight-1", out=tmp_path)
    assert caught.value.report["passed"] is False
    assert caught.value.report == json.loads((tmp_path / "report.json").read_text())
    assert pickle.loads(pickle.dumps(caught.value)).report == caught.value.report
    assert pickle.loads((FROZEN / "pickles-1/mismatch.pickle").read_bytes()).report is None


def test_the_frozen_record_opens(renderer):
    from rxhash.tinker._records import read_record

    assert read_record(FROZEN / "tinker-init-1.json").batch == api.fixed_batch(renderer=renderer)


def test_help_needs_no_server():
    assert "preflight" in cli("tinker", "--help").stdout
