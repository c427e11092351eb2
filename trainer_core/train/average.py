"""An exponential moving average of the adapters."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..model.adapters import changed, trained_tensors
from ..model.linear import Adapter


class Average:
    """With a decay of 0 it is the adapters themselves, and costs nothing."""

    def __init__(self, adapters: Mapping[str, Adapter], decay: float) -> None:
        copies = {layer: changed(each, lambda x: x.detach().clone()) for layer, each in adapters.items() if decay}
        self.adapters, self._decay = copies or adapters, decay
        self._followed = list(trained_tensors(adapters).values())
        self.state = {f"average.{key}": tensor for key, tensor in trained_tensors(copies).items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        if self._decay:  # a short memory at first, or early checkpoints would be mostly the untrained start
            torch._foreach_lerp_(list(self.state.values()), self._followed, 1 - min(self._decay, step / (9 + step)))

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for key, tensor in self.state.items():
            tensor.copy_(state[key])
