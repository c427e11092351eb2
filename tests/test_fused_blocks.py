"""The fused Triton blocks and the int8 matmul, in Triton's interpreter or on the GPU, and compiled for other GPUs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from trainer_core.settings import Settings
from trainer_core.train.acceleration import supports_fused_blocks

pytest.importorskip("triton")


def run_checks(check_names, use_interpreter):
    environment = os.environ | {"TRITON_INTERPRET": str(int(use_interpreter))}
    command = [sys.executable, "-m", "tests.support.fused_block_checks", *check_names]
    process = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


@pytest.mark.gpu
@pytest.mark.parametrize("check_names", [("checkpointed", "fp8"), ("compressed", "partly_adapted", "int8")], ids=str)
def test_fused_blocks_match_autograd(check_names):
    if torch.cuda.is_available() and not supports_fused_blocks(torch.device("cuda"), Settings()):
        pytest.skip("the fused blocks are not used on this GPU")
    assert run_checks(check_names, use_interpreter=not torch.cuda.is_available()) == list(check_names)


@pytest.mark.parametrize(
    "check_names",
    [
        ("compile_rx_7900_xtx", "compile_int8_sm_75", "compile_int8_sm_86"),
        pytest.param(
            ("compile_rtx_3090", "compile_h100", "compile_int8_sm_89", "compile_int8_sm_90", "compile_int8_sm_120"),
            marks=pytest.mark.thorough,
        ),
    ],
    ids=["usual", "further"],
)
def test_kernels_compile_for_other_gpus(check_names):
    assert run_checks(check_names, use_interpreter=False) == list(check_names)
