"""Records in the run's event log what a worker is attempting, so that the next worker can avoid what crashed."""

from functools import cached_property

from ..events import Event, append_event, new_event
from ..runs import Run
from .choices import _is_crash, crash_log, crashed_in_probe

CUDA_GRAPHS = "cuda_graphs"
FUSED_BLOCKS = "fused_blocks"


class CrashHistory:
    def __init__(self, run: Run, device_name: str) -> None:
        self._run = run
        self._device_name = device_name

    @cached_property
    def _events(self) -> list[Event]:
        return crash_log(self._run)

    def record_trial(self, name: str | None) -> None:
        """Call before trying a shortcut or an attention backend, and with None before anything else."""
        append_event(self._run.events_path, new_event("trying", shortcut=name, device=self._device_name))

    def get_crashed_trials(self, min_crash_count: int = 1) -> set[str]:
        return crashed_in_probe(self._events, self._device_name, min_crash_count)

    def record_activity(self, feature: str, is_active: bool) -> None:
        append_event(self._run.events_path, new_event(feature, active=is_active, device=self._device_name))

    def has_crashed_with(self, feature: str) -> bool:
        """Return whether a worker crashed on this device while `feature` was active."""
        is_active = False
        for event in self._events:
            if event["event"] == feature:
                is_active = bool(event.get("active")) and event.get("device") == self._device_name
            elif is_active and _is_crash(event):
                return True
            elif event["event"] in ("restart", "device"):  # another worker starts
                is_active = False
        return False
