"""The stall monitor inside ComfyUI: which watchdog a render reports to, and the wrappers that do the reporting."""

import dataclasses
import functools
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import comfy.model_management
import comfy.sampler_helpers
from comfy.patcher_extension import WrappersMP
from comfy_api.latest import io

from ..trainer_core.errors import TrainerError
from ..trainer_core.events import Event, describe, new_event
from ..trainer_core.memory.room import reserved_vram
from ..trainer_core.monitor.card import burst_room
from ..trainer_core.monitor.watchdog import Watchdog
from ..trainer_core.runs import Run
from ..trainer_core.settings import Settings
from ..trainer_core.train.watched import card_of
from .folders import cache_folder
from .host import Status
from .sockets import MonitorSocket

KEY = "flux2_trainer.monitor"


@dataclass(frozen=True)
class Monitor:
    """A Stall Monitor node's choices, or the defaults."""

    choices: Mapping[str, Any] = field(default_factory=dict)
    show: Callable[[Event], None] = lambda event: None
    """Puts a verdict or a burst on that node."""

    def settings(self) -> Settings:
        return Settings(cache_dir=str(cache_folder()), **self.choices)


@dataclass(frozen=True)
class Post:
    """Where one of our nodes wants its renders reported."""

    watchdog: Watchdog | None
    monitor: Monitor | None
    on_event: Callable[[Event], None]
    may_skip: bool = False


_posts = [Post(None, None, lambda event: logging.warning("FLUX.2 trainer: %s", describe(event)))]
"""ComfyUI runs one node at a time. The last is that node's, and the first is for any other sampler."""


def monitor_input() -> io.Input:
    tooltip = "From FLUX.2 Stall Monitor. Without one, its defaults apply."
    return MonitorSocket.Input("monitor", optional=True, tooltip=tooltip)


@functools.cache
def shared_watchdog() -> Watchdog:
    """For renders outside any run. It remembers their usual speed from one queue to the next."""
    return Watchdog(Monitor().settings())


@contextmanager
def _posted(post: Post) -> Iterator[None]:
    _posts.append(post)
    try:
        yield
    finally:
        _posts.pop()


@contextmanager
def watching_run(
    run: Run, settings: Settings, monitor: Monitor | None, on_event: Callable[[Event], None], may_skip: bool = False
) -> Iterator[Watchdog]:
    """One watchdog for a run's workers and renders, which logs into its folder."""
    shared_watchdog().close()  # with any burst that an earlier render has left running
    with closing(Watchdog(settings, run, on_event)) as watchdog, _posted(Post(watchdog, monitor, on_event, may_skip)):
        yield watchdog


@contextmanager
def watching_renders(monitor: Monitor | None, status: Status, run: Run | None = None) -> Iterator[None]:
    """For a node that only renders. What the monitor says stays under the node's progress."""

    def on_event(event: Event) -> None:
        _posts[0].on_event(event)
        status.notify(describe(event))

    settings = (monitor or Monitor()).settings()
    with watching_run(run, settings, monitor, on_event) if run else _posted(Post(None, monitor, on_event)):
        yield


def watched(model: Any, monitor: Monitor | None = None) -> Any:
    """A clone that any sampler reports from. Without a `monitor`, it keeps the one that it may have come through."""
    if not monitor and model.get_wrappers(WrappersMP.SAMPLER_SAMPLE, KEY):
        return model
    model = model.clone()
    for kind, wrapper in (WrappersMP.PREPARE_SAMPLING, _leave_room), (WrappersMP.SAMPLER_SAMPLE, _report):
        model.remove_wrappers_with_key(kind, KEY)
        model.add_wrapper_with_key(kind, KEY, functools.partial(wrapper, monitor))
    return model


def _monitor(of_model: Monitor | None) -> Monitor:
    return _posts[-1].monitor or of_model or Monitor()


def _leave_room(monitor: Monitor | None, load: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    """ComfyUI fills the card up to this reserve as it loads."""
    room = burst_room(card_of(model.load_device), _monitor(monitor).settings())
    comfy.model_management.EXTRA_RESERVED_VRAM += room
    try:
        return load(model, *arguments, **options)
    finally:
        comfy.model_management.EXTRA_RESERVED_VRAM -= room


def _report(
    of_model: Monitor | None,
    sample: Any,
    guider: Any,
    sigmas: Any,
    extra: Any,
    callback: Any,
    noise: Any,
    *rest: Any,
    **options: Any,
) -> Any:
    post, monitor, device = _posts[-1], _monitor(of_model), guider.model_patcher.load_device
    watchdog, tokens, stepped_at = post.watchdog or shared_watchdog(), noise.numel() // noise.shape[1], None

    def tell(event: Event) -> None:
        (post if post in _posts else _posts[0]).on_event(event)  # a burst may outlast the node that rendered
        monitor.show(event)

    def on_step(index: int, *more: Any, **named: Any) -> None:
        nonlocal stepped_at
        now = time.perf_counter()
        step_s, stepped_at = stepped_at and now - stepped_at, now  # the first step loads and compiles
        watchdog.observe(
            new_event("step", step=index + 1, step_s=step_s, tokens=tokens, vram_bytes=reserved_vram(device))
        )
        if post.may_skip and watchdog.order:
            raise TrainerError("It was skipped, since the GPU was too slow and nothing helped.")
        if callback:
            callback(index, *more, **named)

    run_settings = watchdog.watch.settings
    with watchdog.guarded():
        watchdog.watch.settings, watchdog.on_event = monitor.settings(), tell
        work, streams = _work(guider, sample.class_obj, noise), _streams(guider.model_patcher)
        watchdog.observe(new_event("sampler", work=work, tokens=tokens, streams=streams))
        watchdog.observe(new_event("device", card=dataclasses.asdict(card_of(device)), pid=os.getpid()))
    try:
        return sample(guider, sigmas, extra, on_step, noise, *rest, **options)
    finally:
        watchdog.observe(new_event("end"))
        if post.watchdog:
            watchdog.watch.settings = run_settings


def _work(guider: Any, sampler: Any, noise: Any) -> str:
    """Renders that agree in this should take as long a step."""
    model, function = guider.model_patcher, getattr(sampler, "sampler_function", sampler)
    size = comfy.sampler_helpers.estimate_memory(model, noise.shape, guider.conds)  # it counts reference pictures
    conditions = {name: ["control" in each for each in conds] for name, conds in guider.conds.items()}
    patches = bool(model.patches), sorted(model.wrappers), sorted(model.model_options["transformer_options"])
    return repr([model.model_size(), size, conditions, guider.cfg == 1, patches, getattr(function, "__name__", "")])


def _streams(model: Any) -> bool:
    """Whether some weights stay in RAM. A dynamic model loads as it goes, so there only its size can tell."""
    if model.is_dynamic():
        return bool(model.model_size() > 0.8 * comfy.model_management.get_total_memory(model.load_device))
    return bool(model.model.model_lowvram)
