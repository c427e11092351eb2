"""ai-toolkit's YAML. A key that is absent takes ai-toolkit's default."""

import math
import re
from statistics import NormalDist
from typing import Any

from ..errors import UserError
from ..weights.architecture import PIXELS_PER_TOKEN
from . import unsupported
from .draft import Draft
from .sections import Section

DEFAULTS = {"steps": 1000, "save_every": 1000, "learning_rate": 1e-6, "rank": 4}
DEFAULT_WARMUP_STEPS = 1000
TIMESTEP_COUNT = 1000
TRAINER_TYPES = ("sd_trainer", "diffusion_trainer", "ui_trainer")
TIMESTEPS = {
    "sigmoid": "logit_normal",
    "linear": "uniform",
    "weighted": "uniform",
    "shift": "shifted_uniform",
    "flux_shift": "shifted_uniform",
    "lumina2_shift": "shifted_uniform",
}


def read_ai_toolkit(root: Section, draft: Draft) -> None:
    root.raw("job")
    config = root.table("config")
    if job_name := config.get("name", str):
        config.replacements = {"[name]": job_name}
    if len(processes := config.tables("process")) != 1:
        raise UserError(f"{root.file} is no ai-toolkit training config: it needs one entry under config.process.")
    (process,) = processes
    process.prefix = ""  # or every key would start with config.process[0]
    if process.get("type", str, TRAINER_TYPES[0]) not in TRAINER_TYPES:
        draft.warn(process, "type", "this kind of job is not supported, so an ordinary LoRA is trained")
    draft.warn_about_unsupported(process, unsupported.AI_TOOLKIT_PROCESS)
    draft.values |= DEFAULTS
    draft.name(config, "name")
    draft.copy(process, trigger="trigger_word", seed="training_seed")
    save = process.table("save")
    if save.get("save_every", int):  # 0 is off
        draft.copy(save, save_every="save_every")
    _read_model(process.table("model"), draft)
    if not process.peek("network"):
        draft.warn(process, "network", "without it ai-toolkit fine-tunes the whole model, but a LoRA is trained here")
    _network(process.table("network"), draft)
    train = process.table("train")
    _training(train, draft)
    _prompts(process.table("sample"), draft)
    for dataset in process.tables("datasets"):
        _dataset(dataset, draft)
    _read_timesteps(train, draft)


def _read_model(model: Section, draft: Draft) -> None:
    draft.model(model, "name_or_path", "model")
    draft.warn_about_unsupported(model, unsupported.AI_TOOLKIT_MODEL)
    if not str(model.peek("arch") or "flux2").startswith("flux2"):
        draft.warn(model, "arch", "the config is for another model, and its values may not suit FLUX.2")


def _network(network: Section, draft: Draft) -> None:
    draft.choose(network, "type", "adapter", {"lora": "lora", "lokr": "lokr"}, "lora")
    draft.copy(network, rank="rank" if network.peek("rank") else "linear")
    draft.warn_about_unsupported(network, unsupported.AI_TOOLKIT_NETWORK)
    draft.warn_about_unsupported(network.table("network_kwargs"), unsupported.AI_TOOLKIT_NETWORK_KWARGS)
    draft.model(network, "pretrained_lora_path", "start_lora")
    rank = draft.values["rank"]
    draft.values["alpha"] = float(rank)
    if network.get("linear_alpha", float, rank) != rank:
        network.ignore("linear_alpha", "ai-toolkit trains FLUX.2 with alpha equal to the rank, whatever this says")
    if draft.values.get("adapter") == "lokr":
        if network.get("lokr_full_rank", bool, True):
            draft.warn(network, "lokr_full_rank", f"LoKr's larger matrix has rank {rank}, not full rank")
        draft.set_lokr_factor(network, "lokr_factor", network.get("lokr_factor", int, -1))


def _training(train: Section, draft: Draft) -> None:
    draft.copy(train, steps="steps", batch_size="batch_size", learning_rate="lr")
    draft.copy(train, guidance="cfg_scale", regularisation_weight="reg_weight")
    draft.clipping(train, "max_grad_norm")
    draft.set_optimizer(train, "optimizer", train.get("optimizer", str, "adamw"))
    parameters = train.table("optimizer_params")
    draft.copy(parameters, weight_decay="weight_decay")
    if other_parameters := [key for key in parameters.values if key != "weight_decay"]:
        draft.warn(train, "optimizer_params", f"the optimizer keeps its default {', '.join(other_parameters)}")
    _read_schedule(train, draft)
    _accumulation(train, draft)
    ema = train.table("ema_config")
    if (decay := ema.get("ema_decay", float, 0.999)) and ema.get("use_ema", bool):
        draft.set("ema", decay, ema.place("ema_decay"))
        draft.warn_about_unsupported(ema, unsupported.AI_TOOLKIT_EMA)
    if train.get("diff_output_preservation", bool):
        draft.copy(
            train,
            preserve_class="diff_output_preservation_class",
            preservation_weight="diff_output_preservation_multiplier",
        )
        if not draft.values.get("preserve_class"):
            draft.warn(train, "diff_output_preservation", "it is off, since preserve_class needs a class")
    draft.warn_about_unsupported(train, unsupported.AI_TOOLKIT_TRAIN)


