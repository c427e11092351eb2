import dataclasses

import pytest
from hypothesis import settings as hypothesis_settings
from support.photos import write_photos
from support.transformers import TINY, write_safetensors

from trainer_core.settings import TOY, Settings
from trainer_core.settings_file import save_settings

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
hypothesis_settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_safetensors(tmp_path_factory.mktemp("model") / "tiny.safetensors", TINY)


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos")


@pytest.fixture
def settings(tmp_path, photos, tiny_model):
    """Three photos in two buckets to train on and one held out, on a model that takes a step in a blink."""
    return Settings(
        dataset=str(photos),
        trigger="ohwx",
        resolution=96,
        model=str(tiny_model),
        quantization="none",
        text_encoder=TOY,
        vae=TOY,
        cache_dir=str(tmp_path / "cache"),
        name="tiny",
        steps=6,
        learning_rate=1e-3,
        rank=4,
        batch_size=2,
        device="cpu",
    )


@pytest.fixture
def run_toml(tmp_path, settings):
    def write(**changes):
        save_settings(dataclasses.replace(settings, **changes), tmp_path / "run.toml")
        return tmp_path / "run.toml"

    return write
