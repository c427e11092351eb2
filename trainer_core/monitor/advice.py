"""What each verdict means, and what to do."""

import math

from ..settings import Settings
from .card import Card, prevents, rescues
from .detector import Episode
from .ladder import Ladder
from .telemetry import Sample

SEND_LOG = "Please send us the telemetry: docs/stalls.md says how."
ON_THE_CPU = (
    "Training is running on the CPU, not on a GPU. That suits only the demo: a FLUX.2 model would take weeks. If you "
    "have a GPU, run the doctor (the node, or `flux2-trainer doctor`) to see why torch does not use it."
)
NAMES = {
    "stall": "The GPU is stalled",
    "spill": "GPU memory has spilled into system RAM",
    "thermal": "The GPU is throttled by heat",
    "contention": "Another program is using the GPU",
    "hang": "The work has hung",
    "slow": "Steps have become slow, and no sensor says why",
}
NOUNS = {
    "stall": "a stall",
    "spill": "a spill into RAM",
    "thermal": "a spell of throttling",
    "contention": "another program's turn on the card",
    "hang": "a hang",
    "slow": "a spell of slow steps",
}
FIXES = {
    "stall": "Press Burst now, or set rescue to on. Stopping and continuing the run also cures it; for a render, "
    "restart ComfyUI.",
    "spill": "Close other programs that use the GPU, or lower vram, resolution or batch_size. Then stop and continue.",
    "thermal": "Clear the card's airflow, raise its fan speed or lower its power limit. Nothing is lost but time.",
    "contention": "Close it or let it finish. On a Radeon, two programs computing at once can also set off a stall.",
    "hang": "Stop and continue the run; for a render, restart ComfyUI. If it recurs, update the driver and undo any "
    "overclock.",
    "slow": "Look for another program on the GPU or the processor, full VRAM or RAM, and heat. On a Radeon, try Burst "
    "now. Stopping and continuing the run loses no step.",
}
NVIDIA_SPILL = "In the NVIDIA Control Panel, set CUDA - Sysmem Fallback Policy to Prefer No Sysmem Fallback."
FIGURES = {
    "stall": {
        "load_pct": "{}% load",
        "power_w": "{} W",
        "clock_mhz": "{} MHz",
        "memory_load_pct": "{}% memory activity",
    },
    "spill": {"spill_mib": "{} MiB in RAM"},
    "thermal": {"temp_c": "{} C", "clock_mhz": "{} MHz"},
    "contention": {"other_pct": "{}% of it"},
    "slow": {"step_s": "{} s a step"},
}


def policy(card: Card, settings: Settings) -> str:
    rescue = "are answered with bursts" if rescues(card, settings) else "are only reported"
    always, after_a_stall = (prevents(card, settings, has_stalled) for has_stalled in (False, True))
    preventive = "on" if always else "on once it has stalled" if after_a_stall else "off"
    return f"Watching the {card.name}. Stalls {rescue}. Preventive bursts are {preventive}."


def finding(episode: Episode, now: Sample, usual: Sample | None, program: str | None = None) -> str:
    """What is wrong, with the readings that say so."""
    if (kind := episode.kind) == "hang":
        return f"{NAMES[kind]}: nothing has moved for {episode.called - episode.start:.0f} s."
    figures = [program] if program and kind == "contention" else []
    for sensor, label in FIGURES[kind].items():
        if (value := getattr(now, sensor)) is not None:
            normal = usual and getattr(usual, sensor)
            differs = normal is not None and not math.isclose(value, normal, rel_tol=0.05)
            figures.append(label.format(_rounded(value)) + (f" (usually {_rounded(normal)})" if differs else ""))
    return f"{NAMES[kind]}: {', '.join(figures)}." if figures else f"{NAMES[kind]}."


def _rounded(value: float | None) -> str:
    return format(value, ".0f" if (value or 0) >= 10 else ".2g")


def fix(kind: str, card: Card) -> str:
    has_fallback = kind == "spill" and card.vendor == "NVIDIA" and card.system == "win32"
    return FIXES[kind] + f" {NVIDIA_SPILL}" * has_fallback


def plan(kind: str, remedy: str | None, card: Card, ladder: Ladder) -> str:
    """What the monitor does about it, or else what the user can."""
    if remedy == "burst":
        return "Nothing to do: the monitor answers with a burst."
    if remedy == "restart":
        return "Nothing to do: the worker is asked to save, and is restarted."
    if remedy == "wait":
        return "The monitor waits for a step's time to judge it by."
    if remedy == "accept":
        tried, fix_it = ("A restart", "reboot") if ladder.can_restart else ("Bursts", "restart ComfyUI")
        return (
            f"{tried} changed nothing, and no healthy pace is known, so this is taken as the usual one. "
            f"If you know this work to be faster, {fix_it}. {SEND_LOG}"
        )
    if remedy and kind == "stall":
        tried = "Neither bursts nor restarts" if ladder.can_restart else "No burst"
        last_resort = "Stop the run, reboot, and continue it." if ladder.can_restart else "Restart ComfyUI."
        return f"{tried} helped, so the monitor has stopped trying. {last_resort} {SEND_LOG}"
    tried = "Restarting did not help, so the monitor has stopped trying. " * bool(remedy and ladder.restarts)
    return tried + fix(kind, card)


def ended(episode: Episode, job: str) -> str:
    what, seconds = NOUNS[episode.kind], (episode.end or 0) - episode.start
    if episode.ending == "mistaken":
        doubt = " If this work is usually faster, restart ComfyUI or reboot." * (episode.kind == "stall")
        return f"What looked like {what} was not, as far as can be told.{doubt}"
    if episode.ending == "over":
        return f"{what.capitalize()} is over, after {seconds:.0f} s."
    lingers = episode.kind == "stall" and job == "render"
    return (
        f"{what.capitalize()} lasted {seconds:.0f} s, until the work stopped."
        + " Restart ComfyUI if it recurs." * lingers
    )
