"""What the tests do to a worker. vLLM gets it as `worker_extension_cls`, which rxhash leaves free."""

import torch


def flip_bit(model, name, index=0):
    dict(model.named_parameters())[name].data.view(-1).view(torch.uint8)[int(index)] ^= 1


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

    def fail(self, ranks):
        if self._is_among(ranks):
            raise ValueError("a planted failure")

    def random_state(self):
        return torch.get_rng_state().numpy().tobytes().hex()
