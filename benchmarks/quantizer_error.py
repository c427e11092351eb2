"""The error of each way to store 4 bits: python -m benchmarks.quantizer_error

Relative error of random weights and of the toy's, and the cosine between the toy's adapter gradient and the one that
its unquantized weights give, on the demo's subject.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer_core.demo import codecs, scenes, toy
from trainer_core.model.adapters import new_adapters, trained_tensors
from trainer_core.model.positions import pad_text
from trainer_core.model.transformer import Transformer
from trainer_core.train.flow import flow_losses
from trainer_core.weights.adaptation import Adaptation
from trainer_core.weights.base import open_base
from trainer_core.weights.frozen import Weight
from trainer_core.weights.loading import load_weights
from trainer_core.weights.rounding import fit_grid
from trainer_core.weights.tensor_files import CPU

BASE = open_base(toy.MODEL)
WEIGHTS = load_weights(BASE.weights, lambda layer: CPU)


def rounded(matrix: Tensor, group: int, refits: int | None) -> Tensor:
    groups = matrix.float().reshape(-1, group)
    low, high = groups.aminmax(dim=1, keepdim=True)
    grid = ((high - low) / 15, -low) if refits is None else fit_grid(groups, refits)
    scale, shift = (part.bfloat16().float() for part in grid)
    return (((groups + shift) / scale).round().clamp(0, 15) * scale - shift).view(matrix.shape)


def gradient(weights: dict[str, Weight]) -> Tensor:
    rng = torch.Generator().manual_seed(0)
    adapters = new_adapters(Adaptation(BASE.architecture.block_matrices()), 16, 16, rng, CPU)
    for adapter in adapters.values():
        adapter.up.data.normal_(std=0.01, generator=rng)
    model, settings = Transformer(BASE.architecture, weights, adapters, torch.float32), 2 * list(scenes.SETTINGS)
    pictures = [scenes.draw_scene(scenes.subject, setting, "middle", (0, 0), (96, 96)) for setting in settings]
    latents = codecs.encode_pixels(torch.from_numpy(np.stack(pictures)) / 255)
    text = torch.cat([pad_text(codecs.encode_text(scenes.caption(scenes.SUBJECT, s, "middle"))) for s in settings])
    noise, t = torch.randn(latents.shape, generator=rng), torch.linspace(0.2, 0.9, len(latents))
    flow_losses(lambda x, t: model(x, text, t, 1.0), latents, noise, t).mean().backward()
    return torch.cat([tensor.grad.flatten() for tensor in trained_tensors(adapters).values()])


if __name__ == "__main__":
    torch.manual_seed(0)
    blocks = {layer: WEIGHTS[layer].parts[0].float() for layer in BASE.architecture.block_matrices()}
    samples = {
        "normal": torch.randn(2**21),
        "heavy tails": torch.distributions.StudentT(4.0).sample((2**21,)),
        "toy": torch.cat([matrix.flatten() for matrix in blocks.values()]),
    }
    exact = gradient(WEIGHTS)
    for group in (128, 64, 32):
        for refits in (None, 0, 3, 10):
            errors = [f"{name} {(rounded(x, group, refits) - x).norm() / x.norm():.2%}" for name, x in samples.items()]
            stored = WEIGHTS | {layer: Weight.plain(rounded(x, group, refits)) for layer, x in blocks.items()}
            search = "min/max" if refits is None else f"{refits} refits"
            print(f"group {group}, {search}:", *errors, f"cosine {F.cosine_similarity(gradient(stored), exact, 0):.4f}")
