"""Decide how the step is computed. A shortcut has to earn its place on the user's own model, card and data."""

import dataclasses
import functools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ..data.samples import Sample, entry_path
from ..model.by_hand import BY_HAND, FUSED
from ..weights.architecture import TEXT_ROWS, folded_rows
from .acceleration import describe_acceleration, device_name, eight_bit_products, start_compiling, start_triton
from .batches import Batch, drawn_level, training_batches
from .channel import Channel, Stopped
from .choices import Choice, Choices, crash_log, dies_at_one_step
from .crash_history import CUDA_GRAPHS, FUSED_BLOCKS, CrashHistory
from .learner import Learner
from .product_rate import is_healthy
from .schedule import Schedule
from .setup import announce_plan
from .shortcuts import EXACT, STAND_INS, Shortcuts
from .trial import Trial

TIMED_DEVICE = "cuda"
NORMALS = (0, -1.3, 1.3)
"""The median noise level that training draws, and those a tenth from either end."""
CHECKED_AFTER = {250 * 4**power for power in range(6)}
ALLOWED_S, ALLOWED_SHARE = 120, 0.03
FIRST_SHARE = 2 / 3
"""Of the time allowed. The rest is for the checks in mid-run."""
PUT_OFF_STEPS = 20
"""Time for the stall monitor to rescue a card that starts stalled."""


