"""Page-locked host memory, which WSL2 and Windows may refuse."""

import torch
from torch import Tensor


def try_pin_memory(template: Tensor, device: torch.device) -> Tensor:
    """Return an uninitialized host tensor like `template`, pinned for copies with `device` if the driver allows it.

    Copies of an unpinned tensor give the same result, but block the calling thread.
    """
    if device.type == "cuda":
        try:
            with torch.cuda.device(device):  # a new thread would otherwise create a context on the first GPU
                return torch.empty_like(template, device="cpu", pin_memory=True)
        except RuntimeError:
            pass
    return torch.empty_like(template, device="cpu")
