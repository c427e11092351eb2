"""A checkpoint's two files: the exact state for resuming, and a LoRA for people. Only states are ever deleted."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import Tensor

from ..errors import TrainerError, UserError
from ..files import DiskFull, sync_folder
from ..manifest import STEP_KEY, get_identity_metadata
from ..model.adapters import build_frozen_tensors, to_lora, trained_tensors
from ..model.linear import Adapter
from ..runs import Run
from ..weights.formats import QUANTO
from ..weights.header import read_header
from ..weights.lora_metadata import lora_metadata
from ..weights.tensor_files import load_tensors, save_tensors, with_checksum
from .learner import Learner

STATE_VERSION = 1
STATES_KEPT = 2
STORAGE_KEY = "flux2_trainer.storage"


def state_of(learner: Learner) -> dict[str, Tensor]:
    return learner.optimizer.state() | learner.average.state


def write_state(run: Run, step: int, state: Mapping[str, Tensor], storage: str, prunes: bool) -> None:
    if not all(tensor.sum().isfinite() for tensor in state.values() if tensor.is_floating_point()):
        raise TrainerError(f"The weights of step {step} are not finite, so they were not saved. Lower learning_rate.")
    about = {"flux2_trainer.format_version": str(STATE_VERSION), STEP_KEY: str(step), STORAGE_KEY: storage}
    metadata = with_checksum(state, about | get_identity_metadata(run.definition()))
    with _durably(path := run.state_path(step)):
        try:
            save_tensors(path, state, metadata)
        except DiskFull:
            if not prunes or len(run.state_steps()) < STATES_KEPT:
                raise
            _keep_states(run, 1)  # the older one takes just the room that this one needs
            save_tensors(path, state, metadata)
    if prunes:
        _keep_states(run, STATES_KEPT)


def write_lora(run: Run, learner: Learner, step: int, state: Mapping[str, Tensor]) -> Path:
    """From a copy of the state, so the learner may be stepping meanwhile."""
    prefix, lora = "average." * bool(learner.average.state), dict[str, Tensor]()
    for layer, adapter in learner.shown.adapters.items():  # one by one, or all would be copied in float32
        down, up, *mix = (state[prefix + key] for key in trained_tensors({layer: adapter}))
        lora |= to_lora({layer: Adapter(down, up, adapter.scale, *mix)})
    lora |= build_frozen_tensors(learner.planner.work.adapted)
    metadata = lora_metadata(learner.settings, learner.model.architecture, step, lora)
    metadata |= get_identity_metadata(run.definition())
    with _durably(path := run.lora_path(learner.settings.name, step)):
        save_tensors(path, lora, metadata)
    return path


@contextmanager
def _durably(path: Path) -> Iterator[None]:
    """The file outlasts a power cut once this is left."""
    try:
        yield
    except DiskFull:
        raise
    except OSError as error:
        raise UserError(f"{path} could not be written: {error.strerror}. Check the drive, and run again.") from error
    sync_folder(path.parent)


def _keep_states(run: Run, count: int) -> None:
    for old in run.state_steps()[:-count]:
        with suppress(PermissionError):  # held open by another program; it goes at the next save
            run.state_path(old).unlink()


def restore_checkpoint(run: Run, learner: Learner) -> int:
    """Load the newest whole state, and return its step."""
    steps = run.state_steps()
    for step in reversed(steps):
        try:
            state = load_tensors(run.state_path(step))
            learner.optimizer.restore(state)
            learner.average.restore(state)
        except (UserError, KeyError):  # a name may be damaged in a state that has no checksum
            continue
        for later in steps[steps.index(step) + 1 :]:
            learner.note(f"The checkpoint of step {later} is damaged, so the run goes back to step {step}.")
            run.state_path(later).unlink()
        return step
    if steps:
        raise UserError(
            f"{run.state_path(steps[-1])} is damaged, and no earlier state is whole. Restore it, or give the run "
            "another name, with its last LoRA as start_lora."
        )
    return 0


def stored_quantization(run: Run) -> str | None:
    """How the base model was stored when the run's last state was made."""
    for step in reversed(run.state_steps()):
        with suppress(UserError):
            if (storage := read_header(run.state_path(step)).metadata.get(STORAGE_KEY)) in ("none", *QUANTO):
                return storage
    return None
