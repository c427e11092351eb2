"""Starting points for the three usual kinds of LoRA. They leave the Train node's own widgets alone."""

from typing import Any

NONE = "none"
PRESETS: dict[str, dict[str, Any]] = {
    NONE: {},
    # Faces are not symmetric, so nothing is flipped. Dropping the rest of a caption ties the face to the trigger.
    "person": {"caption_dropout": 0.05, "warmup_steps": 50, "ema": 0.99},
    # A style is the same in a mirror, and lies as much in the fine detail that low noise levels teach.
    "style": {"caption_dropout": 0.1, "flip": True, "warmup_steps": 50, "timesteps": "uniform", "ema": 0.99},
    # The caption is the instruction, so it is never dropped. Only high noise makes the model look at the reference.
    "edit": {"warmup_steps": 50, "timesteps": "shifted_uniform", "lr_schedule": "cosine"},
}
