"""with_trl.py FOLDER CASES [SERVER]: TRL's GRPOTrainer with a real vLLM, which is colocated unless a server is named.

Generation is a stand-in. So is the transport to a server, which TRL does only over NCCL.
"""

import os
import re
import sys

import vllm_without_kernels

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
vllm_without_kernels.prepare()

import datasets
import peft
import stacks
import tokenizers
import torch
import transformers
import trl
import vllm
from common import DROPPED, FOLDER, RANK, RANKS, findings_of, join_ranks, note
from safetensors.torch import save_file
from trl.generation import vllm_client, vllm_generation

from rxhash import MismatchError
from rxhash.callbacks import TrainerCallback

CASES = sys.argv[2]
SERVER = sys.argv[3] if len(sys.argv) > 3 else None
engines = {}


def small_engine(*, model, tensor_parallel_size, distributed_executor_backend, **_):
    """An engine takes long to start, so the trainers share it."""
    if model not in engines:
        engines[model] = vllm.LLM(
            model,
            dtype="bfloat16",
            tensor_parallel_size=tensor_parallel_size,
            distributed_executor_backend=distributed_executor_backend,
            seed=0,
            **vllm_without_kernels.SMALL,
        )
    return engines[model]


def send_by_file(client, metadata, pairs):
    save_file({name: tensor.clone() for name, tensor in pairs}, FOLDER / "model.safetensors")
    call = {"method": "load_without_processing", "args": ["all", str(FOLDER)]}
    client._post(f"{client.base_url}/collective_rpc", json=call)


def generate(prompts, **_):
    completions = torch.randint(3, 90, (len(prompts), 4)).tolist()
    return prompts, completions, [[[-1.0]] * 4 for _ in prompts], None, None


def trainer_of(dtype, peft_config, **settings):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(200)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    args = trl.GRPOConfig(
        FOLDER / "run",
        max_steps=3,
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=4,
        learning_rate=1e-2,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        save_strategy="no",
        model_init_kwargs={"dtype": dtype},
        use_vllm=True,
        vllm_mode="server" if SERVER else "colocate",
        vllm_server_base_url=SERVER,
        vllm_tensor_parallel_size=1 if SERVER else RANKS,
        vllm_importance_sampling_correction=False,
        **settings,
    )
    trainer = trl.GRPOTrainer(
        str(FOLDER / "model"),
        lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
        args,
        datasets.Dataset.from_dict({"prompt": ["3 4 5"] * 32}),
        processing_class=tokenizer,
        callbacks=[TrainerCallback(sync=True, log=False)],
        peft_config=peft_config,
    )
    trainer.vllm_generation.generate = generate
    return trainer


def drop_a_tensor(trainer, undo):
    """From step 2 on it is lost on the way to the server, or to the last rank's share of the engine."""

    def kept(pairs):
        return (pair for pair in pairs if pair[0] != DROPPED or trainer.state.global_step < 2)

    generation = trainer.vllm_generation
    if SERVER and RANK == 0:
        client = generation.vllm_client
        client.update_named_params = lambda metadata, pairs: send_by_file(client, metadata, kept(pairs))
    elif not SERVER and RANK == RANKS - 1:
        model = generation.llm.llm_engine.model_executor.driver_worker.model_runner.model
        load = model.load_weights
        model.load_weights = lambda pairs: load(kept(pairs))
        undo.append(lambda: setattr(model, "load_weights", load))


def send_nothing(trainer, undo):
    sync = trainer.vllm_generation.sync_weights
    trainer.vllm_generation.sync_weights = lambda: None if trainer.state.global_step == 2 else sync()


def forget_to_sync(trainer, undo):
    class Forgetting(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                trainer._last_loaded_step = 2

    trainer.add_callback(Forgetting())


def unstacked(pairs):
    """vLLM's loader for DeepSeek does not take the stacked experts that TRL sends."""
    for name, tensor in pairs:
        prefix, is_stacked, kind = name.partition(".experts.")
        if not is_stacked:
            yield name, tensor
            continue
        parts = kind.removesuffix("_proj").split("_")
        for number, expert in enumerate(tensor):
            for part, values in zip(parts, expert.chunk(len(parts)), strict=True):
                yield f"{prefix}.experts.{number}.{part}_proj.weight", values


def send_the_root_too(trainer, undo):
    """TRL keeps the model from before FSDP1 wrapped it, and so never sends what the outermost wrapper holds."""

    class Wrapped(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            trainer.vllm_generation.model = trainer.model_wrapped
            trainer.model_wrapped.check_is_root()  # Or the first layer that TRL gathers takes itself for it.

    trainer.add_callback(Wrapped())


def run(case, *changes, dtype="float32", lora=False, **settings):
    adapter = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"]) if lora else None
    trainer = trainer_of(dtype, adapter, **settings)
    passes = []
    stream = trainer.vllm_generation._iter_named_params
    trainer.vllm_generation._iter_named_params = lambda: (passes.append(1), unstacked(stream()))[1]
    undo = []
    for change in changes:
        change(trainer, undo)
    try:
        trainer.train()
        note(case, {"steps": trainer.state.global_step, "passes": len(passes)})
    except MismatchError as error:
        step = int(re.search(r"step (\d+)", str(error))[1])
        note(case, {"step": step, "findings": findings_of(error)})
    for each in undo:
        each()


join_ranks()
vllm_generation.LLM = small_engine
vllm_client.VLLMClient.init_communicator = lambda *_, **__: None
vllm_client.VLLMClient.update_named_params = send_by_file

if CASES == "faults":
    run("float32")
    run("bf16", dtype="bfloat16")
    run("lora", lora=True)
    run("dropped", drop_a_tensor)
    run("lora, dropped", drop_a_tensor, lora=True)
    run("nothing sent", send_nothing)
    run("forgotten", forget_to_sync)
elif CASES == "dtypes":
    run("float32")
    run("bf16", dtype="bfloat16")
else:
    sharding = stacks.trainer_arguments(CASES)
    mends = [send_the_root_too] if CASES == "fsdp1" else []
    if mends:
        run("as it is", **sharding)
    run("float32", *mends, **sharding)
    run("dropped", *mends, drop_a_tensor, **sharding)
