"""A trainer and a real vLLM server: prove that each weight sync arrived, and see one that did not.

    python examples/engine_sync.py [the command that stands for `vllm`]

It needs vLLM and rxhash in one environment. The model is tiny and random, so nothing is downloaded.
"""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import torch
import urllib3
from transformers import AutoModelForCausalLM, LlamaConfig

import rxhash


@contextlib.contextmanager
def vllm_serving(folder: str) -> Iterator[str]:
    """Start the server on a free port of this machine, and give its host and port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ["VLLM_API_KEY"] = secrets.token_hex()  # The server and rxhash both read it.
    settings = {
        "VLLM_PLUGINS": ",".join(filter(None, [os.environ.get("VLLM_PLUGINS"), "rxhash"])),
        "VLLM_SERVER_DEV_MODE": "1",  # For this example's way to send weights. rxhash doesn't need it.
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    flags = f"--host 127.0.0.1 --port {port} --dtype bfloat16 --enforce-eager --skip-tokenizer-init"
    flags += " --max-model-len 64 --kv-cache-memory-bytes 30000000"
    command = [*(sys.argv[1:] or ["vllm"]), "serve", folder, *flags.split()]
    server = subprocess.Popen(command, env=os.environ | settings, stdout=sys.stderr, start_new_session=True)
    try:
        while server.poll() is None:
            with contextlib.suppress(urllib3.exceptions.HTTPError):
                urllib3.request("GET", f"http://127.0.0.1:{port}/health", retries=False)
                break
            time.sleep(1)
        yield f"127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
trainer = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, num_attention_heads=4))
optimizer = torch.optim.AdamW(trainer.parameters(), lr=0.01)

with tempfile.TemporaryDirectory() as folder:
    trainer.save_pretrained(folder)
    with vllm_serving(folder) as place:
        print(rxhash.verify(f"vllm://{place}", against=trainer, cast="bf16"))

        tokens = torch.randint(256, (4, 16))
        trainer(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        print("\nThe trainer has taken a step, and the server has not heard of it:")
        print(rxhash.diff(trainer, f"vllm://{place}", cast="bf16"))

        trainer.save_pretrained(folder)
        reload = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
        urllib3.request("POST", f"http://{place}/collective_rpc", json=reload, timeout=300)
        print("\nAfter the sync:")
        print(rxhash.verify(f"vllm://{place}", against=trainer, cast="bf16"))
