"""with_skyrl.py FOLDER: SkyRL's own server, and its sync of an FSDP2 model by the `delta` back end."""

import asyncio
import multiprocessing
import os
import socket
import time
import typing
from types import SimpleNamespace

import typing_extensions
import vllm_without_kernels
from common import (
    FOLDER,
    MODEL,
    bare,
    follow_the_manual,
    join_ranks,
    note,
    try_syncs,
    without_flash_attention,
    without_the_tensor,
)

vllm_without_kernels.prepare()
follow_the_manual("SkyRL")
without_flash_attention()
# SkyRL is written for Python 3.12, where pydantic takes either.
typing.TypedDict = typing_extensions.TypedDict
os.environ["RXHASH_API_KEY"] = "key-of-the-tests"

import requests
import torch
import transformers
from skyrl.backends.skyrl_train.inference_servers import vllm_server_actor
from skyrl.backends.skyrl_train.weight_sync.delta.checkpoint import DeltaCheckpointPublisher
from skyrl.backends.skyrl_train.workers.fsdp.fsdp_worker import FSDPPolicyWorkerBase
from skyrl.train.config.config import DeltaWeightSyncConfig, InferenceEngineConfig
from torch.distributed.fsdp import fully_shard

from rxhash._engines.messages import VLLM_PATH

with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
url = f"http://127.0.0.1:{port}"
flags = f"""--model {MODEL} --host 127.0.0.1 --port {port} --enforce-eager --max-model-len 64 --skip-tokenizer-init
    --kv-cache-memory-bytes 30000000 --weight-transfer-config {{"backend":"delta"}}
    --worker-cls vllm.v1.worker.cpu_worker.CPUWorker --worker-extension-cls
    skyrl.backends.skyrl_train.inference_servers.new_inference_worker_wrap.NewInferenceWorkerWrap"""
server = multiprocessing.get_context("fork").Process(target=vllm_server_actor.main, args=[flags.split()])
server.start()
while server.is_alive():
    try:
        requests.get(f"{url}/health")
        break
    except requests.ConnectionError:
        time.sleep(0.5)

try:
    # The key must guard rxhash's route, and leave open those that SkyRL calls with no key.
    note(
        "statuses", [requests.post(url + VLLM_PATH).status_code, requests.get(f"{url}/v1/models").status_code]
    )
    join_ranks()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
    settings = SimpleNamespace(
        placement=SimpleNamespace(colocate_all=False),
        policy=SimpleNamespace(model=SimpleNamespace(path=MODEL)),
    )
    worker = bare(
        FSDPPolicyWorkerBase, cfg=settings, model=SimpleNamespace(model=model), _is_multimodal_lm_only=False
    )
    folders = DeltaWeightSyncConfig(*(str(FOLDER / name) for name in ("deltas", "local", "staging")))
    config = InferenceEngineConfig(
        weight_sync_backend="delta", delta_weight_sync=folders, enable_prefix_caching=False
    )
    client = SimpleNamespace(
        server_urls=[url], data_parallel_size=1, get_world_size=lambda: asyncio.sleep(0, (1, 1))
    )
    asyncio.run(worker.init_weight_sync_state(client, config))

    def lose_a_tensor():
        create = DeltaCheckpointPublisher.create_delta_files
        DeltaCheckpointPublisher.create_delta_files = lambda self, pairs: create(
            self, without_the_tensor(pairs)
        )

    def sync():
        asyncio.run(worker._sync_weights_to_inference_engines(client, config))

    try_syncs(list(model.parameters()), sync, lose_a_tensor)
finally:
    server.kill()
