"""Time the training step on this GPU, beside ai-toolkit's: python -m benchmarks.gpu_step [--peer CHECKOUT]

Each case has its own process. As many as VRAM allows compile side by side on a two-block model. Then each one is timed
at full size while the others wait. Every result is appended to the output file as it arrives.
"""

import argparse
import faulthandler
import gc
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trainer_core.cli import build_parser
from trainer_core.console import Console
from trainer_core.environment import worker_environment
from trainer_core.memory.estimate import GIB
from trainer_core.train.shortcuts import STAND_INS

from .ai_toolkit_peer import PeerConfig, measure_peer

STAGE_TIMEOUT_SECONDS = 900
FULL_SIZE_BYTES = 26 * GIB
WARM_UP_BYTES = 7 * GIB
PEER_STEP_COUNT = 6
WARM_UP_FLAGS = f"--blocks 1 2 --steps 1 --resolution 256 --memory-plan recompute --stand-ins {STAND_INS[0]}"
RESULT_PREFIX = "result: "


class Case(NamedTuple):
    flags: str
    """For `flux2-trainer bench`."""
    peer: str


PEERS = {
    "peer-dev-448": PeerConfig("dev", "uint4", 448, 2),
    "peer-dev-448-eager": PeerConfig("dev", "uint4", 448, 2, is_compiled=False),
    "peer-dev-512": PeerConfig("dev", "uint4", 512, 1),
    "peer-dev-1024": PeerConfig("dev", "uint4", 1024, 1),
    "peer-klein-512": PeerConfig("klein-4b", None, 512, 1, uses_checkpointing=False),
    "peer-klein-1024": PeerConfig("klein-4b", None, 1024, 1),
}
KLEIN = "--family klein-4b --format BF16"
CASES = {
    "dev-448": Case("--steps 16", "peer-dev-448"),
    "dev-448-uncompressed": Case("--steps 16 --arithmetic unfolded", "peer-dev-448"),
    "dev-448-int8": Case("--steps 16 --products int8 --stand-ins 32", "peer-dev-448"),
    "dev-448-no-triton": Case("--steps 8 --no-triton --compile off", "peer-dev-448-eager"),
    "dev-1024": Case("--steps 8 --resolution 1024 --batch-size 1", "peer-dev-1024"),
    "klein-512": Case(f"--steps 40 {KLEIN} --resolution 512 --batch-size 1", "peer-klein-512"),
    "klein-1024": Case(f"--steps 20 {KLEIN} --resolution 1024 --batch-size 1", "peer-klein-1024"),
    "dev-512-mixed-gguf": Case("--steps 60 --mixed --format Q4_K --resolution 512 --batch-size 1", "peer-dev-512"),
    "dev-512-14gib": Case("--steps 8 --vram 14 --resolution 512 --batch-size 1", "peer-dev-512"),
}


def run_bench_command(flags: str) -> dict[str, Any]:
    arguments = build_parser().parse_args(["bench", *flags.split()])
    return arguments.action(arguments, Console())


def warm_up_case(name: str, checkout: Path) -> None:
    if name in PEERS:
        measure_peer(checkout, PEERS[name], step_count=1, block_counts=(2, 2))
        return
    matmul_names = ["bf16"] if "--no-triton" in CASES[name].flags else ["bf16", "fp8", "int8"]
    # Processes share Triton's disk cache, so each begins with another matmul.
    first_index = list(CASES).index(name) % len(matmul_names)
    for matmul_name in matmul_names[first_index:] + matmul_names[:first_index]:
        run_bench_command(f"{CASES[name].flags} {WARM_UP_FLAGS} --products {matmul_name}")