class Probe:
    def __init__(self, learner: Learner, samples: Sequence[Sample], channel: Channel) -> None:
        self._learner, self._samples, self._channel = learner, samples, channel
        self._choices, self._device, self._settings = Choices(channel.run), learner.model.device, learner.settings
        self._device_name, self._is_timed = device_name(self._device), self._device.type == TIMED_DEVICE
        self._following: Choice | None = None
        self._announced = learner.plan
        self._crash_history = CrashHistory(channel.run, self._device_name)
        learner.graphs.on_activity_change = functools.partial(self._crash_history.record_activity, CUDA_GRAPHS)
        learner.on_fused_check = functools.partial(self._crash_history.record_activity, FUSED_BLOCKS)

    def _start_acceleration(self) -> str:
        """Enable what has not crashed an earlier worker. Returns the problems, for the user."""
        learner = self._learner
        problems = start_triton(learner)
        if learner.regions is FUSED and self._crash_history.has_crashed_with(FUSED_BLOCKS):
            learner.regions = BY_HAND
            learner.take(learner.shortcuts)
            problems += " A worker crashed in the fused Triton blocks, so this run does not use them."
        if learner.graphs.is_enabled and self._crash_history.has_crashed_with(CUDA_GRAPHS):
            learner.graphs.is_enabled = False
            problems += " A worker crashed while it used CUDA graphs, so this run does not use them."
        return problems

    def before(self, step: int) -> None:
        """Call before each step, counted from 1. It may take minutes, and raises `Stopped` if asked to stop."""
        learner, following = self._learner, self._following
        problems = "" if following else self._start_acceleration()
        choice = self._choice_for(step)
        if choice is not following:
            self._following = choice
            learner.take(choice.shortcuts)
            message = " ".join([f"Arithmetic: {choice.shortcuts}.", *choice.findings])
            self._channel.emit("probe", step=choice.step, shortcuts=choice.shortcuts.names, message=message)
        if learner.plan != self._announced:  # also after running out of memory
            self._announced = learner.plan
            announce_plan(learner.planner, learner.plan, self._channel)
        if not following or (learner.compiled and following.shortcuts != choice.shortcuts):
            problems += start_compiling(learner, sum(sample.repeats for sample in self._samples))
        if not following:
            self._channel.note(describe_acceleration(learner) + problems)
            if learner.compiled and choice.step == step:
                self._check_compiler(step)

    def _check_compiler(self, step: int) -> None:
        trial = Trial(self._learner, self._batches(step), None, (), lambda shortcuts: None)
        if not trial.compiler_agrees():
            self._learner.regions = BY_HAND
            self._channel.note("Compiling failed, or changed the gradient, so training goes on without it.")

    def _choice_for(self, step: int) -> Choice:
        following, stored = self._following, self._choices.at(step)
        if self._settings.arithmetic == "exact":
            return following or Choice(step, EXACT, {}, [])
        if following and following.shortcuts != self._learner.shortcuts:
            return self._revise(following, step, self._learner.shortcuts, "A shortcut failed, and was dropped.")
        if not stored or not stored.conditions.items() <= self._conditions().items():
            return self._decide(step, None)
        is_exact = stored.shortcuts == EXACT
        if not following and not is_exact and dies_at_one_step(crash_log(self._channel.run), stored.t):
            return self._revise(stored, step, EXACT, "The worker crashed twice at one step, so shortcuts were dropped.")
        is_checked = step - 1 in CHECKED_AFTER and stored.step < step and not is_exact
        return self._decide(step, stored) if is_checked or stored.is_due(step) else stored

    def _conditions(self) -> dict[str, object]:
        settings = {"arithmetic": self._settings.arithmetic, "steps": self._settings.steps}
        return {"device": self._device_name, "triton": self._learner.has_triton, **settings}

    def _revise(self, choice: Choice, step: int, shortcuts: Shortcuts, reason: str) -> Choice:
        return self._choices.add(Choice(step, shortcuts, choice.conditions, [reason], choice.spent_s))

    def _decide(self, step: int, earlier: Choice | None) -> Choice:
        """Check the earlier choice, if there is one. Search if there is none, if it fails, or if it was left open."""
        started, conditions, (folds, products) = time.monotonic(), self._conditions(), self._candidates()
        lasting = {key: value for key, value in conditions.items() if key != "steps"}
        if not folds and not products:
            return self._choices.add(Choice(step, EXACT, lasting, ["No shortcut suits this model and device."]))
        before, spent_s = (earlier.shortcuts, earlier.spent_s) if earlier else (EXACT, 0)
        notes: list[str] = []
        again_at = earlier.again_at if earlier and not earlier.is_due(step) else None

        with self._trial(step, started, spent_s) as trial:
            weaker = (each for each in (before, before.without_last()) if each != EXACT)
            chosen = kept = next(filter(trial.still_holds, weaker), EXACT)
            if earlier and kept == before and not earlier.is_due(step):
                lasting = earlier.conditions
            elif not self._is_timed or is_healthy(self._device):
                found = _search(trial, folds, products)
                chosen = max(kept, found, key=_worth) if trial.ran_out else found
                # Planted adapters can be harder on a shortcut than trained ones are.
                again_at = step + PUT_OFF_STEPS if trial.found_one_too_far and not earlier else None
                lasting, notes = (conditions, ["The run is too short to try more."]) if trial.ran_out else (lasting, [])
            else:
                later = min((each + 1 for each in CHECKED_AFTER if each >= step), default=None)
                again_at, trial.is_timed = later if earlier else step + PUT_OFF_STEPS, False
                if earlier and kept == EXACT:  # it may always be this slow, and a fold is less work on any card
                    chosen = _search(trial, folds, [])
                notes = ["The card multiplies more slowly than it should, so nothing can be timed yet."]
        findings = [*[f"Checked at step {step - 1}."] * bool(earlier), *trial.report(), *notes]
        return self._choices.add(
            Choice(step, chosen, lasting, findings, spent_s + time.monotonic() - started, again_at)
        )

    def _candidates(self) -> tuple[list[int], list[str]]:
        """Sizes of fold, and kinds of product."""
        arithmetic, shortest = self._settings.arithmetic, self._learner.planner.work.captions[0]
        folds = [rows for rows in STAND_INS if arithmetic != "unfolded" and folded_rows(shortest, rows) < TEXT_ROWS]
        return folds, eight_bit_products(self._learner) if arithmetic != "bf16" else []

    @contextmanager
    def _trial(self, step: int, started: float, spent_s: float) -> Iterator[Trial]:
        channel, pictures, announced = self._channel, self._settings.steps * self._settings.pictures_per_step, {EXACT}

        def deadline(picture_s: float) -> float:
            allowed = max(ALLOWED_S, ALLOWED_SHARE * pictures * picture_s)
            return started + min(FIRST_SHARE * allowed, allowed - spent_s)

        def announce(shortcuts: Shortcuts) -> None:
            """If the worker dies, this event tells the next one what to avoid."""
            if channel.should_stop():
                raise Stopped
            if shortcuts not in announced:
                announced.add(shortcuts)
                channel.phase("probe", f"Trying {shortcuts}")
            self._crash_history.record_trial(next(reversed(shortcuts.names), None))

        # On the CPU a death is more likely a kill than a crash, and must not change what the run learns.
        crashed = self._crash_history.get_crashed_trials(1 if self._is_timed else 2)
        trial = Trial(self._learner, self._batches(step), deadline if self._is_timed else None, crashed, announce)
        with channel.interlude("probe", "Probing shortcuts"), trial.sitting():
            yield trial

    def _batches(self, step: int) -> list[Batch]:
        """The shortest caption is among them, since it has the most padding to fold."""
        settings, batches = self._settings, []
        texts = {key for sample in self._samples for key in sample.texts}
        text = min(sorted(texts), key=lambda key: entry_path(settings.cache_path, key).stat().st_size)
        its = next(sample for sample in self._samples if text in sample.texts)
        shortest = dataclasses.replace(its, text=text, other_texts=(), dropped_text="", regularisation=False)
        for index, normal in enumerate(NORMALS):
            schedule = Schedule(self._samples if index else [shortest], settings.batch_size, settings.seed)
            batch = max(training_batches(settings, schedule, step + index), key=lambda each: len(each.t))
            batch = next(batch.split(self._learner.plan.micro_batch))
            t = drawn_level(settings, torch.full_like(batch.t, normal), batch.latents[0, 0].numel())
            batches.append(self._learner.prepared(dataclasses.replace(batch, t=t)))
        return batches


def _search(trial: Trial, folds: Sequence[int], products: Sequence[str]) -> Shortcuts:
    """First the smallest fold that is close enough, then 8-bit products on top of it."""
    fold = trial.fastest(EXACT, trial.first_close(Shortcuts(stand_ins=rows) for rows in folds))
    # The errors add up, and products that need a larger fold gain more than that fold loses.
    bases = [rows for rows in folds if rows >= fold.stand_ins] if fold.stand_ins else [0]
    close = [trial.first_close(Shortcuts(name, rows) for rows in bases) for name in products]
    return trial.fastest(fold, [shortcuts for found in close for shortcuts in found])


def _worth(shortcuts: Shortcuts) -> tuple[bool, bool]:
    return shortcuts.eight_bit, bool(shortcuts.stand_ins)
