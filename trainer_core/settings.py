"""Every setting, declared once. The widget, the flag, the TOML key and the row in the docs all come from here."""

import dataclasses
import difflib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import UserError
from .specs import Spec, checked, setting
from .weights.formats import QUANTO
from .weights.selection import ALL, parse_blocks, parse_layers

TOY = "toy"
SOCKET = "socket:"
WINDOWS_DEVICES = re.compile(r"(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[\d¹²³]) *(\..*)?", re.IGNORECASE)
MAX_REPEATS, MAX_DATASETS = 1000, 256
INHERITED = ("trigger", "resolution", "extra_resolutions", "held_out")
"""What a further dataset takes from the first, unless it says otherwise."""
DATASET_OPTIONS = (
    *("repeats", "extra_resolutions", "regularisation", "masks", "references", "held_out_names"),
    *("default_caption", "caption_lines", "caption_extension", "plain_folder"),
)
DATASET_KEYS = ("dataset", "trigger", "resolution", "held_out", *DATASET_OPTIONS, "image_directory")


@dataclass(frozen=True)
class Settings:
    dataset: str = setting(
        "",
        "The folder of pictures and their .txt captions, or a JSONL or CSV file that lists them.",
        by_content=True,
        is_path=True,
    )
    trigger: str = setting(
        "",
        "The word that calls up what you teach. It replaces [trigger], or goes in front of captions that lack it.",
        by_content=True,
    )
    resolution: int = setting(
        512,
        "Pictures keep their shape and are scaled down to the area of a square of this side.",
        by_content=True,
        between=(64, 2048),
        multiple_of=32,
    )
    held_out: int = setting(
        1,
        "Pictures kept out of training to measure the loss on, but never more than one in four.",
        by_content=True,
        between=(0, 64),
        advanced=True,
    )
    repeats: int = setting(
        1, "How often each picture is seen, against those of other datasets.", by_content=True, between=(1, MAX_REPEATS)
    )
    extra_resolutions: str = setting(
        "", "Further resolutions that each picture is also trained at, such as: 768, 1024.", by_content=True
    )
    regularisation: bool = setting(
        False, "These pictures show what should stay as it is. They get no trigger.", by_content=True
    )
    masks: str = setting(
        "",
        "A folder of masks, named as the pictures are. White is learnt, black is not.",
        by_content=True,
        is_path=True,
    )
    references: str = setting(
        "",
        "For edits: folders of the pictures to start from, one a line. a.jpg takes a.png, or a_0.png, a_1.png...",
        by_content=True,
        is_path=True,
        multiline=True,
    )
    held_out_names: str = setting(
        "", "The pictures to hold out, by name, with commas between. They replace held_out's choice.", by_content=True
    )
    default_caption: str = setting("", "The caption of pictures that have none.", by_content=True)
    caption_lines: bool = setting(
        False, "Each line of a caption is an alternative, and a step takes one of them.", by_content=True
    )
    caption_extension: str = setting(
        "", "Read captions only from files that end like this. Empty takes .txt, or else .caption.", by_content=True
    )
    plain_folder: bool = setting(
        False,
        "Give no meaning to folder names such as 10_name, to metadata files or to -masklabel.",
        by_content=True,
    )
    image_directory: str = setting(
        "",
        "If dataset is a table: the directory at which its relative paths start. Empty takes the table's own.",
        by_content=True,
        is_path=True,
    )
    dataset_version: int = setting(
        2,
        "The rules by which images and captions are read. A run keeps the version that it began with.",
        by_content=True,
        between=(1, 2),
    )
    more_datasets: tuple[dict[str, Any], ...] = dataclasses.field(default=(), hash=False)
    """Tables of the settings above. In run.toml each is a [[more_datasets]]."""

    model: str = setting(
        "",
        "FLUX.2 dev or klein base: the file that you render with, or a diffusers folder.",
        by_content=True,
        is_path=True,
    )
    quantization: str = setting(
        "auto",
        "How the model is stored for training. auto takes the most exact that fits the card. A GGUF trains as it is.",
        by_content=True,
        choices=("auto", "none", *QUANTO),
    )
    text_encoder: str = setting(
        "",
        "Mistral Small for dev, Qwen3 8B for klein 9B, Qwen3 4B for klein 4B.",
        by_content=True,
        is_path=True,
    )
    vae: str = setting("", "The FLUX.2 VAE.", by_content=True, is_path=True)
    preview_prompts: str = setting(
        "",
        "Prompts to try the LoRA on, one a line. They are cached with the captions, so they need no encoder later.",
        defines_run=False,
        multiline=True,
    )
    cache_dir: str = setting(
        "~/.cache/flux2-trainer",
        "Where embeddings, latents and quantized models are kept.",
        defines_run=False,
        is_path=True,
    )

    name: str = setting("my_lora", "Names the run's folder and its LoRA files.")
    steps: int = setting(2000, "The step to train to. Raise it to continue.", defines_run=False, between=(1, 999_999))
    save_every: int = setting(250, "Steps between checkpoints.", defines_run=False, between=(1, 999_999))
    learning_rate: float = setting(1e-4, "The learning rate. Prodigy finds its own.", between=(1e-8, 1))
    rank: int = setting(16, "The LoRA's rank: its capacity and its file size.", between=(1, 512))
    batch_size: int = setting(1, "Pictures in a step, on each GPU.", between=(1, 256))
    alpha: float = setting(
        0.0, "The LoRA is scaled by alpha / rank. 0 takes the rank as alpha.", between=(0, 1024), advanced=True
    )
    seed: int = setting(
        0, "Decides the starting weights, the order of pictures and the noise.", between=(0, 2**32 - 1), advanced=True
    )
    weight_decay: float = setting(0.01, "The optimizer's weight decay.", between=(0, 1), advanced=True)
    max_grad_norm: float = setting(1.0, "Gradients are clipped to this norm.", between=(0.001, 1000), advanced=True)
    guidance: float = setting(
        1.0, "The guidance that dev is trained at. klein has none.", between=(0, 20), advanced=True
    )

    caption_dropout: float = setting(
        0.0, "The share of steps in which a picture's caption is cut down to the trigger.", between=(0, 1)
    )
    flip: bool = setting(False, "Mirror each picture half of the time, with its mask and references.")
    preserve_class: str = setting(
        "",
        "A class such as woman. With it in place of the trigger, the LoRA is held to the base model's output. "
        "A step then takes over twice as long.",
        by_content=True,
    )
    preservation_weight: float = setting(1.0, "How firmly preserve_class holds.", between=(0.001, 1000))
    regularisation_weight: float = setting(
        1.0, "What a regularisation picture counts beside a training picture.", between=(0.001, 1000)
    )
    optimizer: str = setting(
        "adamw",
        "adamw8bit keeps its moments in a quarter of the memory, and needs the bitsandbytes package. "
        "prodigy finds its own learning rate.",
        choices=("adamw", "adamw8bit", "prodigy"),
    )
    warmup_steps: int = setting(0, "The learning rate rises from zero over so many steps.", between=(0, 999_999))
    lr_schedule: str = setting(
        "constant",
        "How the learning rate falls to a tenth after the warm-up.",
        choices=("constant", "cosine", "linear"),
    )
    schedule_steps: int = setting(
        0,
        "The step at which the schedule ends. 0 follows steps: set it if you train in stages.",
        between=(0, 999_999),
    )
    gradient_accumulation: int = setting(
        1, "Batches in a step. It learns as one large batch would, with the memory of one.", between=(1, 256)
    )
    scale_learning_rate: bool = setting(False, "Multiply the learning rate by the root of the pictures in a step.")
    timesteps: str = setting(
        "shifted",
        "How noise levels are drawn. shifted is logit_normal and shifted_uniform is uniform, moved towards noise as "
        "pictures grow.",
        choices=("shifted", "logit_normal", "uniform", "shifted_uniform"),
    )
    min_noise: float = setting(0.0, "The lowest noise level to train at. Low levels teach detail.", between=(0, 1))
    max_noise: float = setting(1.0, "The highest noise level to train at. High levels teach layout.", between=(0, 1))
    ema: float = setting(
        0.0,
        "Save a moving average of the weights, which keeps this share of itself at each step. 0 is off.",
        between=(0, 0.9999),
    )
    layers: str = setting(ALL, "The layers to adapt, by any part of their names, such as: img_attn, linear1.")
    blocks: str = setting(ALL, "The blocks to adapt, counted from 0, such as: double, single 0-15, 20.")
    adapter: str = setting(
        "lora",
        "lokr is a Kronecker product of a small matrix and a LoRA: a far smaller file.",
        choices=("lora", "lokr"),
    )
    lokr_factor: int = setting(8, "The side of LoKr's small matrix: a power of two.", between=(2, 128))
    start_lora: str = setting(
        "",
        "A LoRA to start from, ours or another trainer's. A layer keeps its rank there if that is higher than rank.",
        by_content=True,
        is_path=True,
    )

    memory_plan: str = setting(
        "auto",
        "auto is the fastest way that fits. recompute never holds activations; lean also takes one picture at a time "
        "and keeps the optimizer in RAM. All learn the same.",
        defines_run=False,
        choices=("auto", "recompute", "lean"),
        advanced=True,
    )
    vram: float = setting(
        0.0,
        "The most GPU memory that training may allocate, in GiB. 0 is whatever is free, less a reserve.",
        defines_run=False,
        between=(0, 4096),
        advanced=True,
    )
    triton: bool = setting(True, "Use Triton kernels on a GPU where they work.", defines_run=False, advanced=True)
    compile: str = setting(
        "auto",
        "auto uses CUDA graphs on NVIDIA, and torch.compile where Triton works but its fused blocks do not apply. "
        "on always uses torch.compile. off uses neither. A failure falls back by itself.",
        defines_run=False,
        choices=("auto", "on", "off"),
        advanced=True,
    )
    arithmetic: str = setting(
        "auto",
        "auto takes 8-bit products and folds dev's padding where a probe finds them faster and close to exact. "
        "bf16 rules out the products, unfolded the folding, and exact both.",
        defines_run=False,
        choices=("auto", "bf16", "unfolded", "exact"),
        advanced=True,
    )
    device: str = setting("auto", "A torch device such as cuda:1 or cpu. auto prefers a GPU.", defines_run=False)
    gpus: int = setting(
        1,
        "GPUs of this machine to train on. A run keeps the pictures in a step that it began with, on any number.",
        defines_run=False,
        between=(1, 1024),
        advanced=True,
    )

    rescue: str = setting(
        "auto",
        "Cure a stalled card with a burst of products in a second process, or else restart training where it is. auto "
        "does so on a discrete AMD card under Windows, and elsewhere restarts only a hung worker. off only warns.",
        defines_run=False,
        choices=("auto", "on", "off"),
    )
    preventive_bursts: str = setting(
        "auto",
        "Run a burst a minute after the start and after each checkpoint. auto does so where rescue is at work, once "
        "that card has stalled.",
        defines_run=False,
        choices=("auto", "on", "off"),
    )
    skip_stalled_previews: bool = setting(
        True, "Drop a preview whose stall cannot be cured, so that training goes on.", defines_run=False
    )

    def __post_init__(self) -> None:
        for key in SPECS:
            object.__setattr__(self, key, checked(key, getattr(self, key), SPECS))
        if not re.fullmatch(r"\w([\w .-]{0,62}\w)?", self.name) or WINDOWS_DEVICES.fullmatch(self.name):
            raise UserError(
                f"name {self.name!r} cannot be a file name. Use up to 64 letters, digits and underscores, with "
                "spaces, dots or hyphens between them."
            )
        if self.min_noise >= self.max_noise:
            raise UserError(f"min_noise {self.min_noise} must be below max_noise {self.max_noise}.")
        if self.lokr_factor.bit_count() > 1:
            raise UserError(f"lokr_factor must be a power of two, not {self.lokr_factor}.")
        parse_layers(self.layers)
        parse_blocks(self.blocks)
        _parse_resolutions(self.extra_resolutions)
        object.__setattr__(self, "more_datasets", _checked_tables(self.more_datasets))

    @property
    def resolutions(self) -> list[int]:
        return sorted({self.resolution, *_parse_resolutions(self.extra_resolutions)})

    def datasets(self) -> list["Settings"]:
        """These settings as they hold for each dataset."""
        first = dataclasses.replace(self, more_datasets=())
        return [first, *(dataclasses.replace(first, **self._assumed() | table) for table in self.more_datasets)]

    def with_datasets(self, datasets: Sequence["Settings"]) -> "Settings":
        """The first dataset's trigger is the LoRA's, so regularisation sets go last."""
        ordered = sorted(datasets, key=lambda each: each.regularisation)
        first, *others = ({key: getattr(each, key) for key in DATASET_KEYS} for each in ordered)
        assumed = (top := dataclasses.replace(self, **first))._assumed()
        tables = ({key: value for key, value in table.items() if value != assumed[key]} for table in others)
        return dataclasses.replace(top, more_datasets=tuple(tables))

    def _assumed(self) -> dict[str, Any]:
        return {key: getattr(self, key) if key in INHERITED else SPECS[key].default for key in DATASET_KEYS}

    @property
    def cache_path(self) -> Path:
        return Path(os.path.expanduser(self.cache_dir))

    @property
    def prompts(self) -> list[str]:
        return [line.strip() for line in self.preview_prompts.splitlines() if line.strip()]

    @property
    def pictures_per_step(self) -> int:
        return self.batch_size * self.gradient_accumulation * self.gpus

    def definition(self) -> dict[str, Any]:
        """The settings whose own values define the run."""
        values = {key: getattr(self, key) for key, spec in SPECS.items() if spec.defines_run and not spec.by_content}
        return values | {"alpha": self.alpha or float(self.rank)}


