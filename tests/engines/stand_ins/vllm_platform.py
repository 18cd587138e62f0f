"""vLLM's CPU platform, with something in the place of each kernel that loading needs."""

import os
import sys

import torch
from vllm.platforms import cpu, interface


class PlatformWithoutKernels(cpu.CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        """For x86, vLLM would demand a build of Triton for CPUs."""
        return interface.CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls):
        kernels = torch.ops._C
        kernels.gelu_new = kernels.silu_and_mul = kernels.init_cpu_memory_env = lambda *_: None
        kernels.causal_conv1d_weight_pack = lambda weight: weight.unsqueeze(1)
        kernels.prepack_moe_weight = lambda source, target, _: target.copy_(source)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        from vllm.utils import system_utils
        from vllm.v1.worker import cpu_worker

        # A forked worker has its imports already, which are most of its start.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        system_utils.cuda_is_in_bad_fork = lambda: False
        # Each replica would want a NUMA node of its own.
        cpu_worker.get_worker_memory_nodes = lambda *_, **__: [0]
        # Older versions run the model once as they start.
        if runner := getattr(sys.modules.get("vllm.v1.worker.cpu_model_runner"), "CPUModelRunner", None):
            runner.warming_up_model = runner.profile_run = lambda *_: None
        if getattr(vllm_config.model_config, "quantization", None) == "fp8":
            from vllm.model_executor.kernels.linear.scaled_mm import cpu as fp8

            fp8.CPUFp8BlockScaledMMKernel.is_supported = classmethod(lambda *_, **__: (True, None))
            torch.ops._C.convert_weight_packed = torch.Tensor.detach
