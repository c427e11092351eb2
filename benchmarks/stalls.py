"""The stall monitor against simulated cards: python -m benchmarks.stalls [SEEDS]

The thresholds were set from the first card's published figures. The others differ from it on purpose, and the last
row draws a new card and job for each seed.
"""

import dataclasses
import random
import statistics
import sys
from collections.abc import Callable

from .simulated_card import Job, Machine, Model

DAY_S = 86400
PUBLISHED = Job(stalls=(0, 251, 501, 751, 1100, 1251, 1501, 1751))
"""Eight stalls: at the start, right after saves, and one out of nowhere."""


def drawn(seed: int) -> tuple[Model, Job]:
    draw = random.Random(seed).uniform
    power, memory, low = draw(120, 600), draw(18, 60), draw(0.45, 0.7)
    model = Model(power, draw(1400, 3000), (memory, memory * 1.6), (low, low + 0.07), draw(1, 1.3), (0, draw(4, 10)))
    model = dataclasses.replace(model, tflops=draw(40, 200), noise=draw(0.02, 0.06), glitches=draw(0, 0.05))
    return model, dataclasses.replace(PUBLISHED, step_s=draw(4, 20), buckets=(1, 0.9, 0.6, draw(1, 1.8)))


def case(model: Model, **changes: object) -> Callable[[int], tuple[Model, Job]]:
    return lambda seed: (model, dataclasses.replace(PUBLISHED, **changes))


CASES = {
    "RX 7900 XTX as published, 9 s steps": case(Model()),
    "the same, with no stall near a save, so that every preventive burst runs too": case(
        Model(), stalls=(0, 150, 400, 650, 900, 1150, 1400, 1650)
    ),
    "the same, but one good burst in four does not cure": case(Model(), cures=0.75),
    "the same with three times the noise": case(Model(noise=0.09, glitches=0.06)),
    "the same with no memory-activity sensor": case(Model(missing=("memory_load_pct",))),
    "a 190 W card, 25 s steps": case(Model(190, 2200, (30, 60), (0.62, 0.76), 1.1, (3, 10), tflops=35), step_s=25),
    "a 300 W card, 3 s steps": case(Model(300, 2900, (18, 35), (0.5, 0.6), 1.12, (1, 5), tflops=130), step_s=3),
    "cards and buckets drawn at random, 4 to 20 s steps": drawn,
}


def healthy_day(model: Model, job: Job, seed: int) -> Machine:
    machine = Machine(model, dataclasses.replace(job, stalls=()), seed)
    machine.start()
    while len(machine.samples) < DAY_S:
        machine.train(10)
    return machine


def main(seeds: int) -> None:
    print(
        "| case | stall called after, median and worst | time lost, mean and worst | healthy days: bursts, verdicts |"
    )
    print("|---|---|---|---|")
    for name, make in CASES.items():
        delays, lost, bursts, verdicts = [], [], 0, 0
        for seed in range(seeds):
            run = Machine(*make(seed), seed).run()
            delays, lost = delays + run.delays(), [*lost, run.lost_share]
        for seed in range(days := max(1, seeds // 10)):
            day = healthy_day(*make(seed), seed)
            bursts, verdicts = bursts + len(day.bursts), verdicts + len(day.said("verdict"))
        called = f"{statistics.median(delays):.0f} s, {max(delays):.0f} s"
        print(f"| {name} | {called} | {statistics.fmean(lost):.1%}, {max(lost):.1%} | {days}: {bursts}, {verdicts} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
