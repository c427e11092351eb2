"""The benchmarks run, and report what they did. Nothing here depends on a time."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.training import cli

from benchmarks import gpu_step
from benchmarks.work import Work
from trainer_core.cli import build_parser
from trainer_core.train.learner import Learner

SMALL = ("--family", "toy", "--blocks", 1, 2, "--resolution", 128)


def test_bench_times_the_loop_and_lists_a_profile(capsys):
    result = cli(
        capsys, "bench", *SMALL, "--steps", 8, "--format", "nvfp4", "--profile", "--products", "int8", "--stand-ins", 96
    )
    assert result["timed_steps"] == 6
    assert min(result["step_s"], result["floor_s"], result["us_per_token"]) > 0
    assert result["arithmetic"] == "padding folded into 96 rows and int8 products"
    assert "aten::_int_mm" in result["profile"]


def test_bench_mixes_twelve_buckets(capsys):
    result = cli(
        capsys, "bench", *SMALL, "--resolution", 448, "--batch-size", 1, "--steps", 13, "--mixed", "--blocks", 1, 1
    )
    assert (result["buckets"], result["timed_steps"]) == (12, 1)


@pytest.mark.parametrize("memory_plan", ["auto", "recompute"])
def test_the_floor_counts_the_products_that_a_step_makes(capsys, monkeypatch, memory_plan):
    work, step = Work(), Learner.step

    def counted_step(*given):
        with work:
            return step(*given)

    monkeypatch.setattr(Learner, "step", counted_step)
    result = cli(capsys, "bench", *SMALL, "--steps", 1, "--memory-plan", memory_plan, "--arithmetic", "exact")
    assert result["product_tflop"] == pytest.approx(work.flops / 1e12, rel=0.02)


@pytest.mark.parametrize("case_name", gpu_step.CASES)
def test_gpu_benchmark_case_has_valid_flags_and_a_peer_of_the_same_size(case_name):
    case = gpu_step.CASES[case_name]
    peer = gpu_step.PEERS[case.peer]

    arguments = build_parser().parse_args(["bench", *case.flags.split()])

    assert (arguments.family, arguments.resolution or 448, arguments.batch_size or 2) == (
        peer.family,
        peer.resolution,
        peer.batch_size,
    )


@pytest.mark.thorough
def test_the_peer_trains():
    command = [sys.executable, "-m", "benchmarks.peers", "--peer", "eager", *map(str, SMALL), "--steps", "3"]
    assert b'"step_s"' in subprocess.check_output(command, cwd=Path(__file__).parents[1])