def run_case_process(name: str, checkout: Path, extra_flags: str) -> None:
    """Warm up, print an empty result, wait for a line on standard input, then measure."""
    faulthandler.dump_traceback_later(STAGE_TIMEOUT_SECONDS, exit=True)
    warm_up_case(name, checkout)
    gc.collect()
    torch.cuda.empty_cache()
    faulthandler.cancel_dump_traceback_later()
    print(RESULT_PREFIX + "{}", flush=True)
    input()
    faulthandler.dump_traceback_later(STAGE_TIMEOUT_SECONDS, exit=True)
    if name in PEERS:
        result = measure_peer(checkout, PEERS[name], PEER_STEP_COUNT)
    else:
        result = run_bench_command(f"{CASES[name].flags} {extra_flags}")
    print(RESULT_PREFIX + json.dumps(result), flush=True)
    os._exit(0)  # freeing a large model's objects takes seconds


def read_result(process: subprocess.Popen[str]) -> dict[str, Any]:
    """Return the process's next result, or an error if it exits first."""
    last_line = ""
    for line in process.stdout:
        if line.startswith(RESULT_PREFIX):
            return json.loads(line.removeprefix(RESULT_PREFIX))
        last_line = line.strip() or last_line
    return {"error": f"exit code {process.wait()}: {last_line}"}


def measure_group(names: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    command = [sys.executable, "-m", "benchmarks.gpu_step", *sys.argv[1:], "--case-process"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    options |= {"env": worker_environment(), "text": True, "errors": "replace"}
    processes = {name: subprocess.Popen([*command, name], **options) for name in names}
    warm_up_results = {name: read_result(process) for name, process in processes.items()}
    for name, process in processes.items():
        if "error" in warm_up_results[name]:
            yield name, warm_up_results[name]
            continue
        print(file=process.stdin, flush=True)
        yield name, read_result(process)
        process.wait()


def format_result(name: str, result: dict[str, Any]) -> str:
    if "error" in result:
        return f"{name}: failed with {result['error']}"
    parts = [f"{result['step_s']:.4f} s", f"{result['peak_gib']} GiB"]
    if "speedup" in result:
        parts.append(f"{result['speedup']:.2f} times as fast as {CASES[name].peer}")
    if "arithmetic" in result:
        parts.append(result["arithmetic"])
    return f"{name}: {', '.join(parts)}"


def run_suite(case_names: Sequence[str], checkout: Path | None, output_path: Path) -> int:
    """Return the number of cases that failed."""
    names = list(case_names)
    if checkout:
        names = list(dict.fromkeys(name for case in case_names for name in (CASES[case].peer, case)))
    free_bytes = torch.cuda.mem_get_info()[0]
    group_size = max(1, min(os.cpu_count() or 1, (free_bytes - FULL_SIZE_BYTES) // WARM_UP_BYTES))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)

    results: dict[str, dict[str, Any]] = {}
    for first_index in range(0, len(names), group_size):
        for name, result in measure_group(names[first_index : first_index + group_size]):
            peer_result = results.get(CASES[name].peer, {}) if name in CASES else {}
            if "step_s" in result and "step_s" in peer_result:
                result["speedup"] = peer_result["step_s"] / result["step_s"]
            results[name] = result
            with output_path.open("a", encoding="utf-8") as output:
                print(json.dumps({"case": name, **result}), file=output)
            print(format_result(name, result), flush=True)
    return sum("error" in result for result in results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--peer", type=Path, help="A checkout of ostris/ai-toolkit. Without it, no peer is timed.")
    parser.add_argument("--out", type=Path, default=Path("bench-gpu.jsonl"), help="Results are appended to this file.")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--profile", action="store_true", help="Add each case's slowest kernels to its result.")
    parser.add_argument("--case-process", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.case_process:
        run_case_process(arguments.case_process, arguments.peer, "--profile" if arguments.profile else "")
    elif not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} in {sys.executable} sees no GPU")
    elif arguments.peer and not (arguments.peer / "toolkit" / "util" / "ostris_quant.py").is_file():
        parser.error(f"{arguments.peer} is not a checkout of ai-toolkit from July 2026 or later")
    elif run_suite(arguments.cases, arguments.peer, arguments.out):
        sys.exit(1)


if __name__ == "__main__":
    main()
