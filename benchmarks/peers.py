"""Our step beside diffusers with peft on a 4-bit base, eager and compiled: python -m benchmarks.peers [--small]

The peer is the usual QLoRA set-up for diffusers: bitsandbytes' NF4, gradient checkpointing, float32
adapters under autocast, clipping and AdamW. It gets fused AdamW and no data loading, while ours is the whole loop.
Each contender has a process of its own. Any other flag is passed on to `flux2-trainer bench`.
"""

import argparse
import copy
import dataclasses
import json
import statistics
import subprocess
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

from trainer_core.memory.estimate import GIB
from trainer_core.memory.room import compute_dtype
from trainer_core.model.positions import token_positions
from trainer_core.train.acceleration import choose_device
from trainer_core.train.clock import WARM_UP_STEPS
from trainer_core.weights.architecture import CHANNELS, FAMILIES, HEAD, PIXELS_PER_TOKEN, TEXT_ROWS, Architecture

RANK = 16
SMALL = {"family": "toy", "blocks": (2, 6), "resolution": 448, "batch_size": 2, "steps": 8}
OURS = {
    "ours": [],
    "ours, not folded": ["--arithmetic", "unfolded"],
    "ours, no 8-bit products": ["--arithmetic", "bf16"],
    "ours, exact": ["--arithmetic", "exact"],
    "ours, no Triton or compiling": ["--no-triton", "--compile", "off"],
    "ours, no Triton or compiling, exact": ["--no-triton", "--compile", "off", "--arithmetic", "exact"],
}
OURS_ON_THE_CPU = {"ours": [], "ours, exact": ["--arithmetic", "exact"]}


def in_four_bits(block: nn.Module, device: torch.device) -> nn.Module:
    from bitsandbytes.nn import Linear4bit

    block = copy.deepcopy(block)
    for name, linear in list(block.named_modules()):
        if type(linear) is nn.Linear:
            packed = Linear4bit(linear.in_features, linear.out_features, False, linear.weight.dtype, quant_type="nf4")
            packed.load_state_dict(linear.state_dict())
            block.set_submodule(name, packed.to(device))
    return block.to(device)


def peer_model(shape: Architecture, device: torch.device) -> nn.Module:
    """One block of each kind is drawn, and copied: the full model would not fit in floats."""
    from diffusers import Flux2Transformer2DModel
    from peft import LoraConfig

    model = Flux2Transformer2DModel(
        num_layers=1,
        num_single_layers=1,
        num_attention_heads=shape.width // HEAD,
        joint_attention_dim=shape.context,
        guidance_embeds=shape.guidance,
    ).to(compute_dtype(device))
    targets = []
    for name, count in (("transformer_blocks", shape.doubles), ("single_transformer_blocks", shape.singles)):
        block = in_four_bits(getattr(model, name)[0], device)
        setattr(model, name, blocks := nn.ModuleList(copy.deepcopy(block) for _ in range(count)))
        targets += [f"{name}.{key}" for key, layer in blocks.named_modules() if isinstance(layer, nn.Linear)]
    model.to(device).requires_grad_(False)
    model.is_loaded_in_4bit = True  # how peft knows to wrap bitsandbytes' layers
    model.add_adapter(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=targets))
    model.enable_gradient_checkpointing()
    return model.train()


def time_peer(arguments: argparse.Namespace) -> dict[str, float | None]:
    shape, device, batch = architecture_of(arguments), choose_device("auto"), arguments.batch_size
    model, on_gpu, side = peer_model(shape, device), device.type == "cuda", arguments.resolution // PIXELS_PER_TOKEN
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data = parameter.data.float()
    if arguments.peer == "compiled":
        model.compile_repeated_blocks(dynamic=False)
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    with device:
        x, target = torch.randn(2, batch, side * side, CHANNELS, dtype=compute_dtype(device))
        text, t = torch.randn(batch, TEXT_ROWS, shape.context, dtype=x.dtype), torch.rand(batch)
        text_ids, image_ids = token_positions(TEXT_ROWS, [(side, side)], device).split([TEXT_ROWS, side * side])
    times = []
    for _ in range(arguments.steps):
        started = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            predicted = model(x, text, t, image_ids, text_ids, torch.ones_like(t) if shape.guidance else None).sample
        F.mse_loss(predicted.float(), target.float()).backward()
        norm = nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if not 0 < norm.item() < torch.inf:
            raise RuntimeError("The peer's gradient is zero or not finite.")
        times.append(time.perf_counter() - started)
    peak = round(torch.cuda.max_memory_allocated() / GIB, 2) if on_gpu else None
    return {"step_s": statistics.median(times[WARM_UP_STEPS:]), "peak_gib": peak}


def architecture_of(arguments: argparse.Namespace) -> Architecture:
    whole = FAMILIES[arguments.family].architecture
    doubles, singles = arguments.blocks or (whole.doubles, whole.singles)
    return dataclasses.replace(whole, doubles=doubles, singles=singles)


def compare(arguments: argparse.Namespace, for_ours: list[str]) -> None:
    shape = architecture_of(arguments)
    shared = [f"--{key.replace('_', '-')}={getattr(arguments, key)}" for key in SMALL if key != "blocks"]
    shared += ["--blocks", str(shape.doubles), str(shape.singles)]
    commands = {f"diffusers + peft, {way}": ["benchmarks.peers", "--peer", way] for way in ("eager", "compiled")}
    for name, flags in (OURS if torch.cuda.is_available() else OURS_ON_THE_CPU).items():
        commands[name] = ["trainer_core", "bench", "--json", *flags, *for_ours]
    print(*shared)
    peers = []
    for name, command in commands.items():
        done = subprocess.run([sys.executable, "-m", *command, *shared], capture_output=True, text=True, check=False)
        if done.returncode:
            print(f"{name}: failed with", done.stderr.strip().rpartition("\n")[2], flush=True)
            continue
        result = json.loads(done.stdout.splitlines()[-1])
        figures = [f"{result['step_s']:.3f} s", *[f"{result['peak_gib']} GiB"] * bool(result["peak_gib"])]
        if "floor_s" not in result:
            peers.append(result["step_s"])
        else:
            figures += [f"floor {result['floor_s']:.3f} s", result["arithmetic"]]
            figures += [f"{min(peers) / result['step_s']:.2f} times as fast as the faster peer"] if peers else []
        print(f"{name}:", ", ".join(figures), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--small", action="store_true", help="A size for the CPU.")
    parser.add_argument("--family", choices=FAMILIES, default="dev")
    parser.add_argument("--blocks", type=int, nargs=2, metavar=("DOUBLE", "SINGLE"))
    parser.add_argument("--resolution", type=int, default=448)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--peer", choices=("eager", "compiled"), help="Time only this peer, and print JSON.")
    if "--small" in sys.argv:
        parser.set_defaults(**SMALL)
    known, others = parser.parse_known_args()
    if known.peer:
        print(json.dumps(time_peer(known)))
    else:
        compare(known, others)
