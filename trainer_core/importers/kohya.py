"""The TOML of kohya's sd-scripts and of musubi-tuner: a dataset config, training arguments, or both."""

import math
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..settings import Settings
from ..settings_file import read_toml
from . import unsupported
from .draft import Draft
from .kohya_datasets import MUSUBI_SOURCE_KEYS, count_images_per_epoch, read_datasets
from .sections import Section, as_type

TRAINING_KEYS = {"network_module", "network_dim", "network_alpha", "learning_rate", "unet_lr"}
RUN_KEYS = {*TRAINING_KEYS, "max_train_steps", "max_train_epochs", "optimizer_type", "output_name"}
DEFAULTS = {"learning_rate": 2e-6, "steps": 1600}
DEFAULT_RANK, DEFAULT_ALPHA = 4, 1.0
SD_SCRIPTS_FLUX_GUIDANCE = 3.5
SD_SCRIPTS_FLUX_SHIFT = 3.0
TIMESTEP_COUNT = 1000
TIMESTEPS = {"sigmoid": "logit_normal", "uniform": "uniform", "flux_shift": "shifted", "flux2_shift": "shifted"}
SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "cosine": "cosine",
    "cosine_with_restarts": "cosine",
    "cosine_with_min_lr": "cosine",
    "linear": "linear",
    "polynomial": "linear",
}
INERT_NETWORK_ARGS = {"verbose", "conv_dim", "conv_alpha", "algo", "factor"}
"""FLUX.2 has no convolutions, and the last two are translated."""


def kohya_section(file: Path) -> Section:
    """Training arguments may stand in tables of any name. Only in a dataset config does [general] have a meaning."""
    document = read_toml(file).unwrap()
    values: dict[str, Any] = {}
    for key, value in document.items():
        is_table = isinstance(value, dict)
        holds_dataset_defaults = is_table and key == "general" and "datasets" in document and not RUN_KEYS & set(value)
        values |= value if is_table and not holds_dataset_defaults else {key: value}
    return Section(file, values)


def read_kohya(root: Section, draft: Draft) -> list[Section]:
    """Returns the sections of other files that it read."""
    if not {*TRAINING_KEYS, "datasets", "dataset_config", "train_data_dir"} & set(root.values):
        raise UserError(
            f"{root.file} is no musubi or kohya config: it has neither [[datasets]] nor training arguments."
        )
    draft.copy(root, batch_size="train_batch_size")
    named = [Path(path) for path in draft.paths(root, "dataset_config")]
    others = [kohya_section(path) for path in named if path.is_file()]
    read_datasets(root, others, draft)
    is_musubi = _is_musubi(root, others)
    if TRAINING_KEYS & set(root.values):
        draft.values |= DEFAULTS
        _network(root, draft)
    _training(root, draft)
    if TRAINING_KEYS & set(root.values) or root.peek("timestep_sampling"):
        _read_flow_matching(root, draft, is_musubi)
    _length(root, draft, is_musubi)
    return others


def _is_musubi(root: Section, dataset_configs: list[Section]) -> bool:
    if "flux_2" in str(root.peek("network_module")) or root.peek("dit") or root.peek("model_version"):
        return True
    datasets = (dataset for config in (root, *dataset_configs) for dataset in config.peek("datasets") or [])
    return any(key in dataset for dataset in datasets for key in MUSUBI_SOURCE_KEYS)


def _parse_arguments(root: Section, key: str) -> dict[str, str]:
    return dict(argument.replace(" ", "").partition("=")[::2] for argument in root.each(key, str))


