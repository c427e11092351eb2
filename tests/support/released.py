"""Run directories as earlier versions wrote them, and their base model.

`run-0.1.0` is from release 0.1.0 (c20f084), `run-v1` has the last version 1 manifest, and `run-v2` has version 2.
"""

import hashlib
import json
import math
import shutil
import struct
from pathlib import Path

import numpy as np

from trainer_core.runs import Run

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-v1"


def write_base(path):
    """From a hash, with exact arithmetic and no library's writer, so its bytes are the same everywhere and for good."""
    table, data = {}, b""
    for key, shape in json.loads((FIXTURE.parent / "run-v1-base.json").read_text()).items():
        codes = np.frombuffer(hashlib.shake_128(key.encode()).digest(math.prod(shape)), np.int8)
        values = (codes / 1024 if len(shape) == 2 else np.ones(shape)).astype("<f4").tobytes()
        table[key] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(values)]}
        data += values
    header = json.dumps(table).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)


def released_run(folder, fixture_name=FIXTURE.name):
    """A copy that can be continued. It was stopped at step 3 of 6."""
    shutil.copytree(FIXTURE.with_name(fixture_name), folder)
    write_base(folder / "base.bin")
    return Run(folder)
