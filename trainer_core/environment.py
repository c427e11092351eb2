"""The environment variables that training runs with. torch reads them once, as it starts."""

import os
from pathlib import Path

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""torch takes the first that is set, and only the first is read by every version."""
NVIDIA_ON_LINUX = Path("/proc/driver/nvidia")


def worker_environment() -> dict[str, str]:
    environment = dict(os.environ)
    given = ",".join(environment.pop(name, "") for name in ALLOCATOR_VARIABLES).split(",")
    # ComfyUI picks this backend for rendering. The step and its memory cap are made for torch's own.
    options = [option for option in given if option and option != "backend:cudaMallocAsync"]
    # Growing segments keep mixed buckets from fragmenting a full card. Windows has none, and on ROCm they are
    # reported to corrupt memory, so there they are the user's choice.
    if NVIDIA_ON_LINUX.exists() and not any(option.startswith("expandable_segments") for option in options):
        options.append("expandable_segments:True")
    if options:
        environment[ALLOCATOR_VARIABLES[0]] = ",".join(options)
    # Without this, many Radeons fall back to an attention that needs far more memory.
    environment.setdefault("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1")
    return environment


def adopt_worker_environment() -> None:
    environment = worker_environment()
    for name in ALLOCATOR_VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(environment)
