"""What to try next against an episode, and when to stop trying."""

import math
from dataclasses import dataclass

from . import timing

MOST_RESTARTS = 3


@dataclass
class Ladder:
    """A worker gets two bursts, and then restarts and bursts in turns. ComfyUI's own process gets three bursts."""

    can_restart: bool
    failed_bursts: int = 0
    restarts: int = 0
    has_given_up: bool = False
    troubled_at: float = -math.inf

    def remedy(self, kind: str, is_proven: bool) -> str | None:
        """burst, restart, give up, or accept: a stall that no healthy pace proves may be how this work always looks."""
        may_restart = self.can_restart and self.restarts < MOST_RESTARTS
        if kind == "hang":
            return "restart" if may_restart else "give up"
        if kind == "spill":  # a burst would take more memory still, but a new worker plans for what is free now
            return "restart" if may_restart and not self.restarts else "give up"
        if kind != "stall":
            return None
        if not is_proven:
            if self.can_restart and self.restarts:
                return "accept"
            return "burst" if self.failed_bursts < 2 - self.can_restart else "restart" if may_restart else "accept"
        if self.has_given_up:
            return "give up"
        if self.failed_bursts < (2 if self.can_restart else 3):
            return "burst"
        return "restart" if may_restart else "give up"

    def restarted(self) -> None:
        self.restarts, self.failed_bursts = self.restarts + 1, 1

    def saw_healthy_step(self, t: float) -> None:
        self.failed_bursts, self.has_given_up = 0, False
        if t - self.troubled_at > timing.SETTLED_S:
            self.restarts = 0
