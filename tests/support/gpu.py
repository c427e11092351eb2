"""A small model on the GPU, set up as the worker sets it up."""

import dataclasses

import pytest
import torch

from benchmarks.account import planner_for
from trainer_core.memory.room import measure_room
from trainer_core.settings import Settings
from trainer_core.train.acceleration import start_triton, supports_cuda_graphs
from trainer_core.train.batches import Batch
from trainer_core.train.learner import Learner
from trainer_core.weights.architecture import is_modulation

from .transformers import CPU, TINY, random_model

GPU_MARKS = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="GPU TESTS SKIPPED: torch sees no GPU"),
]
ARCHITECTURE = dataclasses.replace(TINY, width=1024, doubles=2, singles=4)


def create_learner(weight_format="qint4", on_note=pytest.fail, **setting_values):
    pytest.importorskip("triton")
    torch.manual_seed(0)
    device = torch.device("cuda")
    settings = Settings(**{"memory_plan": "recompute", **setting_values})
    planner = planner_for(ARCHITECTURE, weight_format, 256, 2, 8)
    work = dataclasses.replace(planner.work, cuda_graphs=supports_cuda_graphs(device, settings, gpu_count=1))
    planner = dataclasses.replace(planner, work=work, room=measure_room(device, 4), style=settings.memory_plan)
    weights = random_model(ARCHITECTURE, weight_format, device)
    weights |= {name: weight for name, weight in random_model(ARCHITECTURE, "BF16", CPU).items() if is_modulation(name)}
    learner = Learner(weights, settings, planner, planner.choose(), torch.bfloat16, on_note)
    assert start_triton(learner) == ""
    for adapter in learner.model.adapters.values():
        adapter.up.data.normal_(std=0.01)
    return learner


def create_batch(learner, grid_size=16, caption_lengths=(20, 70)):
    texts = [torch.randn(length, ARCHITECTURE.context) for length in caption_lengths]
    latents, noise = torch.randn(2, 2, 128, grid_size, grid_size)
    timesteps = 0.2 + 0.7 * torch.rand(2)
    return learner.prepared(Batch(latents, noise, timesteps, texts, torch.ones(2, 1, 1, 1), torch.ones(2)))


def compute_gradient(learner, batches, use_graph=False):
    learner.optimizer.zero_grad()
    learner.backward(batches, use_graph)
    return learner.optimizer.buffers.gradients.clone()
