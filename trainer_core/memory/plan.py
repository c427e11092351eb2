"""Choose the fastest way of training that fits, before anything is loaded."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..weights.architecture import PIXELS_PER_TOKEN, Architecture
from ..weights.stored import StoredWeight
from .estimate import GIB, Footprint, Plan, Room, Workload, estimate

SLACK = 0.015
"""Of the cap, left for library workspaces and the allocator's rounding."""
SLACK_FOR_MORE_BITS = 0.03
"""A run keeps its storage for good, so a larger one is taken only with this much to spare."""
SLACK_FOR_SPEED = 0.03
"""An allocator that is pressed against its cap frees and asks again, which costs more than holding saves."""
LEANER = 0.94
"""After running out of memory, the next plan's peak is at most this share of the last one's."""


def streaming_order(architecture: Architecture) -> list[str]:
    """Single blocks first, as they need smaller buffers. Any first few are spread evenly, so their copies hide."""

    def spread(blocks: list[str]) -> list[str]:
        return [block for _, block in sorted((f"{index:08b}"[::-1], block) for index, block in enumerate(blocks))]

    blocks = architecture.blocks()
    return spread(blocks[architecture.doubles :]) + spread(blocks[: architecture.doubles])


@dataclass(frozen=True)
class Planner:
    work: Workload
    room: Room
    storages: Sequence[str]
    """The most exact first."""
    stored_as: Callable[[str], Mapping[str, StoredWeight]]
    style: str = "auto"
    _footprints: dict[str, Footprint] = dataclasses.field(default_factory=dict)

    def peak(self, plan: Plan) -> tuple[int, int]:
        return estimate(plan, self.work, self._get_footprint(plan.storage), self.room)

    def _get_footprint(self, storage: str) -> Footprint:
        if storage not in self._footprints:
            weights = self.stored_as(storage)
            self._footprints[storage] = Footprint.of(self.work.architecture, weights, self.room.float_bytes)
        return self._footprints[storage]

    def _can_cache_weights(self, storage: str) -> bool:
        footprint = self._get_footprint(storage)
        return footprint.get_weight_cache_bytes(len(footprint.blocks), self.work.eight_bit) > 0

    def fits(self, plan: Plan) -> bool:
        on_device, in_ram = self.peak(plan)
        slack = SLACK_FOR_SPEED if plan.held or plan.unpack_once or plan.cached_weight_block_count else SLACK
        slack = slack if plan.storage == self.storages[-1] else SLACK_FOR_MORE_BITS
        return on_device <= (1 - slack) * self.room.vram and in_ram + on_device * self.room.shared <= self.room.ram

    def _resident(self, storage: str) -> Iterator[Plan]:
        """From the fastest to the leanest."""
        if self.style != "lean":
            batch = self.work.batch_size
            sizes = sorted({math.ceil(batch / parts) for parts in range(1, batch + 1)}, reverse=True)
            holdable = len(self.work.architecture.blocks()) if self.style == "auto" else 0
            # A byte spent on activations saves more time than one spent on weights, so weights get what is left.
            cacheable = holdable if self._can_cache_weights(storage) else 0
            for size in sizes if self.style == "auto" else ():
                for count in range(cacheable, -1, -1):
                    yield Plan(storage, size, recompute=False, cached_weight_block_count=count)
            for size in sizes:
                for held in range(holdable, -1, -1):
                    yield Plan(storage, size, held=held, unpack_once=not self.work.eight_bit)
                yield Plan(storage, size)
        else:
            yield Plan(storage, 1, optimizer_in_ram=self.work.has_adamw)

    def _with_ram(self, storage: str) -> Iterator[Plan]:
        """First whatever keeps the frozen blocks on the card, then streaming."""
        order = streaming_order(self.work.architecture)
        # Parked inputs are copied while other blocks compute. The optimizer's moments are not.
        movable = self.work.has_adamw
        for in_ram in sorted({movable and self.style == "lean", movable}):
            yield from (Plan(storage, 1, optimizer_in_ram=in_ram, parked=count) for count in range(2, len(order) + 1))
        # Each part of a batch streams the blocks again, so a whole batch is worth a few more of them.
        parts = {1, 1 if self.style == "lean" else self.work.batch_size}
        for size, count in sorted(
            ((size, count) for size in parts for count in range(1, len(order) + 1)),
            key=lambda pair: pair[1] / pair[0],
        ):
            yield Plan(storage, size, streamed=tuple(order[:count]), optimizer_in_ram=movable and self.style == "lean")
        yield Plan(storage, 1, optimizer_in_ram=movable, parked=len(order), streamed=tuple(order))

    def candidates(self) -> Iterator[Plan]:
        """The most exact storage that stays on the card wins. Only the smallest ever leans on RAM."""
        for storage in self.storages:
            yield from self._resident(storage)
        yield from self._with_ram(self.storages[-1])

    def choose(self) -> Plan | None:
        return next(filter(self.fits, self.candidates()), None)

    def with_shortcuts(self, plan: Plan, **workload_changes: Any) -> tuple["Planner", Plan]:
        """The planner for the changed workload, and its best plan for a model that was loaded by `plan`."""
        work = dataclasses.replace(self.work, **workload_changes)
        planner = dataclasses.replace(self, work=work, storages=[plan.storage])
        chosen = None if plan.streamed else planner.choose()
        return planner, chosen if chosen and not chosen.streamed else plan

    def leaner(self, plan: Plan) -> Plan | None:
        """What to try when `plan` has run out of memory after all. Streaming comes last, and is never undone."""
        peak = self.peak(plan)[0]
        planner = dataclasses.replace(self, room=dataclasses.replace(self.room, vram=peak), storages=[plan.storage])
        smaller = [
            each
            for each in filter(planner.fits, planner.candidates())
            if len(each.streamed) >= len(plan.streamed) and each.micro_batch <= plan.micro_batch
        ]
        options = [each for each in smaller if not each.streamed] or smaller
        enough = (each for each in options if self.peak(each)[0] <= LEANER * peak)
        return next(enough, min(options, key=self.peak, default=None))

    def describe(self, plan: Plan) -> str:
        (on_device, in_ram), batch = self.peak(plan), self.work.batch_size
        parts = ["the weights as they are" if plan.storage == "none" else plan.storage]
        blocks = len(self.work.architecture.blocks())
        parts += ["recomputing" if plan.recompute else "no recomputing"]
        parts += [f"the products of {plan.held} of {blocks} blocks held"] * bool(plan.held)
        if plan.cached_weight_block_count:
            parts.append(f"the weights of {plan.cached_weight_block_count} of {blocks} blocks cached for the matmuls")
        parts += [f"batch {batch} taken {plan.micro_batch} at a time"] * (plan.micro_batch < batch)
        parts += ["the optimizer in RAM"] * plan.optimizer_in_ram
        parts += [f"the inputs of {plan.parked} blocks in RAM"] * bool(plan.parked)
        parts += [f"{len(plan.streamed)} of {blocks} blocks streamed from RAM"] * bool(plan.streamed)
        peak = f"Peak {on_device / GIB:.1f} of {self.room.vram / GIB:.1f} GiB, and {in_ram / GIB:.1f} GiB of RAM."
        return f"Plan: {', '.join(parts)}. {peak}"

    def nearest(self, all_storages: Sequence[str]) -> list[str]:
        """Settings that would fit, each changing as little as it can."""

        def works(**changes: Any) -> bool:
            return bool(dataclasses.replace(self, work=dataclasses.replace(self.work, **changes)).choose())

        side = int(math.sqrt(self.work.image_tokens) * PIXELS_PER_TOKEN) // 32 * 32
        sides = [size for size in (1536, 1280, 1024, 896, 768, 640, 512, 448, 384, 320, 256) if size < side]
        ranks = [rank for rank in (128, 64, 32, 16, 8, 4) if rank < self.work.rank]
        options = [
            (
                f"quantization {storage}"
                for storage in all_storages
                if dataclasses.replace(self, storages=[storage]).choose()
            ),
            (f"resolution {size}" for size in sides if works(image_tokens=(size // PIXELS_PER_TOKEN) ** 2)),
            (f"rank {rank}" for rank in ranks if works(rank=rank)),
        ]
        both = (
            f"resolution {size} with rank {rank}"
            for size in sides
            for rank in ranks
            if works(image_tokens=(size // PIXELS_PER_TOKEN) ** 2, rank=rank)
        )
        return [found for option in options if (found := next(option, None))] or list(itertools.islice(both, 1))

    def refusal(self, all_storages: Sequence[str]) -> str:
        peaks = [self.peak(plan) for plan in self.candidates()]
        have = f"{self.room.vram / GIB:.1f} GiB of GPU memory and {self.room.ram / GIB:.1f} GiB of RAM"
        cause = f"It needs {min(peaks)[0] / GIB:.1f} GiB on the GPU at the least"
        if fitting := [ram + gpu * self.room.shared for gpu, ram in peaks if gpu <= (1 - SLACK) * self.room.vram]:
            cause = f"With that GPU it needs {min(fitting) / GIB:.1f} GiB of RAM"
        fixes = ", or ".join(self.nearest(all_storages))
        fix = f"It would fit with {fixes}" if fixes else "Close other programs, or train a smaller GGUF or klein"
        return f"This run does not fit {have}. {cause}. {fix}."