def _read_schedule(train: Section, draft: Draft) -> None:
    """The names are those of torch's schedulers, not of diffusers'."""
    name = train.get("lr_scheduler", str, "constant")
    parameters = train.table("lr_scheduler_params")
    draft.values["lr_schedule"] = "constant"
    if name == "constant_with_warmup":
        draft.values["warmup_steps"] = DEFAULT_WARMUP_STEPS
        draft.copy(parameters, warmup_steps="num_warmup_steps")
    elif name in ("cosine", "cosine_with_restarts"):  # the first restart would come after the last step
        draft.set_schedule(train, "cosine", parameters.get("eta_min", float, 0) / draft.values["learning_rate"])
    elif name == "linear":
        start_factor = parameters.get("start_factor", float, 1 / 3)
        end_factor = parameters.get("end_factor", float, 1)
        if start_factor > max(end_factor, 0):
            draft.set("learning_rate", draft.values["learning_rate"] * start_factor, parameters.place("start_factor"))
            draft.set_schedule(train, "linear", end_factor / start_factor)
        else:
            effect = (
                f"the learning rate is constant, where ai-toolkit's linear raises it from {start_factor:.2g} times lr"
            )
            draft.warn(train, "lr_scheduler", effect)
    elif name != "constant":
        draft.warn(train, "lr_scheduler", f"{name[:40]} is not supported, so lr_schedule is constant")
    if unused_parameters := [key.rpartition(".")[2] for key in parameters.ignored()]:
        draft.warn(train, "lr_scheduler_params", f"the schedule does not use {', '.join(unused_parameters)}")


def _accumulation(train: Section, draft: Draft) -> None:
    """With the older key, gradient_accumulation_steps, each batch counts as a step."""
    within, across = (
        max(train.get(key, int, 1), 1) for key in ("gradient_accumulation", "gradient_accumulation_steps")
    )
    if train.get("gradient_accumulation_steps", int) == -1:
        draft.warn(train, "gradient_accumulation_steps", "gradients are not accumulated over a whole epoch")
    if within * across > 1:
        draft.set("gradient_accumulation", within * across, train.place("gradient_accumulation"))
    for key in ("steps", "save_every", "warmup_steps"):
        if across > 1 and (batches := draft.values.get(key)):
            draft.values[key] = math.ceil(batches / across)
            draft.notes.append(
                f"{key} {batches} became {draft.values[key]}, since a step here has all {across} batches."
            )


def _read_timesteps(train: Section, draft: Draft) -> None:
    """The denoising steps are indexes into a table of timesteps that is sorted from the most noise to the least."""
    draft.choose(train, "timestep_type", "timesteps", TIMESTEPS, "sigmoid")
    if train.raw("timestep_type") == "weighted":
        draft.warn(train, "timestep_type", "weighted became uniform, without its table of loss weights")
    if train.peek("linear_timesteps") or train.peek("linear_timesteps2"):
        draft.values["timesteps"] = "uniform"
    # Only the flowmatch scheduler builds the table from timestep_type.
    is_flowmatch = train.get("noise_scheduler", str) == "flowmatch"
    distribution = draft.values.get("timesteps", "uniform") if is_flowmatch else "uniform"
    resolution = draft.datasets[0]["resolution"] if draft.datasets else 512
    for setting, key in (("max_noise", "min_denoising_steps"), ("min_noise", "max_denoising_steps")):
        index = train.get(key, int)
        if index is not None:
            quantile = 0.0 if index >= TIMESTEP_COUNT - 1 else min(1 - index / TIMESTEP_COUNT, 1.0)
            draft.set(setting, round(_compute_noise_level(quantile, distribution, resolution), 4), train.place(key))


def _compute_noise_level(quantile: float, distribution: str, resolution: int) -> float:
    if quantile in (0, 1) or distribution == "uniform":
        return quantile
    if distribution == "logit_normal":
        return 1 / (1 + math.exp(-NormalDist().inv_cdf(quantile)))
    token_count = (resolution // PIXELS_PER_TOKEN) ** 2
    shift = math.exp(0.5 + (1.15 - 0.5) * (token_count - 256) / (4096 - 256))
    return shift * quantile / (1 + (shift - 1) * quantile)


def _prompts(sample: Section, draft: Draft) -> None:
    prompts = [each.get("prompt", str, "") for each in sample.tables("samples")] or sample.each("prompts", str)
    if lines := [line for prompt in prompts if (line := " ".join(re.split(r" --\w+ ", prompt)[0].split()))]:
        draft.values["preview_prompts"] = "\n".join(lines)


def _dataset(section: Section, draft: Draft) -> None:
    if not (sources := draft.paths(section, "dataset_path") or draft.paths(section, "folder_path")):
        raise UserError(f"{section.place('folder_path')} is missing. Give the folder of that dataset.")
    sizes = sorted({draft.resolution([side], section.place("resolution")) for side in section.each("resolution", int)})
    numbered_controls = [path for number in (1, 2, 3) for path in draft.paths(section, f"control_path_{number}")]
    own: dict[str, Any] = {
        "resolution": sizes[-1] if sizes else 512,
        "extra_resolutions": ", ".join(map(str, sizes[:-1])),
        "masks": "".join(draft.paths(section, "mask_path")[:1]),
        "references": "\n".join(numbered_controls or draft.paths(section, "control_path")),
        "plain_folder": True,
    }
    if own["masks"] and section.get("invert_mask", bool):
        raise UserError(
            f"{section.place('invert_mask')} is on, but here white is learnt. Invert the files, and remove it."
        )
    if own["masks"] and section.get("mask_min_value", float):
        draft.warn(section, "mask_min_value", "what is black in a mask is not trained at all")
    draft.warn_about_unsupported(section, unsupported.AI_TOOLKIT_DATASET)
    draft.copy(section, own, repeats="num_repeats", regularisation="is_reg", default_caption="default_caption")
    draft.copy(section, own, trigger="trigger_word", caption_dropout="caption_dropout_rate", flip="flip_x")
    draft.copy(section, own, batch_size="batch_size")
    draft.add_dataset(sources[0], own, section.get("caption_type", str) or section.get("caption_ext", str, "txt"))
