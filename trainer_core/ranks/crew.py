"""A team of ranks. Rank 0 runs the loop and alone writes files. The others compute each attempt that it orders.

So when one rank runs out of memory or fails, rank 0 picks the leaner way, as it would alone, and all take it.
"""

import dataclasses
import statistics
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn

import torch

from ..data.samples import Sample
from ..errors import TrainerError, first_line
from ..memory.estimate import Plan, Room
from ..model.by_hand import BY_HAND, FUSED
from ..model.regions import EAGER
from ..settings import Settings, settings_from
from ..train.acceleration import start_compiling
from ..train.batches import Batch
from ..train.feed import Feed
from ..train.learner import Learner, all_finite
from ..train.shortcuts import Shortcuts
from ..train.team import StepFigures, Team, by_picture, tokens_of
from ..weights.identity import hash_model
from ..weights.tensor_files import DTYPES, KINDS
from .gradients import GradientSum
from .link import Link

Report = dict[str, Any]


class Crew(Team):
    def __init__(self, link: Link, neighbours: int) -> None:
        """`neighbours` ranks share this machine's RAM."""
        self.link, self.rank, self.size, self._neighbours = link, link.rank, link.size, neighbours
        self._sum: GradientSum | None = None

    def brief(self, settings: Settings, samples: Sequence[Sample]) -> None:
        self.link.collect(None)  # other machines may still be filling their caches
        stored = [sample.stored() for sample in samples]
        model_hash = hash_model(Path(settings.model), settings.cache_path)
        self.link.tell([dataclasses.asdict(settings), stored, model_hash])

    def be_briefed(self) -> tuple[Settings, list[Sample], str]:
        """Rank 0's settings, its samples and its model's hash."""
        self.link.collect(None)
        values, stored, model_hash = self.link.tell()
        return settings_from(values), list(map(Sample.from_stored, stored)), model_hash

    def broadcast_names(self, names: list[str]) -> list[str]:
        return list(self.link.tell(names))

    def agree(self, room: Room, storages: Sequence[Sequence[str]]) -> tuple[Room, Sequence[Sequence[str]]]:
        """The least that any rank has, and rank 0's storages."""
        rooms = self.link.collect(vars(room) | {"ram": room.ram // self._neighbours})
        worst = {
            key: (max if key in ("shared", "float_bytes") else min)((each[key] for each in rooms), default=None)
            for key in vars(room)
        }
        worst, storages = self.link.tell([worst, storages])
        return Room(**worst), storages

    def step(self, learner: Learner, batches: Sequence[Batch], step: int) -> StepFigures:
        gradients = self._sum or self._begin(learner)
        reports: list[Report] = []

        def attempt() -> list[float]:
            self.link.tell({"step": step, "way": _way_of(learner)})
            reports[:] = self._compute(learner, gradients, batches)
            for rank, report in enumerate(reports):
                if failure := report.get("failure"):
                    raise (torch.OutOfMemoryError if report["memory"] else RuntimeError)(f"on rank {rank}, {failure}")
            return [*(loss for report in reports for loss in report["losses"]), learner.clip().item()]

        *losses, norm = figures = learner.with_fallbacks(attempt, all_finite)
        self.link.tell({"step": step, "is_sound": all_finite(figures)})
        learner.update(step, all_finite(figures))
        pictures = [picture for report in reports for picture in report["pictures"]]
        return StepFigures(statistics.fmean(losses), norm, sum(report["tokens"] for report in reports), pictures)

    def follow(self, learner: Learner, feed: Feed, pictures: int) -> NoReturn:
        """On every other rank. It ends by `Dismissed` or `RankLost`."""
        gradients, way = self._begin(learner), None
        while True:
            order = self.link.tell()
            if "way" not in order:
                learner.clip()
                learner.update(order["step"], order["is_sound"])
                continue
            learner.optimizer.zero_grad()
            if way != (way := order["way"]):
                _take(learner, way, pictures)
            self._compute(learner, gradients, feed.at(order["step"]))

    def _begin(self, learner: Learner) -> GradientSum:
        """Once all have loaded, rank 0 takes the leanest plan that any has had to, and hands out its state."""
        if plans := self.link.collect(dataclasses.asdict(learner.plan)):
            learner.follow(min(map(_plan_from, plans), key=lambda p: (-len(p.streamed), learner.planner.peak(p))))
        state = learner.optimizer.state()
        layout = self.link.tell({name: (KINDS[each.dtype], each.shape) for name, each in state.items()})
        if self.rank:
            empty = {name: torch.empty(shape, dtype=DTYPES[kind]) for name, (kind, shape) in layout.items()}
            learner.optimizer.restore({name: self.link.share(each) for name, each in empty.items()})
        else:
            for tensor in state.values():
                self.link.share(tensor.detach().cpu().contiguous())
        self._sum = GradientSum(learner.optimizer.buffers, self.link)
        return self._sum

    def _compute(self, learner: Learner, gradients: GradientSum, batches: Sequence[Batch]) -> list[Report]:
        """Leave the whole step's gradient in the adapters. Rank 0 gets every rank's report."""
        report: Report
        try:
            parts, losses = [part for batch in batches for part in batch.split(learner.plan.micro_batch)], []
            for part in parts:
                with gradients.sending() if part is parts[-1] else nullcontext():
                    losses.append(learner.backward([part]))
            values = torch.cat(losses).tolist() if losses else []
            report = {"losses": values, "pictures": by_picture(batches, values), "tokens": tokens_of(batches)}
        except TrainerError:
            raise
        except Exception as error:
            report = {"failure": first_line(error), "memory": isinstance(error, torch.OutOfMemoryError)}
            if not report["memory"]:
                traceback.print_exc()  # only its first line reaches rank 0
        if "failure" in report:
            learner.forget_attempt()
        gradients.send_the_rest()
        reports = self.link.collect(report, in_step=True)
        gradients.wait()
        return reports


def _plan_from(fields: dict[str, Any]) -> Plan:
    return dataclasses.replace(Plan(**fields), streamed=tuple(fields["streamed"]))


def _way_of(learner: Learner) -> dict[str, Any]:
    plan = dataclasses.asdict(learner.plan)
    return {"shortcuts": vars(learner.shortcuts), "plan": plan, "regions": learner.regions.name}


def _take(learner: Learner, way: dict[str, Any], pictures: int) -> None:
    learner.regions = {regions.name: regions for regions in (EAGER, FUSED)}.get(way["regions"], BY_HAND)
    learner.take(Shortcuts(**way["shortcuts"]))
    learner.follow(_plan_from(way["plan"]))
    if way["regions"] == "compiled":
        start_compiling(learner, pictures)
