"""What each rank does from joining the others to leaving them, whoever has started it."""

import dataclasses
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch

from ..errors import UserError
from ..runs import Run
from ..train.acceleration import choose_device, start_triton
from ..train.channel import Channel, Stopped
from ..train.feed import Feed
from ..train.setup import set_up
from ..weights.base import open_base
from ..weights.identity import hash_model
from .crew import Crew
from .link import Link


def devices_for(name: str, count: int) -> list[str]:
    """The named GPU and those after it. On the CPU, ranks are processes that share its cores."""
    if (first := choose_device(name, claim=False)).type != "cuda":
        return [name] * count
    if count > (found := torch.cuda.device_count()):
        raise UserError(
            f"{count} GPUs were asked for, but torch sees {found}. Ask for fewer: the run continues on any number. "
            "CUDA_VISIBLE_DEVICES and ComfyUI's --cuda-device hide the others."
        )
    return [f"cuda:{((first.index or 0) + index) % found}" for index in range(count)]


@contextmanager
def leading(link: Link) -> Iterator[None]:
    """However rank 0 ends, the others hear of it."""
    try:
        yield
    except BaseException as error:
        link.dismiss(well=isinstance(error, Stopped))
        raise
    link.dismiss(well=True)


class _Unheard(Channel):
    """Only rank 0 reports, and only rank 0 decides when to stop."""

    def __init__(self, link: Link, folder: Path) -> None:
        super().__init__(Run(folder), threading.Event(), lambda event: None)
        self._link = link

    def emit(self, kind: str, **fields: Any) -> None:
        pass

    def should_stop(self) -> bool:
        self._link.check()
        return False


def follow(crew: Crew, own: Mapping[str, Any]) -> NoReturn:
    """Compute for rank 0, with its settings but for our `own`. It ends by `Dismissed` or by an error."""
    settings, samples, model_hash = crew.be_briefed()
    settings = dataclasses.replace(settings, **own)
    base = open_base(Path(settings.model))
    if hash_model(base.path, settings.cache_path) != model_hash:
        raise UserError(f"{base.path} is not the model that rank 0 trains on. Copy that file to this machine.")
    learner = set_up(base, settings, samples, _Unheard(crew.link, settings.cache_path), team=crew)
    start_triton(learner)
    trained = [sample for sample in samples if not sample.held_out]
    crew.follow(learner, Feed(learner, trained, crew.rank, crew.size), sum(sample.repeats for sample in trained))
