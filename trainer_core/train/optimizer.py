"""The optimizer over the adapters, its learning rate at each step, and its state as tensors."""

import importlib.util
import json
import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..errors import UserError
from ..model.lora_buffers import LoRABuffers
from ..settings import Settings

MOMENTS = ("exp_avg", "exp_avg_sq")
CHUNK_SIZE = 2**22
"""AdamW sees the flat weights in chunks of this many elements. Moments in RAM visit the device one chunk at a time."""
PRODIGY_SLICE = 11
"""Prodigy judges its rate by one weight in so many, which halves its state."""
STATE_COPIES = {"adamw": 2, "adamw8bit": 0.51, "prodigy": 2 + 2 / PRODIGY_SLICE}
"""Each optimizer's state, in copies of the adapters."""
PACKAGES = {"adamw8bit": "bitsandbytes", "prodigy": "prodigyopt"}
FINAL_SHARE = 0.1
NUMBERS = "numbers"


def learning_rate(settings: Settings, step: int) -> float:
    """At a step counted from 1."""
    scaling = math.sqrt(settings.pictures_per_step) if settings.scale_learning_rate else 1
    rate = 1.0 if settings.optimizer == "prodigy" else settings.learning_rate * scaling
    if step <= settings.warmup_steps:
        return rate * step / settings.warmup_steps
    end = settings.schedule_steps or settings.steps
    done = min(1, (step - settings.warmup_steps) / max(1, end - settings.warmup_steps))
    fallen = {"constant": 0, "linear": done, "cosine": math.sin(math.pi / 2 * done) ** 2}[settings.lr_schedule]
    return rate * (1 - (1 - FINAL_SHARE) * fallen)


def require_optimizer(settings: Settings) -> None:
    if (package := PACKAGES.get(settings.optimizer)) and not importlib.util.find_spec(package):
        raise UserError(f"optimizer {settings.optimizer} needs a package. Run pip install {package}, or choose adamw.")


def _from_its_library(tensors: Iterable[Tensor], settings: Settings, fused: bool) -> torch.optim.Optimizer:
    made: torch.optim.Optimizer
    if settings.optimizer == "adamw8bit":
        from bitsandbytes.optim.adamw import AdamW8bit

        made = AdamW8bit(tensors, weight_decay=settings.weight_decay)
    elif settings.optimizer == "prodigy":
        from prodigyopt import Prodigy  # type: ignore[import-untyped]

        options = {
            "use_bias_correction": True,
            "safeguard_warmup": bool(settings.warmup_steps),
            "slice_p": PRODIGY_SLICE,
        }
        made = Prodigy(tensors, weight_decay=settings.weight_decay, **options)
    else:
        made = torch.optim.AdamW(tensors, weight_decay=settings.weight_decay, fused=fused)
    return made


class Optimizer:
    def __init__(self, tensors: Mapping[str, Tensor], settings: Settings) -> None:
        self.tensors = tensors
        self.buffers = LoRABuffers(tensors.values())
        self.in_ram = False
        self._settings = settings
        self._device = self.buffers.weights.device
        self._is_adamw = settings.optimizer == "adamw"
        self._chunks = [chunk.detach() for chunk in self.buffers.weights.split(CHUNK_SIZE)]
        for chunk, gradient in zip(self._chunks, self.buffers.gradients.split(CHUNK_SIZE), strict=True):
            chunk.grad = gradient
        # AdamW is elementwise, so chunks give the same result. The other optimizers depend on the tensors' sizes.
        fused = self._device.type in ("cuda", "cpu")
        self._inner = _from_its_library(self._chunks if self._is_adamw else list(tensors.values()), settings, fused)
        self._moments: dict[str, Tensor] = {}
        if self._is_adamw:
            # Made now, in RAM. AdamW would make them in its first step, where running out of memory cannot be undone.
            self._moments = {name: torch.zeros_like(self.buffers.weights, device="cpu") for name in MOMENTS}
            for chunk in self._chunks:
                self._inner.state[chunk] = {"step": torch.zeros((), device=self._device if fused else "cpu")}
            self._move_moments(torch.device("cpu"))

    def zero_grad(self) -> None:
        self.buffers.gradients.zero_()

    def clip_gradients(self, max_norm: float) -> Tensor:
        """Return the gradient's norm before clipping."""
        return torch.nn.utils.clip_grad_norm_(self._chunks, max_norm)

    def keep_in_ram(self, in_ram: bool) -> None:
        """Only AdamW can be stepped one chunk at a time, so only its moments move."""
        if self._is_adamw:
            self.in_ram = in_ram
            self._move_moments(torch.device("cpu") if in_ram else self._device)

    def _move_moments(self, device: torch.device) -> None:
        for name in MOMENTS:
            self._moments[name] = self._moments[name].to(device)
            for chunk, moment in zip(self._chunks, self._moments[name].split(CHUNK_SIZE), strict=True):
                self._inner.state[chunk][name] = moment

    def step(self, step: int) -> None:
        group = self._inner.param_groups[0]
        group["lr"] = learning_rate(self._settings, step)
        if not self.in_ram:
            self._inner.step()
            return
        for chunk in self._chunks:
            group["params"] = [chunk]
            state = self._inner.state[chunk]
            host_moments = {name: state[name] for name in MOMENTS}
            state.update({name: moment.to(self._device) for name, moment in host_moments.items()})
            self._inner.step()
            state.update({name: moment.copy_(state[name]) for name, moment in host_moments.items()})
        group["params"] = self._chunks

    def state(self) -> dict[str, Tensor]:
        """The adapters, beside each its own state, and as JSON whatever a library keeps in plain numbers."""
        state = dict(self.tensors)
        if self._is_adamw:
            moment_views = {name: self.buffers.split(moments) for name, moments in self._moments.items()}
            for index, key in enumerate(self.tensors):
                state[f"{key}.step"] = self._inner.state[self._chunks[0]]["step"]
                state |= {f"{key}.{name}": views[index] for name, views in moment_views.items()}
            return state
        numbers = {key: value for key, value in self._inner.param_groups[0].items() if isinstance(value, int | float)}
        for key, tensor in self.tensors.items():
            for field, value in self._inner.state[tensor].items():
                (state if isinstance(value, Tensor) else numbers)[f"{key}.{field}"] = value
        state[NUMBERS] = torch.frombuffer(bytearray(json.dumps(numbers).encode()), dtype=torch.uint8)
        return state

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor]) -> None:
        # In place: load_state_dict would bring every moment to the device.
        for key, tensor in (self.state() if self._is_adamw else self.tensors).items():
            tensor.copy_(state[key])
        if self._is_adamw:
            for chunk in self._chunks[1:]:
                self._inner.state[chunk]["step"].copy_(self._inner.state[self._chunks[0]]["step"])
            return
        numbers = json.loads(state[NUMBERS].numpy().tobytes())
        for name, value in {**state, **numbers}.items():
            key, _, field = name.rpartition(".")
            if key in self.tensors:
                self._inner.state[self.tensors[key]][field] = value if name in numbers else value.to(self._device)
            elif name in numbers:
                self._inner.param_groups[0][name] = value
