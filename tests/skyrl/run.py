"""Drives the `rxhash tinker` commands against a real SkyRL server. `make test-tinker` runs this."""

import contextlib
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

EXAMPLE = ROOT / "examples" / "kernel_baseline.py"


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
        '{"max_lora_adapters":16,"max_lora_rank":32}',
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
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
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


def scenario(proxy):
    common = ["--model", "model", "--renderer", "role_colon", "--rank", 4]
    rxhash("init", *common, "--seed", 7, "-o", "init.json")
    assert "bit-identical weights and outputs" in rxhash("restore", "init.json", "--optimizer")
    print("\nFor one command, the proxy turns each load into one of the weights alone.")
    proxy.drops_optimizer = True
    assert "an empty optimizer" in rxhash("restore", "init.json", "--optimizer", status=1)
    proxy.drops_optimizer = False
    record = json.loads(Path("init.json").read_text())
    trained = train_one_step(record)
    print(f"\nOne training step gave {trained}")
    rxhash("adapter", trained, "--expect", "trained", "--rank", 4)
    assert proxy.deletions == len(proxy.exports) > 0
    print("\nFor one command, the proxy leaves SkyRL without an export, so the weights are unproved.")
    proxy.translates_export = False
    report = json.loads(rxhash("restore", "init.json", "--json", status=1))
    assert (report["weights"]["identical"], report["outputs"]["identical"]) == (None, True)
    proxy.translates_export = True
    Path("wrong.json").write_text(json.dumps(record | {"checkpoint_uri": trained}))
    rxhash("restore", "wrong.json", status=1)
    estimators = ["--candidate", f"{EXAMPLE}:candidate", "--reference", f"{EXAMPLE}:reference"]
    rxhash(
        "preflight",
        *common,
        *estimators,
        "--reward",
        f"{EXAMPLE}:reward",
        "--max-tokens",
        8,
        "-o",
        "preflight",
    )
    rxhash("preflight", *estimators, "--replay", "preflight")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        make_model("model")
        with (
            skyrl(sys.argv[1], Path(scratch), "model") as url,
            serving(Files()) as store,
            serving(Proxy(url, store)) as proxy,
        ):
            os.environ["TINKER_BASE_URL"] = proxy.url
            scenario(proxy)
    print("\nAll commands behaved as expected against SkyRL.")