def _network(root: Section, draft: Draft) -> None:
    """Their alpha is 1 unless it is given, which at rank 32 scales the LoRA by a 32nd. The rate is meant for that."""
    rank, alpha = root.get("network_dim", int, DEFAULT_RANK), root.get("network_alpha", float, DEFAULT_ALPHA)
    draft.set("rank", rank, root.place("network_dim"))
    draft.set("alpha", alpha or float(rank), root.place("network_alpha"))
    arguments = _parse_arguments(root, "network_args")
    module = root.get("network_module", str, "lora").lower().rpartition(".")[2]
    algorithm = arguments.get("algo", "lora" if module == "kohya" else module).lower()  # lycoris.kohya
    if algorithm.startswith("lokr"):
        draft.values["adapter"] = "lokr"
        factor = as_type(arguments.get("factor", -1), int, root.place("network_args"))
        draft.set_lokr_factor(root, "network_args", factor)
    elif not algorithm.startswith(("lora", "locon")) or algorithm == "lora_fa":
        draft.warn(root, "network_module", f"{algorithm[:40]} is not supported, so a plain LoRA is trained")
    if unused_arguments := [key for key in arguments if key not in INERT_NETWORK_ARGS]:
        draft.warn(
            root, "network_args", f"every block's layers are trained alike, without {', '.join(unused_arguments)}"
        )
    draft.model(root, "network_weights", "start_lora")


def _training(root: Section, draft: Draft) -> None:
    draft.name(root, "output_name")
    draft.copy(root, learning_rate="learning_rate", seed="seed", gradient_accumulation="gradient_accumulation_steps")
    if root.get("unet_lr", float):
        draft.copy(root, learning_rate="unet_lr")
    draft.copy(root, regularisation_weight="prior_loss_weight")
    draft.clipping(root, "max_grad_norm")
    _read_optimizer(root, draft)
    _read_schedule(root, draft)
    draft.warn_about_unsupported(root, unsupported.KOHYA_TRAINING)
    for key, setting in (("dit", "model"), ("text_encoder", "text_encoder"), ("vae", "vae")):
        draft.model(root, key, setting)


def _read_optimizer(root: Section, draft: Draft) -> None:
    name = root.get("optimizer_type", str)
    if root.get("use_8bit_adam", bool):
        name = "AdamW8bit"
    elif root.get("use_lion_optimizer", bool):
        name = "Lion"
    if name:
        draft.set_optimizer(root, "optimizer_type", name)
    arguments = _parse_arguments(root, "optimizer_args")
    if decay := arguments.pop("weight_decay", None):
        draft.set("weight_decay", as_type(decay, float, place := root.place("optimizer_args")), place)
    if arguments:
        root.ignore("optimizer_args", ", ".join(arguments))
        draft.warn(root, "optimizer_args", f"the optimizer keeps its default {', '.join(arguments)}")


def _read_schedule(root: Section, draft: Draft) -> None:
    name = root.get("lr_scheduler", str)
    if not name or str(root.peek("optimizer_type")).lower().endswith("schedulefree"):
        return
    if name not in SCHEDULES:
        draft.warn(root, "lr_scheduler", f"{name[:40]} is not supported, so lr_schedule is constant")
        return
    final_fraction = root.get("lr_scheduler_min_lr_ratio", float, 0) if name == "cosine_with_min_lr" else 0
    draft.set_schedule(root, SCHEDULES[name], final_fraction)
    if name in ("cosine_with_restarts", "cosine_with_min_lr") and root.get("lr_scheduler_num_cycles", float, 1) != 1:
        draft.warn(root, "lr_scheduler_num_cycles", "the learning rate decays once, without restarts")
    if name == "polynomial" and root.get("lr_scheduler_power", float, 1) != 1:
        draft.warn(root, "lr_scheduler_power", "the learning rate decays linearly")


