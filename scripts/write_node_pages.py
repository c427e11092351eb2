"""Write docs/nodes.md and the frontend's help pages from the nodes' schemas: python -m scripts.write_node_pages

It starts a ComfyUI to read them, and finds one as the host tests do.
"""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from tests.support import comfy
from trainer_core.previews.settings import PREVIEW_SPECS
from trainer_core.settings import SPECS

ROOT = Path(__file__).parents[1]
HELP_PAGES = ROOT / "web" / "docs"
PREFIX = "Flux2Trainer"
WIDGET_TYPES = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")
MANUAL = {
    "datasets.md": ("Dataset", "DatasetFromImages", "DatasetOptions"),
    "importing.md": ("Import",),
    "models.md": ("TextEncoder", "BaseModel", "LoadCLIP", "LoadModel"),
    "runs.md": ("Cache", "Train"),
    "training.md": ("Options",),
    "panel.md": ("Train",),
    "recovery.md": ("Train",),
    "gpus.md": ("Train",),
    "memory.md": ("BaseModel", "Train"),
    "previews.md": ("PreviewSettings", "Previewer", "Grid", "Checkpoints", "PickCheckpoint", "LoadLora"),
    "stalls.md": ("StallMonitor",),
    "renting.md": ("Pack",),
    "reporting.md": ("Doctor",),
}
"""The pages that say more about each node."""
INTRODUCTION = """# Nodes

<!-- Written by scripts/write_node_pages.py from the nodes' schemas. -->

```
Dataset ────────────┐
Text Encoder + VAE ─┼─ Cache ─ Train ─ LoRA, or run ─ Previewer, Grid
Base Model ─────────┴───────────┤
Preview Settings ───────────────┤
Stall Monitor ──────────────────┘
```

In ComfyUI, select a node and press its ⓘ for the same text. Advanced widgets are folded away: choose **Show Advanced**
in a node's menu. Cancel works in every phase.

"""

Info = dict[str, Any]


def _escaped(text: str) -> str:
    return re.sub(r"([*<|\\])", r"\\\1", text)


def _input(name: str, kind: str, options: Info, is_optional: bool) -> tuple[str, str]:
    """The heading that it goes under, and its line."""
    if template := options.get("template"):
        ((kind, options),) = template["input"]["required"].values()
        name = f"{template['prefix']}0, {template['prefix']}1…"
    if kind not in WIDGET_TYPES or options.get("forceInput"):
        facts = [kind, *["optional"] * is_optional]
        return "Inputs", f"- **{name}** ({', '.join(facts)}): {_escaped(options['tooltip'])}"
    default = options.get("default", "")
    facts = [f"default {default if isinstance(default, str) else json.dumps(default)}"] * (default != "")
    facts += [f"{options['min']} to {options['max']}"] if "max" in options else []
    # Other lists hold a machine's own files, or ComfyUI's samplers.
    if (choices := tuple(options.get("options", ()))) and any(
        name in specs and specs[name].choices == choices for specs in (SPECS, PREVIEW_SPECS)
    ):
        facts.append(f"one of {', '.join(choices)}")
    heading = "Advanced widgets" if options.get("advanced") else "Widgets"
    listed = f" ({'; '.join(facts)})" * bool(facts)
    return heading, f"- **{name}**{listed}: {_escaped(options['tooltip'])}"


def _body(info: Info, level: str) -> str:
    parts: dict[str, list[str]] = {"Inputs": [], "Widgets": [], "Advanced widgets": []}
    for group in ("required", "optional"):
        for name, (kind, options) in info["input"].get(group, {}).items():
            heading, line = _input(name, kind, options, group == "optional")
            parts[heading].append(line)
    outputs = zip(info["output_name"], info["output"], info["output_tooltips"], strict=True)
    parts["Outputs"] = [f"- **{name}** ({kind}): {_escaped(tooltip)}" for name, kind, tooltip in outputs]
    sections = [f"{level} {heading}\n\n" + "\n".join(lines) for heading, lines in parts.items() if lines]
    return "\n\n".join([_escaped(info["description"]), *sections])


def _further(node: str, form: str) -> str:
    pages = [form.format(page) for page, nodes in MANUAL.items() if node.removeprefix(PREFIX) in nodes]
    return f"\n\nMore in {', '.join(pages)}.\n" if pages else "\n"


def node_pages(object_info: dict[str, Info]) -> dict[Path, str]:
    """From what ComfyUI serves at /object_info."""
    ours = {node: info for node, info in object_info.items() if comfy.PACK_NAME in info["python_module"]}
    pages = {HELP_PAGES / f"{node}.md": _body(info, "##") + _further(node, "docs/{}") for node, info in ours.items()}
    sections = (
        f"## {info['display_name']}\n\n{_body(info, '###')}{_further(node, '[{0}]({0})')}"
        for node, info in ours.items()
    )
    return pages | {ROOT / "docs" / "nodes.md": INTRODUCTION + "\n".join(sections)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, comfy.serve(comfy.find_comfyui(), Path(root)) as server:
        written = node_pages(server.get("/object_info"))
    HELP_PAGES.mkdir(exist_ok=True)
    for stale in set(HELP_PAGES.iterdir()) - set(written):
        stale.unlink()
    for path, text in written.items():
        path.write_text(text, encoding="utf-8", newline="\n")
