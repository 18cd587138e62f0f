"""What the tests do to a worker. vLLM gets it as `worker_extension_cls`, which rxhash leaves free."""

import torch
from safetensors.torch import load_file


def flip_bit(model, name, index=0):
    dict(model.named_parameters())[name].data.view(-1).view(torch.uint8)[int(index)] ^= 1


def repack(prefix):
    """Makes vLLM move the rows of one linear layer after each load, as if for a kernel."""
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    process = UnquantizedLinearMethod.process_weights_after_loading

    def repack_and_process(method, layer):
        if getattr(layer, "prefix", "") == prefix:
            layer.weight.data = layer.weight.data.roll(1, 0)
        process(method, layer)

    UnquantizedLinearMethod.process_weights_after_loading = repack_and_process


async def restate_settings(request, call_next):
    """A middleware by which /settings changes what the server says of itself. It still listens on 127.0.0.1."""
    if request.url.path == "/settings":
        vars(request.app.state.args).update(await request.json())
    return await call_next(request)


class Faults:
    def _is_among(self, ranks):
        replica = self.parallel_config.data_parallel_index
        return f"{replica}.{self.rank}" in ranks.split() or ranks == "all"

    def flip(self, ranks, name, index="0"):
        if self._is_among(ranks):
            flip_bit(self.get_model(), name, index)

    def update_from(self, ranks, folder):
        if self._is_among(ranks):
            self.reload_weights(weights_path=folder)

    def load_without_processing(self, ranks, folder, only=None):
        if self._is_among(ranks):
            weights = load_file(f"{folder}/model.safetensors")
            self.get_model().load_weights([pair for pair in weights.items() if only in (None, pair[0])])

    def lose_an_internal(self, ranks):
        """As a later version might."""
        from vllm.model_executor.model_loader import utils

        if self._is_among(ranks):
            del utils.initialize_model

    def damage_slot(self, ranks, layer, part):
        """Only what the kernels read, and not the adapter's registered copy."""
        if self._is_among(ranks):
            with torch.inference_mode():
                self.get_model().get_submodule(layer).lora_b_stacked[int(part)][:, 0, 0, 0] += 1

    def fail(self, ranks):
        if self._is_among(ranks):
            raise ValueError("a planted failure")

    def random_state(self):
        return torch.get_rng_state().numpy().tobytes().hex()