def _read_flow_matching(root: Section, draft: Draft, is_musubi: bool) -> None:
    """Guidance and timesteps, whose keys the two trainers share but read differently."""
    is_sd_scripts_flux = not is_musubi and str(root.peek("network_module")).endswith("_flux")
    if is_musubi:
        draft.values["guidance"] = 1.0
        if root.get("guidance_scale", float, 1) != 1:
            draft.notes.append("guidance_scale became guidance 1.0, at which musubi always trains FLUX.2.")
    else:
        if is_sd_scripts_flux:
            draft.values["guidance"] = SD_SCRIPTS_FLUX_GUIDANCE
        draft.copy(root, guidance="guidance_scale")

    # Stable Diffusion's trainers have no timestep_sampling, and their noise levels have no equivalent.
    sampling = root.get("timestep_sampling", str, "sigma" if is_musubi or is_sd_scripts_flux else "")
    weighting = root.get("weighting_scheme", str, "none")
    shift = 1.0
    if sampling in ("sigma", "shift"):
        shift = root.get("discrete_flow_shift", float, SD_SCRIPTS_FLUX_SHIFT if is_sd_scripts_flux else 1)
        if sampling == "shift" or weighting == "logit_normal":
            draft.values["timesteps"] = "logit_normal" if shift == 1 else "shifted"
        else:
            draft.values["timesteps"] = "uniform" if shift == 1 else "shifted_uniform"
        if shift != 1:
            draft.warn(
                root, "discrete_flow_shift", f"the shift is not {shift:g}, but from 1.9 at 512 px to 3.2 at 1024 px"
            )
    elif sampling:
        draft.choose(root, "timestep_sampling", "timesteps", TIMESTEPS)
    if is_musubi and sampling == "flux_shift":
        draft.warn(root, "timestep_sampling", "flux_shift became flux2_shift, which counts four times the tokens")
    if weighting in ("sigma_sqrt", "cosmap") or (weighting == "mode" and sampling == "sigma"):
        draft.warn(root, "weighting_scheme", f"{weighting} is not supported, so timesteps are not weighted")

    if not is_sd_scripts_flux:  # its FLUX trainer does not read min_timestep and max_timestep
        _read_timestep_range(root, draft, is_index=is_musubi and sampling == "sigma", shift=shift)


def _read_timestep_range(root: Section, draft: Draft, is_index: bool, shift: float) -> None:
    """With `is_index`, the limits index a table of shifted timesteps that runs from the most noise to the least."""
    low = root.get("min_timestep", int, 0) / TIMESTEP_COUNT
    high = root.get("max_timestep", int, TIMESTEP_COUNT) / TIMESTEP_COUNT
    if (low, high) == (0, 1):
        return
    if not 0 <= low < high <= 1 or not shift > 0:
        raise UserError(f"{root.file}: it needs 0 <= min_timestep < max_timestep <= 1000 and discrete_flow_shift > 0.")
    levels = [low, high]
    if is_index:
        levels = [shift * level / (1 + (shift - 1) * level) for level in (1 - high, 1 - low)]
    draft.set("min_noise", round(levels[0], 4), root.place("min_timestep"))
    draft.set("max_noise", round(levels[1], 4), root.place("max_timestep"))
    if draft.values.get("timesteps") in ("logit_normal", "shifted") and not root.get(
        "preserve_distribution_shape", bool
    ):
        draft.warnings.append("The distribution of timesteps is truncated to their range, not rescaled into it.")


def _length(root: Section, draft: Draft, is_musubi: bool) -> None:
    """Epochs become steps, which takes counting the pictures."""
    for setting, key in (("steps", "max_train_steps"), ("save_every", "save_every_n_steps")):
        if count := root.get(key, int):  # kohya's form writes 0 for none
            draft.set(setting, count, root.place(key))
    pictures = count_images_per_epoch(draft, is_musubi)
    batch = next(
        (own["batch_size"] for own in draft.datasets if "batch_size" in own), draft.values.get("batch_size", 1)
    )
    steps = math.ceil(pictures / batch / draft.values.get("gradient_accumulation", 1))
    for setting, key in (("steps", "max_train_epochs"), ("save_every", "save_every_n_epochs")):
        if (epochs := root.get(key, int)) and steps:
            draft.set(setting, epochs * steps, root.place(key))
            draft.notes.append(f"{key} {epochs} became {setting} {epochs * steps}, at {pictures} pictures an epoch.")
        elif epochs:
            draft.warn(root, key, f"the images could not be counted, so set {setting}")
    if 0 < (share := root.get("lr_warmup_steps", float, 0)) < 1:
        draft.values["warmup_steps"] = int(share * draft.values.get("steps", Settings.steps))
    else:
        draft.copy(root, warmup_steps="lr_warmup_steps")
