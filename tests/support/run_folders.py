"""Run folders written to docs/formats.md, without training."""

import json
import math
import random

from PIL import Image

from trainer_core.events import to_line
from trainer_core.runs import Run

START = 1_800_000_000
STEP_S = 9


class WrittenRun(Run):
    @classmethod
    def create(cls, folder, name=None):
        run = cls(folder)
        run.state_folder.mkdir(parents=True)
        definition = {"format_version": 1, "settings": {"name": name or folder.name}}
        run.definition_path.write_text(json.dumps(definition))
        return run

    def append(self, file, objects):
        with (self.folder / file).open("ab") as log:
            log.writelines(map(to_line, objects))

    def log(self, event, t=START, **fields):
        self.append("events.jsonl", [{"event": event, "t": t, **fields}])

    def train(self, first, last, steps, **fields):
        noise = random.Random(first)

        def event(step):
            loss = (0.5 + 0.25 * math.exp(-5 * step / steps)) * noise.lognormvariate(0, 0.18)
            timing = {"step_s": STEP_S * noise.uniform(0.97, 1.05), "median_step_s": STEP_S}
            cost = {"grad_norm": noise.random(), "tokens": 1536, "vram_bytes": 21 * 2**30, **timing}
            return {"event": "step", "t": START + STEP_S * step, "step": step, "steps": steps, "loss": loss, **cost}

        self.append("events.jsonl", (event(step) | fields for step in range(first, last + 1)))

    def save(self, step, held_out_loss=0.5):
        lora = self.lora_path(self.folder.name, step).name if step else None
        self.log("checkpoint", START + STEP_S * step, step=step, lora=lora, held_out_loss=held_out_loss)

    def preview(self, step, pictures, quick=False, t=START, group=""):
        """`pictures` gives each prompt a picture or a colour."""
        images = []
        for number, (prompt, picture) in enumerate(pictures.items()):
            file = f"previews/{step:06d}-{number}{'-quick' * quick}{group}.png"
            (self.folder / "previews").mkdir(exist_ok=True)
            (Image.new("RGB", (384, 256), picture) if isinstance(picture, str) else picture).save(self.folder / file)
            images.append({"file": file, "prompt": prompt, "seed": 0})
        self.log("preview", t, step=step, quick=quick, images=images, group=group, group_label=group)

    def watch(self, first, last, stalls=()):
        """A line for each second. `stalls` are ranges of seconds."""
        noise = random.Random(first)

        def sample(second):
            power, clock, step_s = (240, 3100, 70) if any(second in stall for stall in stalls) else (385, 2500, STEP_S)
            sensors = {"power_w": noise.gauss(power, 6), "power_limit_w": 390, "clock_mhz": noise.gauss(clock, 25)}
            rest = {"load_pct": 100, "memory_load_pct": 35, "temp_c": 71, "spill_mib": None}
            return {"t": START + second, "phase": "train", "step": second // STEP_S, "step_s": step_s} | sensors | rest

        self.append("telemetry.jsonl", map(sample, range(first, last)))
