"""What the watched process is doing, from its events."""

from typing import Any

from ..events import Event
from ..files import digest

MIB = 2**20


class Activity:
    def __init__(self, training: object) -> None:
        """`training` stands for the settings that decide how long a step takes."""
        self._training, self._is_plain = training, False
        self.rate: Event | None = None
        """The worker's last measure of its own products."""
        self.fields: dict[str, Any] = {"phase": None, "reports": 0}
        """A sample's, but for the sensors'."""
        self._plan: list[object] = []
        self._shortcuts: list[str] = []
        self.job = "train"
        """train in a worker, whatever its phase, and render in ComfyUI's own process."""

    def observe(self, event: Event) -> None:
        fields = self.fields
        fields["reports"] += 1
        match event["event"]:
            case "worker":
                self.job, self.fields = "train", {"phase": "load", "reports": fields["reports"]}
                self.rate, self._is_plain = None, bool(event.get("plain"))
            case "rate":
                self.rate = event
            case "plan":
                streams, in_ram = bool(event["streamed"]), bool(event["parked"] or event["optimizer_in_ram"])
                fields |= {"streams": streams or None, "pins_ram": streams or in_ram or None}
                self._plan = [event[key] for key in ("storage", "micro_batch", "recompute", "streamed")] + [in_ram]
                fields["work"] = self._work()
            case "probe":
                self._shortcuts = event["shortcuts"]
                fields["work"] = self._work()
            case "sampler":
                self.job, self.rate = "render", None
                self.fields = {"phase": "render", "reports": fields["reports"], "step": 0, "pins_ram": True}
                self.fields |= {"work": digest(event["work"])[:8], "tokens": event["tokens"]}
                self.fields["streams"] = event["streams"] or None
            case "phase":
                if event["phase"] == "render":  # a quick preview has no steps of its own
                    fields["step_s"] = None
                fields["phase"] = event["phase"]
            case "step":
                seconds, vram = event["step_s"], event.get("vram_bytes")
                fields |= {"step": event["step"], "step_s": seconds and round(seconds, 3), "tokens": event["tokens"]}
                fields["vram_mib"] = vram and vram // MIB
            case "end" | "error":
                self.fields = {"phase": None, "reports": fields["reports"]}

    def _work(self) -> str:
        return digest(self._training, self._is_plain, self._plan, self._shortcuts)[:8]