SPECS: dict[str, Spec] = {each.name: each.metadata["spec"] for each in dataclasses.fields(Settings) if each.metadata}


def _parse_resolutions(text: str) -> list[int]:
    try:
        return [checked("resolution", int(word), SPECS) for word in re.findall(r"[^\s,;\[\]]+", text)]
    except (ValueError, UserError) as error:
        raise UserError(
            f"extra_resolutions must be multiples of 32 from 64 to 2048, such as 768, 1024, not {text!r}."
        ) from error


def _checked_tables(tables: Any) -> tuple[dict[str, Any], ...]:
    if not isinstance(tables, list | tuple) or not all(isinstance(t, dict) and t.get("dataset") for t in tables):
        raise UserError("Each further dataset is a [[more_datasets]] table, with a dataset in it.")
    if len(tables) >= MAX_DATASETS:
        raise UserError(f"A run takes up to {MAX_DATASETS} datasets. Make some of them subfolders of one.")
    for table in tables:
        _require_known(table, DATASET_KEYS, "a setting of a dataset (the run's own go above [[more_datasets]])")
    return tuple({key: checked(key, value, SPECS) for key, value in table.items()} for table in tables)


def _require_known(values: Mapping[str, Any], known: Collection[str], what: str) -> None:
    for key in values:
        if key not in known:
            close = difflib.get_close_matches(key, known, 1)
            fix = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(known)}."
            raise UserError(f"{key!r} is not {what}. {fix}")


def settings_from(values: Mapping[str, Any]) -> Settings:
    _require_known(values, [*SPECS, "more_datasets"], "a setting")
    return Settings(**values)
