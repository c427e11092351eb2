"""A card, a worker and burst processes on a simulated clock, driving the product's own `Watch`."""

import dataclasses
import random
from dataclasses import dataclass

from trainer_core.events import Event
from trainer_core.monitor import timing
from trainer_core.monitor.card import Card
from trainer_core.monitor.detector import episodes_in
from trainer_core.monitor.telemetry import Sample
from trainer_core.monitor.watch import Watch
from trainer_core.settings import Settings

Range = tuple[float, float]
EPOCH = 1.8e9
SLICES = 4
"""Of each second, in which work advances."""
RADEON = Card("cuda:0", "Simulated card", "AMD", "0000:03:00.0", system="win32")


@dataclass(frozen=True)
class Model:
    """By default the published RX 7900 XTX, as ADL shows it."""

    power_w: float = 385
    clock_mhz: float = 2500
    memory_pct: Range = (23, 52)
    stalled_power: Range = (220 / 385, 260 / 385)
    stalled_clock: float = 1.24
    stalled_memory_pct: Range = (2, 7)
    power_limit_w: float | None = None
    tflops: float = 77
    noise: float = 0.03
    glitches: float = 0.02
    """The share of readings that are far off, and the share that are missing."""
    missing: tuple[str, ...] = ()
    bar: float = 16.8 / 77
    """The least healthy rate, as a share of `tflops`. A card without bf16 units has it above 1."""

    @property
    def least_tflops(self) -> float:
        return self.bar * self.tflops


@dataclass(frozen=True)
class Job:
    steps: int = 2000
    step_s: float = 9
    save_every: int = 250
    buckets: tuple[float, ...] = (1,)
    """Token counts, as multiples of the one that takes `step_s`."""
    stalls: tuple[int, ...] = ()
    """The steps in which one begins. 0 is the start."""
    slowdown: Range = (3, 13)
    duds: float = 0.5
    cures: float = 1
    """The share of good bursts that cure."""
    restarts_cure: bool = True
    load_s: float = 60
    save_s: float = 5
    burst_start_s: float = 8
    streams: bool = False
    measures_rate: bool = True


class SimulatedBurst:
    def __init__(self, machine: "Machine") -> None:
        self._machine, self.is_dud = machine, machine.random.random() < machine.job.duds
        self.computes_at = machine.t + machine.job.burst_start_s
        self.ends_at = self.computes_at + timing.BURST_S + 1
        self.is_alive, self._next_report = True, self.computes_at
        self.reports: list[Event] = []

    def advance(self) -> None:
        machine, best = self._machine, self._machine.model.tflops
        rate = best * machine.random.uniform(*((7 / 77, 11 / 77) if self.is_dud else (0.45, 1)))
        if machine.t >= self._next_report + 8 * 1.39 / rate:  # a report takes eight products at least
            self.reports.append({"t": machine.t, "tflops": rate, "least_tflops": machine.model.least_tflops})
            self._next_report = machine.t
        if machine.t >= self.ends_at:
            self.is_alive = False
            if not self.is_dud and machine.fault == "stall" and machine.random.random() < machine.job.cures:
                machine.fault = None

    def outcome(self) -> str | None:
        return None if self.is_alive else ""

    def kill(self) -> None:
        self.is_alive, self.ends_at = False, min(self.ends_at, self._machine.t)


