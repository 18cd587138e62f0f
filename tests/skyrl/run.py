"""Drives the `rxhash tinker` commands and a loop against a real SkyRL server. `make test-tinker` runs this."""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(TINKER_TELEMETRY="0", TINKER_API_KEY="tml-dummy", HF_HUB_DISABLE_PROGRESS_BARS="1")
sys.path.insert(0, str(Path(__file__).parent.parent))

from proxy import Proxy
from servers import Files, serving
from support import ROOT, SMOL
from tinker_loop import check_a_loop

EXAMPLE = ROOT / "examples" / "kernel_baseline.py"
LORA = ["--model", "model", "--renderer", "role_colon", "--rank", 4]
#: With AVX-512, the last bit of a trained adapter's outputs depends on the slot that SkyRL gives it.
OPTIMIZER = ["--optimizer", "--atol", "1e-5"]


def make_model(folder):
    import torch
    from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
    }
    torch.manual_seed(0)
    Qwen3ForCausalLM(
        Qwen3Config(vocab_size=len(tokenizer), num_hidden_layers=2, tie_word_embeddings=False, **sizes)
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@contextlib.contextmanager
def skyrl(environment, state, model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        str(Path(sys.executable).with_name("uv")),
        "run",
        "--no-project",
        "-m",
        "skyrl.tinker.api",
        "--base-model",
        model,
    ]
    command += [
        "--backend",
        "jax",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--checkpoints-base",
        f"{state}/ckpt",
    ]
    command += [
        "--database-url",
        f"sqlite:///{state}/t.db",
        "--backend-config",
        '{"max_lora_adapters":13,"max_lora_rank":8}',
    ]
    settings = {"VIRTUAL_ENV": environment, "JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1", "UV_OFFLINE": "1"}
    log = state / "skyrl.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command,
            env=os.environ | settings,
            cwd=state,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 600
        while "Starting background engine" not in log.read_text():
            assert server.poll() is None
            assert time.monotonic() < deadline
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    except BaseException:
        print(log.read_text()[-3000:])
        raise
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def rxhash(*arguments, status=0):
    print("\n$ rxhash tinker", *(str(each).replace(f"{ROOT}/", "") for each in arguments), flush=True)
    command = [sys.executable, "-m", "rxhash", "tinker", *map(str, arguments)]
    # The SDK would wait for ever for a server that has died.
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=600)
    print(done.stdout, end="", flush=True)
    assert done.returncode == status
    return done.stdout


def train_one_step(record):
    import tinker

    from rxhash.tinker import FixedBatch

    with tinker.ServiceClient() as service:
        client = service.create_training_client_from_state(record["checkpoint_uri"]).result()
        client.forward_backward(FixedBatch(record["batch"]).datums, "cross_entropy").result()
        client.optim_step(tinker.AdamParams(learning_rate=1e-2)).result()
        return client.save_state("after-one-step").result().path


def restore(record, *options, status=0):
    return json.loads(rxhash("restore", record, *options, "--json", status=status))


def sampler_checkpoints():
    """What SkyRL holds on disk. Each export and each archive is one of these until it is deleted."""
    return list(Path("ckpt").glob("*/sampler_weights/*.tar.gz"))


def with_an_export(proxy):
    print("\nThe proxy gives SkyRL an export.")
    os.environ["TINKER_BASE_URL"] = proxy.url
    rxhash("init", *LORA, "--seed", 7, "-o", "init.json")
    report = restore("init.json", *OPTIMIZER)
    assert (report["weights"]["identical"], report["outputs"]["identical"]) == (True, True)
    assert report["optimizer"]["passed"]
    print("\nFor one command, the proxy turns each load into one of the weights alone.")
    proxy.drops_optimizer = True
    assert "an empty optimizer" in rxhash("restore", "init.json", *OPTIMIZER, status=1)
    proxy.drops_optimizer = False
    record = json.loads(Path("init.json").read_text())
    trained = train_one_step(record)
    print(f"\nOne training step gave {trained}")
    rxhash("adapter", trained, "--expect", "trained", "--rank", 4)
    Path("wrong.json").write_text(json.dumps(record | {"checkpoint_uri": trained}))
    rxhash("restore", "wrong.json", status=1)
    assert proxy.exports
    assert not sampler_checkpoints()
    estimators = ["--candidate", f"{EXAMPLE}:candidate", "--reference", f"{EXAMPLE}:reference"]
    rxhash(
        "preflight",
        *LORA,
        *estimators,
        "--reward",
        f"{EXAMPLE}:reward",
        "--max-tokens",
        8,
        "-o",
        "preflight",
    )
    rxhash("preflight", *estimators, "--replay", "preflight")


def with_no_proxy(url):
    from rxhash.tinker._sdk import open_session

    print("\nThe commands talk to SkyRL itself, which serves only archives.")
    os.environ["TINKER_BASE_URL"] = url
    before = sampler_checkpoints()
    record = json.loads(rxhash("init", *LORA, "--seed", 8, "-o", "plain.json", "--json"))
    assert record["adapter"]["fresh"]
    assert sampler_checkpoints() == before
    # The SDK's own `with` would raise at its end, since SkyRL has no call that closes a session.
    with open_session({}) as session:
        client = session.service.create_lora_training_client("model", rank=4, seed=8).result()
        path = client.save_weights_for_sampler("mine").result().path
    report = json.loads(rxhash("adapter", path, "--expect", "fresh", "--json"))
    assert report["adapter_sha256"] == record["adapter"]["adapter_sha256"]
    assert len(sampler_checkpoints()) == len(before) + 1
    print("\nSkyRL refuses the call with which this SDK loads a checkpoint.")
    rxhash("restore", "plain.json", status=2)


def with_no_export(proxy):
    print("\nThe proxy translates the loads, and leaves SkyRL with its archives and no export.")
    os.environ["TINKER_BASE_URL"] = proxy.url
    proxy.translates_export = False
    before = sampler_checkpoints()
    assert restore("plain.json", *OPTIMIZER)["optimizer"]["passed"]
    assert restore("init.json")["weights"]["identical"]
    record = json.loads(Path("init.json").read_text())
    other_init = json.loads(Path("plain.json").read_text())["checkpoint_uri"]
    Path("other.json").write_text(json.dumps(record | {"checkpoint_uri": other_init}))
    report = restore("other.json", status=1)
    assert (report["weights"]["identical"], report["outputs"]["identical"]) == (False, True)
    assert sampler_checkpoints() == before


def with_a_loop():
    import tinker

    print("\nThe results of a cookbook loop go into digest, verify, token_digest and parity.")
    with tinker.ServiceClient() as service:
        errors = check_a_loop(service, "model")
    print(
        f"{errors['count']} sampled tokens: KL {errors['kl']['k3']:.3g}, mean error {errors['mean_abs']:.3g}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        make_model("model")
        start = functools.partial(skyrl, sys.argv[1], Path(scratch), "model")
        with serving(Files()) as store:
            with start() as url, serving(Proxy(url, store)) as proxy:
                with_an_export(proxy)
            # SkyRL's memory grows with use, so it is restarted. Its checkpoints stay on disk.
            with start() as url, serving(Proxy(url, store)) as proxy:
                with_no_proxy(url)
                with_no_export(proxy)
                with_a_loop()
    print("\nAll commands behaved as expected against SkyRL.")
