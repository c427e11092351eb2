"""Find the model that a run was trained on, although its run.toml may give another machine's path."""

import os
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from ..trainer_core.errors import UserError
from ..trainer_core.previews.series import Series
from ..trainer_core.weights.base import open_base
from ..trainer_core.weights.identity import hash_model
from ..trainer_core.weights.model_files import model_fingerprint
from .dataset_paths import is_network_path
from .folders import cache_folder, model_names, model_path


def trained_model(series: Series) -> Path | None:
    """If no file here has its content, its bare name, for the refusal."""
    if not series.run or not series.settings:
        return None
    # Looking at another machine's share would make Windows sign in there.
    # And Path.exists raises behind a closed folder, such as the other machine's /root.
    if not is_network_path(given := Path(series.settings.model)) and os.path.exists(given):
        return given
    definition = series.run.definition() or {}
    name = PureWindowsPath(given).name
    for each in sorted(model_names("diffusion_models"), key=lambda each: Path(each).name != name):
        with suppress(UserError):  # the header rules out other models, for one read where a fingerprint takes 4096
            path = open_base(model_path("diffusion_models", each)).path
            if model_fingerprint(path) != definition.get("model"):
                continue
            if not definition.get("model_hash") or hash_model(path, cache_folder()) == definition["model_hash"]:
                return path
    return Path(name)