class Machine:
    """Pessimistic where nothing is known: no step advances while any burst computes, and only a whole burst cures."""

    def __init__(self, model: Model, job: Job, seed: int, card: Card = RADEON, **settings: str) -> None:
        self.model, self.job, self.card, self.random, self.t = model, job, card, random.Random(seed), EPOCH
        self.events: list[Event] = []
        self.samples: list[Sample] = []
        self.bursts: list[SimulatedBurst] = []
        self.stalled_at: list[float] = []
        self.fault: str | None = None
        self.slowdown, self.step, self.restarts, self._computing = 1.0, 0, 0, False
        self.lost_s, self._slices = 0.0, 0
        self.watch = Watch(dataclasses.replace(Settings(), **settings), self._launch, self.events.append)
        self.watch.card = card

    def _launch(self) -> SimulatedBurst:
        self.bursts.append(burst := SimulatedBurst(self))
        return burst

    def said(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["event"] == kind]

    def tell(self, kind: str, **fields: object) -> None:
        self.watch.observe({"event": kind, "t": self.t, **fields})

    def begin(self, fault: str, slowdown: float) -> None:
        self.fault, self.slowdown = fault, slowdown

    def _stall(self) -> None:
        if self.fault != "stall":
            self.stalled_at.append(self.t)
            self.begin("stall", self.random.uniform(*self.job.slowdown))

    def work(self, seconds: float, on_gpu: bool = True) -> None:
        """Pass the time that takes, if it takes `seconds` on a healthy card."""
        self._computing = on_gpu
        while seconds > 0 and not (self.fault == "hang" and self.watch.order):
            speed = 1 / self.slowdown if self.fault and on_gpu else 1.0
            if self.bursts and (burst := self.bursts[-1]).is_alive:
                speed *= not (on_gpu and self.t >= burst.computes_at)
                burst.advance()
            self.lost_s += (1 - speed) / SLICES
            self.t, seconds, self._slices = self.t + 1 / SLICES, seconds - speed / SLICES, self._slices + 1
            if self._slices % SLICES == 0:
                self.samples.append(self.watch.tick(self.t, self.readings()))

    def readings(self) -> dict[str, float | None]:
        model, draw = self.model, self.random.uniform
        power, clock, load, memory = 1.0, 1.0, 100.0, draw(*model.memory_pct)
        temp, spill, other = 88.0, 150.0, draw(0, 8)
        burst = self.bursts[-1] if self.bursts and self.bursts[-1].is_alive else None
        burst = burst if burst and self.t >= burst.computes_at else None
        if burst and not burst.is_dud:
            other = 100
        elif not burst and (not self._computing or self.fault == "hang"):
            power, clock, load, memory, temp = 0.1, 0.1, draw(0, 15), draw(0, 2), 50
        elif burst or self.fault in ("stall", "spill"):
            power, clock, memory = draw(*model.stalled_power), model.stalled_clock, draw(*model.stalled_memory_pct)
            temp, spill = 75, spill + 2000 * (self.fault == "spill")
        elif self.fault == "thermal":
            power, clock, temp, memory = 0.72, 0.7, 109, memory * 0.7
        elif self.fault == "contention":
            other = draw(40, 70)
        exact = {"power_w": power * model.power_w, "clock_mhz": clock * model.clock_mhz, "load_pct": load}
        exact |= {"memory_load_pct": memory, "temp_c": temp, "spill_mib": spill, "other_pct": other}
        readings: dict[str, float | None] = {"power_limit_w": model.power_limit_w}
        for name, value in exact.items():
            luck = self.random.random()
            value *= draw(0, 1.5) if luck < model.glitches else self.random.gauss(1, model.noise)
            is_known = luck < 1 - model.glitches and name not in model.missing
            readings[name] = round(min(value, 100) if name.endswith("pct") else value) if is_known else None
        return readings

    def start(self) -> None:
        self.tell("worker")
        self.work(self.job.load_s, on_gpu=False)
        plan = {"storage": "qint4", "micro_batch": 1, "recompute": True, "parked": 0, "optimizer_in_ram": False}
        self.tell("plan", streamed=["a block"] * self.job.streams, **plan)
        if 0 in self.job.stalls and not self.stalled_at:
            self._stall()
        self._seen: list[float] = []
        self._rates, self._was_slow = 0, False
        self._measure_rate()
        self.tell("phase", phase="warmup")

    def _measure_rate(self) -> None:
        if self.job.measures_rate and self._rates < (30 if self._was_slow else 4):
            rate = self.model.tflops * (0.02 if self.fault == "stall" else 1)
            self._rates, self._was_slow = self._rates + 1, rate < self.model.least_tflops
            self.tell("rate", tflops=rate, least_tflops=self.model.least_tflops)
            self.work(0.25)

    def save(self) -> None:
        self.tell("phase", phase="save")
        self.work(self.job.save_s, on_gpu=False)
        self.work(4 / 3 * self.job.step_s)  # the held-out loss: four forward passes
        self.tell("phase", phase="train")
        self.tell("checkpoint", lora="a LoRA")

    def train(self, steps: int) -> "Machine":
        for _ in range(steps):
            size, began = self.random.choice(self.job.buckets), self.t
            seconds = self.job.step_s * size**1.3 * self.random.uniform(0.85, 1.15)
            self.step += 1
            if self.step in self.job.stalls:
                self.work(part := self.random.uniform(0, seconds))
                self._stall()
                seconds -= part
            self.work(seconds)
            if not self._seen:
                self.tell("phase", phase="train")
            is_timed = size in self._seen and len(self._seen) >= 2
            self._seen += [size] * (not is_timed)
            self.tell("step", step=self.step, step_s=self.t - began if is_timed else None, tokens=round(1536 * size))
            self._measure_rate()
            if self.watch.order:
                self._restart()
            elif self.step % self.job.save_every == 0:
                self.save()
        return self

    def _restart(self) -> None:
        began, lost_s = self.t, self.lost_s
        self.save()
        self.restarts += 1
        self.fault = None if self.job.restarts_cure else self.fault
        self.start()
        self.lost_s = lost_s + self.t - began

    def run(self) -> "Machine":
        self.start()
        return self.train(self.job.steps)

    @property
    def lost_share(self) -> float:
        return self.lost_s / (self.t - EPOCH)

    def delays(self) -> list[float]:
        """From each stall's beginning to the sample at which it was called."""
        called = [episode.called for episode in episodes_in(self.samples) if episode.kind == "stall"]
        return [min((t - began for t in called if t >= began), default=float("inf")) for began in self.stalled_at]
