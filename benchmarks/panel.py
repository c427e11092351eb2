"""What the panel costs on a long run: python -m benchmarks.panel [--steps N] [--seconds N]

It writes a run folder, and opens it in Chromium on a real ComfyUI. It needs what tests/host/test_panel.py needs.
"""

import argparse
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil
import requests

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.browser import add_train_node, frontend
from support.comfy import find_comfyui, serve
from support.run_folders import START, WrittenRun

SAVE_EVERY, STALL_EVERY_S = 250, 2000
SERVER_UPDATES, PAGE_UPDATES = 300, 15


class GrowingRun:
    def __init__(self, folder: Path, steps: int, seconds: int) -> None:
        self.run, self.step, self.second = WrittenRun.create(folder), steps, seconds
        for step in range(SAVE_EVERY, steps + 1, SAVE_EVERY):
            self.run.train(step - SAVE_EVERY + 1, step, 2 * steps)
            self.run.save(step)
            self.run.preview(step, {f"a photo of ohwx, number {number}": "teal" for number in range(4)})
        stalls = [range(start, start + 60) for start in range(STALL_EVERY_S, seconds, STALL_EVERY_S)]
        self.run.watch(0, seconds, stalls)
        for stall in stalls:
            times = {"start": START + stall.start, "end": START + stall.stop}
            self.run.log("verdict", kind="stall", message="The GPU is stalled. " * 8, **times)
            self.run.log("burst", dud=False, message="A burst ran at 77 TFLOP/s.", **times)

    def grow(self) -> None:
        self.step, self.second = self.step + 1, self.second + 1
        self.run.train(self.step, self.step, 2 * self.step)
        self.run.watch(self.second - 1, self.second)


def measure_server(server: Any, growing: GrowingRun, view: str) -> None:
    process, session, waits = psutil.Process(server.process.pid), requests.Session(), []

    def cpu_ms() -> float:
        return 1000 * sum(process.cpu_times()[:2])

    def ask(cursor: str = "") -> requests.Response:
        return session.get(f"{server.url}/flux2_trainer/run", params={"name": "long", "view": view, "cursor": cursor})

    def knock() -> None:
        while not loaded.wait(0.02):
            waits.append(requests.get(f"{server.url}/prompt").elapsed.total_seconds())

    loaded, before = threading.Event(), cpu_ms()
    threading.Thread(target=knock).start()
    answer = ask()
    loaded.set()
    print(f"{view}, first answer: {cpu_ms() - before:.0f} ms of CPU, {len(answer.content) / 1000:.0f} kB.", end=" ")
    print(f"Other requests meanwhile waited at most {1000 * max(waits, default=0):.0f} ms.")
    before = cpu_ms()
    for _ in range(SERVER_UPDATES):
        growing.grow()
        answer = ask(answer.json()["cursor"])
    print(f"{view}, update: {(cpu_ms() - before) / SERVER_UPDATES:.1f} ms of CPU, {len(answer.content) / 1000:.1f} kB.")


def measure_page(page: Any, growing: GrowingRun) -> None:
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def work_ms() -> float:
        metrics = {metric["name"]: metric["value"] for metric in devtools.send("Performance.getMetrics")["metrics"]}
        return 1000 * sum(metrics[f"{kind}Duration"] for kind in ("Script", "Layout", "RecalcStyle"))

    def work_a_second() -> float:
        costs = []
        for _ in range(PAGE_UPDATES):
            before = work_ms()
            growing.grow()
            time.sleep(1)
            costs.append(work_ms() - before)
        return statistics.median(costs)

    page.evaluate("app.rootGraph.clear()")
    print(f"page, no panel: {work_a_second():.1f} ms a second of script, style and layout.")
    before = work_ms()
    add_train_node(page, "long")
    page.wait_for_selector(".f2t-lane")
    print(f"page, adding the node and first drawing: {work_ms() - before:.0f} ms.")
    for tab in ("Loss", "GPU"):
        page.get_by_role("tab", name=tab).click()
        print(f"page, {tab} with an update each second: {work_a_second():.1f} ms a second.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seconds", type=int, default=86_400, help="of telemetry")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, serve(find_comfyui(), Path(root), with_gguf=False) as server:
        growing = GrowingRun(server.run_folder("long"), options.steps, options.seconds)
        with growing.run.locked("owner"):
            for view in ("loss", "gpu"):
                measure_server(server, growing, view)
            with frontend(server) as page:
                measure_page(page, growing)


if __name__ == "__main__":
    main()
