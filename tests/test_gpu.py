"""What only a GPU can show. Nothing here is timed."""

import dataclasses
import json
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from support.gpu import ARCHITECTURE, GPU_MARKS, compute_gradient, create_batch, create_learner
from support.training import COMMAND, events, relative_error, train_here
from support.transformers import write_safetensors
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainer_core.memory.estimate import GIB, Plan
from trainer_core.memory.plan import Planner, streaming_order
from trainer_core.model.by_hand import BY_HAND, FUSED
from trainer_core.model.regions import EAGER
from trainer_core.train.acceleration import eight_bit_products, start_compiling
from trainer_core.train.attention_check import AttentionLayout, verify_attention_backends
from trainer_core.train.shortcuts import Shortcuts
from trainer_core.train.trial import Trial

pytestmark = GPU_MARKS


@pytest.mark.parametrize(
    "changes",
    [
        {"held": 3, "unpack_once": True},
        {"recompute": False, "cached_weight_block_count": 4},
        {"optimizer_in_ram": True, "parked": 3},
        {"streamed": tuple(streaming_order(ARCHITECTURE)[:5])},
    ],
)
def test_the_gpu_follows_the_cpus_loss_curve(settings, tmp_path, monkeypatch, changes):
    model = write_safetensors(tmp_path / "deep.safetensors", ARCHITECTURE)
    settings = dataclasses.replace(settings, model=str(model), quantization="qint4", steps=10, arithmetic="exact")
    expected = train_here(settings, tmp_path / "cpu")
    monkeypatch.setattr(Planner, "choose", lambda planner: Plan("qint4", 2, **changes))
    for steps in (4, 10):
        run = train_here(dataclasses.replace(settings, device="cuda", steps=steps), tmp_path / "gpu")
    assert not any("fail" in event["message"] or "without" in event["message"] for event in events(run, "note"))
    curves = [[event["loss"] for event in events(each, "step")] for each in (run, expected)]
    assert curves[0] == pytest.approx(curves[1], rel=0.02)


@pytest.mark.parametrize(
    ("format", "compile"),
    [("qint4", "off"), ("qint4", "on"), ("Q4_K", "off"), ("Q3_K", "off"), ("fp8", "off"), ("BF16", "off")],
)
def test_each_shortcut_is_close_on_the_gpu_and_its_pass_never_waits_for_it(format, compile):
    learner = create_learner(format, compile=compile)
    batch = create_batch(learner)
    candidates = [Shortcuts(name, 96) for name in ("bf16", *eight_bit_products(learner))]
    assert torch.version.hip or len(candidates) > 1
    trial = Trial(learner, [batch], None, (), print)
    with trial.sitting():
        assert all(map(trial.is_close, candidates)), trial.report()

    learner.take(candidates[-1])
    start_compiling(learner, 2)
    assert not learner.compiled or trial.compiler_agrees()
    learner.step([batch], 1)
    torch.cuda.set_sync_debug_mode("error" if learner.planner.room.overlap else "default")
    try:
        loss = learner.backward([batch])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite().all()


@pytest.mark.parametrize("regions", [EAGER, BY_HAND, FUSED], ids=lambda regions: regions.name)
def test_default_attention_backend_matches_math_backend(regions):
    learner = create_learner()
    batch = create_batch(learner)
    if regions is FUSED and learner.regions is not FUSED:
        pytest.skip("the fused blocks are not used on this GPU")
    learner.regions = regions
    for padding_token_count in (0, 96):
        learner.take(Shortcuts("bf16", padding_token_count))
        actual = compute_gradient(learner, [batch])
        with sdpa_kernel(SDPBackend.MATH):
            expected = compute_gradient(learner, [batch])
        assert relative_error(actual, expected) < 0.02


def test_attention_check_accepts_a_fused_backend():
    layouts = AttentionLayout(2, 48, 912, 1296), AttentionLayout(2, 48, 1296, 1296, value_stride=9)
    report = verify_attention_backends(torch.device("cuda"), layouts)
    assert report.enabled
    assert not report.incorrect


@pytest.mark.parametrize("rank", [0, 4, 16, 40])
def test_fused_int8_matmul_matches_reference(rank):
    pytest.importorskip("triton")
    from trainer_core.model.fused.matmul import fused_matmul, get_supported_tiles

    x, weight = (torch.randint(-127, 128, (size, 768), dtype=torch.int8, device="cuda") for size in (333, 512))
    row_scales = torch.rand(333, device="cuda") / 1e4
    factors = 1 + torch.rand(512, device="cuda")
    lora_hidden, lora_up = (torch.randn(size, rank, device="cuda").bfloat16() for size in (333, 512))
    expected = x.float() @ weight.float().T * row_scales[:, None] / factors + lora_hidden.float() @ lora_up.float().T
    for tile in get_supported_tiles(x.device) or pytest.skip("Triton has no int8 matmul for this GPU"):
        actual = fused_matmul(x, weight.T, row_scales, factors, lora_hidden, lora_up.T, tile=tile)
        assert relative_error(actual.float(), expected) < 0.005, tile


@pytest.mark.parametrize(
    ("vram", "flags"),
    [
        (21, "--resolution 448 --batch-size 3 --arithmetic exact --no-triton --compile off"),
        (21, "--resolution 448 --batch-size 2 --products int8 --stand-ins 32"),
        (21, "--resolution 1024 --batch-size 1 --arithmetic exact"),
        (10.5, "--resolution 512 --batch-size 1 --arithmetic exact"),
        (7, "--resolution 512 --batch-size 1 --arithmetic exact --family klein-9b"),
        (14, "--resolution 512 --batch-size 1 --products int8 --family klein-4b --format Q4_K"),
    ],
)
def test_each_card_trains_under_its_cap_as_estimated(tmp_path_factory, vram, flags):
    command = [*COMMAND, "bench", "--json", "--steps=3", f"--vram={vram}", *flags.split()]
    fits_all_cases = torch.cuda.mem_get_info()[1] > 130 * GIB
    with nullcontext() if fits_all_cases else FileLock(tmp_path_factory.getbasetemp().parent / "vram.lock"):
        if torch.cuda.mem_get_info()[0] < (vram + 2) * GIB:
            pytest.skip(f"this card has no {vram} GiB free")
        done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert "Out of memory" not in done.stderr
    assert "without" not in done.stderr
    assert result["peak_reserved_gib"] <= vram
    assert result["estimated_peak_gib"] == pytest.approx(result["peak_gib"], rel=0.05)
