"""Keys of other trainers that change what is trained, and that have no setting here."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

UnsupportedKeys = Mapping[str, Mapping[str, Any]]
"""What happens instead, and for each key the value at which it has no effect."""

OFF = False


def has_effect(value: Any, neutral_value: Any) -> bool:
    if value is None:
        return False
    if not isinstance(value, str | int | float):
        return True
    with suppress(ValueError, OverflowError):
        return float(value) != float(neutral_value)
    return str(value).lower() not in (str(neutral_value).lower(), "none")


def _off(*keys: str) -> dict[str, Any]:
    return dict.fromkeys(keys, OFF)


def _one(*keys: str) -> dict[str, Any]:
    return dict.fromkeys(keys, 1)


PLAIN_NOISE = "plain Gaussian noise is added to unchanged latents"
PLAIN_LOSS = "the loss is the unweighted mean squared error of the velocity"
PLAIN_CAPTIONS = "captions are used as they are written"
PLAIN_IMAGES = "images are only scaled to their bucket and cropped at the center"
NO_ALPHA_MASK = "transparent parts are trained as white: give masks instead"
ALL_LAYERS = "every block's layers are adapted: set layers and blocks"
NO_WEIGHT_REGULARIZATION = "the adapter's weights are regularized by weight_decay alone"
NO_TEXT_ENCODER = "only a LoRA for the transformer is trained"
NO_MERGED_LORA = "no other LoRA is applied to the base model"
FROM_STEP_0 = "training starts at step 0"

AI_TOOLKIT_PROCESS: UnsupportedKeys = {NO_TEXT_ENCODER: _off("adapter", "embedding", "decorator", "slider", "guidance")}
AI_TOOLKIT_MODEL: UnsupportedKeys = {
    NO_MERGED_LORA: _off("lora_path", "assistant_lora_path", "accuracy_recovery_adapter")
}
AI_TOOLKIT_NETWORK: UnsupportedKeys = {
    NO_WEIGHT_REGULARIZATION: _off("dropout"),
    "only the blocks' linear layers are adapted": {"transformer_only": True, "all_layers": OFF},
}
AI_TOOLKIT_NETWORK_KWARGS: UnsupportedKeys = {
    ALL_LAYERS: _off("only_if_contains", "ignore_if_contains", "full_if_contains", "attn_only"),
    NO_WEIGHT_REGULARIZATION: _off("rank_dropout", "module_dropout"),
}
AI_TOOLKIT_EMA: UnsupportedKeys = {
    "the average never changes the trained weights": _off("use_feedback") | _one("param_multiplier")
}
AI_TOOLKIT_TRAIN: UnsupportedKeys = {
    NO_TEXT_ENCODER: {"train_text_encoder": OFF, "train_unet": True},
    PLAIN_NOISE: _off(
        *("noise_offset", "dynamic_noise_offset", "random_noise_multiplier", "random_noise_shift"),
        *("do_signal_correction_noise", "do_batch_noise_correction", "do_signal_amplification"),
        *("force_consistent_noise", "blended_blur_noise", "match_noise_norm", "adaptive_scaling_factor"),
        *("standardize_images", "standardize_latents"),
    )
    | _one(
        *("noise_multiplier", "target_noise_multiplier", "img_multiplier", "latent_multiplier"),
        *("noisy_latent_multiplier", "optimal_noise_pairing_samples"),
    ),
    PLAIN_LOSS: _off(
        *("min_snr_gamma", "snr_gamma", "learnable_snr_gos", "linear_timesteps", "linear_timesteps2"),
        *("t0_loss_target", "do_fft_loss", "do_prior_divergence", "target_norm_std", "correct_pred_norm", "max_loss"),
        *("do_guidance_loss", "do_differential_guidance", "do_cfg", "do_random_cfg", "train_turbo"),
        *("inverted_mask_prior", "blank_prompt_preservation", "do_blank_stabilization"),
        *("diffusion_feature_extractor_path", "latent_feature_extractor_path"),
    )
    | {"loss_type": "mse", "loss_target": "noise", "pred_scaler": 1},
    "timesteps alone decides the noise levels": {"content_or_style": "balanced", "num_train_timesteps": 1000},
    PLAIN_CAPTIONS: _off("prompt_dropout_prob", "prompt_saturation_chance", "short_and_long_captions"),
    NO_WEIGHT_REGULARIZATION: _off("weight_jitter", "do_paramiter_swapping", "merge_network_on_save"),
    FROM_STEP_0: _off("start_step"),
}
AI_TOOLKIT_DATASET: UnsupportedKeys = {
    NO_ALPHA_MASK: _off("alpha_mask"),
    "the LoRA is trained at strength 1": _one("network_weight"),
    PLAIN_LOSS: _off("prior_reg", "unconditional_path") | _one("loss_multiplier"),
    PLAIN_CAPTIONS: _off(
        "shuffle_tokens", "token_dropout_rate", "random_triggers", "replacements", "use_short_captions"
    ),
    PLAIN_IMAGES: _off("flip_y", "random_crop", "random_scale", "square_crop", "augments", "augmentations")
    | {"scale": 1, "buckets": True},
    "references come only from control_path": _off(
        "controls", "control_from_same_folder", "inpaint_path", "clip_image_path"
    ),
    "only still images are trained": _one("num_frames"),
}

KOHYA_TRAINING: UnsupportedKeys = {
    NO_TEXT_ENCODER: _off("text_encoder_lr", "network_train_text_encoder_only"),
    PLAIN_NOISE: _off("noise_offset", "multires_noise_iterations", "ip_noise_gamma", "adaptive_noise_scale"),
    PLAIN_LOSS: _off("min_snr_gamma", "debiased_estimation_loss", "v_pred_like_loss") | {"loss_type": "l2"},
    "the logit-normal distribution has mean 0 and deviation 1": {"sigmoid_scale": 1, "logit_mean": 0, "logit_std": 1},
    NO_WEIGHT_REGULARIZATION: _off("network_dropout", "scale_weight_norms"),
    NO_MERGED_LORA: _off("base_weights"),
    "rank and alpha come from network_dim and network_alpha": _off("dim_from_weights"),
    "lr_scheduler alone decides the schedule": _off("lr_scheduler_type", "lr_scheduler_args", "lr_decay_steps"),
    PLAIN_CAPTIONS: _off("weighted_captions"),
    FROM_STEP_0: _off("resume", "initial_step", "initial_epoch"),
}
KOHYA_DATASET: UnsupportedKeys = {
    "captions go without it: set trigger": _off("caption_prefix", "caption_suffix"),
    NO_ALPHA_MASK: _off("alpha_mask"),
    PLAIN_CAPTIONS: _off(
        *("shuffle_caption", "caption_tag_dropout_rate", "caption_dropout_every_n_epochs", "token_warmup_step"),
        *("keep_tokens_separator", "secondary_separator"),
    ),
    PLAIN_IMAGES: _off("color_aug", "random_crop", "face_crop_aug_range"),
    "references are scaled to the dataset's resolution": _off("control_resolution", "no_resize_control"),
    "the LoRA is trained at strength 1": _one("network_multiplier"),
}
