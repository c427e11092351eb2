"""Pre-train the toy FLUX.2 from random weights on drawn scenes.

    python -m scripts.pretrain_toy trainer_core/demo/toy.safetensors

Text is most of the toy's tokens when it is padded to 512 rows, so most steps carry only a few padding rows.
Every tenth step, and every other one in the last part, has them all.
"""

import argparse
import random
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer_core.demo import codecs, scenes
from trainer_core.model.transformer import Transformer
from trainer_core.train.flow import flow_losses, noise_level
from trainer_core.weights.architecture import FAMILIES, TEXT_ROWS, tensor_key
from trainer_core.weights.frozen import Weight
from trainer_core.weights.tensor_files import save_tensors

ARCHITECTURE = FAMILIES["toy"].architecture
SIZES = [(scenes.SIDE, scenes.SIDE)] * 12 + [(64, 64), (96, 64), (64, 96), (128, 64), (64, 128)]
BATCH, FULLY_PADDED_BATCH = 32, 6
REFERENCE_SHARE, EMPTY_CAPTION_SHARE, LAST_PART = 0.12, 0.05, 0.15


def initial_weights() -> dict[str, Tensor]:
    weights = {}
    for layer, shape in ARCHITECTURE.layers().items():
        gain = 0.1 if "modulation" in layer or layer == "final_layer.linear" else 1
        weights[layer] = torch.ones(shape) if len(shape) == 1 else torch.randn(shape) * gain * shape[1] ** -0.5
    return {layer: tensor.requires_grad_() for layer, tensor in weights.items()}


def draw_batch(rng: random.Random, count: int, text_rows: int) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Latents, text and references. With a reference, only that picture shows what the figure is."""
    size, with_reference = rng.choice(SIZES), rng.random() < REFERENCE_SHARE
    pictures, references, texts = [], [], []
    for _ in range(count):
        name, figure = scenes.random_figure(rng)
        setting, other_setting = rng.choices(list(scenes.SETTINGS), k=2)
        place, jitter = rng.choice(list(scenes.PLACES)), scenes.random_jitter(rng)
        pictures.append(scenes.draw_scene(figure, setting, place, jitter, size))
        if with_reference:
            references.append(scenes.draw_scene(figure, other_setting, place, jitter, size))
        caption = scenes.caption("the same" if with_reference else name, setting, place)
        rows = codecs.encode_text("" if rng.random() < EMPTY_CAPTION_SHARE else caption)
        texts.append(F.pad(rows, (0, 0, text_rows - rows.shape[1], 0)))
    latents = [codecs.encode_pixels(torch.from_numpy(np.stack(each)) / 255) for each in (pictures, references) if each]
    return latents[0], torch.cat(texts), latents[1:]


def batch_loss(model: Transformer, rng: random.Random, fully_padded: bool) -> Tensor:
    count, text_rows = (FULLY_PADDED_BATCH, TEXT_ROWS) if fully_padded else (BATCH, rng.choice([8, 10, 12]))
    latents, text, references = draw_batch(rng, count, text_rows)
    # Wider than the trainer's spread: sampling starts at pure noise, and the layout is decided there.
    t = noise_level(1.5 * torch.randn(count) + 0.5, latents[0, 0].numel())
    guidance = rng.choice([1, 1, 3.5, 4, rng.uniform(1, 6)])

    def velocity(x: Tensor, t: Tensor) -> Tensor:
        return model(x, text, t, guidance, references, recompute=False)

    return flow_losses(velocity, latents, torch.randn_like(latents), t).sum() / BATCH


def pretrain(out: Path, steps: int) -> None:
    torch.manual_seed(0)
    rng, tensors = random.Random(0), initial_weights()
    model = Transformer(ARCHITECTURE, {name: Weight.plain(x) for name, x in tensors.items()}, {}, torch.bfloat16)
    matrices = [tensors[layer] for layer in ARCHITECTURE.block_matrices()]
    others = [tensor for layer, tensor in tensors.items() if layer not in ARCHITECTURE.block_matrices()]
    optimizers = [
        torch.optim.Muon(matrices, lr=2e-3, weight_decay=0.05, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=1e-3, betas=(0.9, 0.98), weight_decay=0.01, fused=True),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(each, lambda step: min((step + 1) / 100, 1, 2 * (1 - step / steps)))
        for each in optimizers
    ]
    start, losses = time.perf_counter(), []
    for step in range(1, steps + 1):
        losses.append((loss := batch_loss(model, rng, fully_padded=False)).item())
        if step % (2 if step > (1 - LAST_PART) * steps else 10) == 0:
            loss = loss + 2 * batch_loss(model, rng, fully_padded=True)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(tensors.values(), 1)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if step % 100 == 0 or step == steps:
            print(f"step {step}  loss {np.mean(losses[-100:]):.4f}  {time.perf_counter() - start:.0f} s", flush=True)
            stored = {tensor_key(layer): tensor.bfloat16() for layer, tensor in tensors.items()}
            save_tensors(out, stored, {"pretraining_steps": str(step)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=6000)
    arguments = parser.parse_args()
    pretrain(arguments.out, arguments.steps)
