"""Time `inspect` on a large dataset, twice: python -m benchmarks.audit FOLDER [--pictures N] [--side PX] [--format jpg]

The pictures are crops of real photographs with grain added, and each file differs. FOLDER is filled once and kept.
It needs Linux or macOS.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MARK = b"00000000"
SHAPES = ((1, 1), (1, 0.75), (0.75, 1), (1, 0.5625))


def write_dataset(folder: Path, count: int, side: int, suffix: str) -> None:
    """Sixteen pictures are encoded, and a number in each copy's XMP data gives it other bytes."""
    import numpy as np
    from PIL import Image, ImageOps
    from pillow_heif import register_heif_opener
    from skimage import data

    register_heif_opener()
    rng, files = np.random.default_rng(0), []
    for photo in (data.astronaut, data.chelsea, data.coffee, data.rocket):
        for across, down in SHAPES:
            pixels = np.array(ImageOps.fit(Image.fromarray(photo()), (int(side * across), int(side * down))))
            grainy = Image.fromarray((pixels + rng.normal(0, 3, pixels.shape)).clip(0, 255).astype(np.uint8))
            grainy.save(file := io.BytesIO(), Image.registered_extensions()[f".{suffix}"], quality=90, xmp=MARK)
            files.append(file.getvalue())
    folder.mkdir(parents=True)
    for number in range(count):
        whole, own = files[number % len(files)], b"%08d" % number
        (folder / f"{number}.{suffix}").write_bytes(whole + own if suffix == "png" else whole.replace(MARK, own, 1))
        (folder / f"{number}.txt").write_text(f"photograph number {number}, in soft light, with a plain background")
    time.sleep(2)  # the audit does not remember files that are newer


def visit(folder: Path, cache: str) -> str:
    command = [sys.executable, "-m", "trainer_core", "inspect", str(folder), "--cache-dir", cache, "--json"]
    with tempfile.TemporaryFile() as out:
        start = time.perf_counter()
        usage = os.wait4(subprocess.Popen(command, stdout=out, stderr=subprocess.DEVNULL).pid, 0)[2]
        seconds = time.perf_counter() - start
        out.seek(0)
        result = json.load(out, object_hook=lambda each: each if "items" in each else None)
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    counts = f"{len(result['items'])} pictures, {len(result['problems'])} problems"
    return f"{seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} CPU s, peak {peak:.0f} MiB ({counts})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pictures", type=int, default=10_000)
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--format", default="jpg", choices=("jpg", "png", "webp", "avif", "heic"))
    arguments = parser.parse_args()
    if not arguments.folder.exists():
        with ProcessPoolExecutor(1) as apart:  # a child's peak memory starts at its parent's
            apart.submit(write_dataset, arguments.folder, arguments.pictures, arguments.side, arguments.format).result()
    print(f"{sum(path.stat().st_size for path in arguments.folder.iterdir()) / 1e9:.2f} GB")
    with tempfile.TemporaryDirectory() as cache_dir:
        for label in ("first visit", "second visit"):
            print(f"{label}: {visit(arguments.folder, cache_dir)}")
