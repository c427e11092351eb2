"""What the pack adds to ComfyUI."""

from comfy_api.latest import ComfyExtension, io

from .base_model import BaseModel
from .cache import Cache
from .checkpoints import Checkpoints, PickCheckpoint
from .dataset import DatasetFolder, DatasetFromImages, DatasetOptions
from .demo import Demo
from .doctor import Doctor
from .folders import register_cache_folder
from .import_config import ImportConfig
from .options import Options
from .pack import Pack
from .preview_settings import PreviewSettingsNode
from .previewer import Grid, Previewer
from .render_loaders import LoadLora, LoadModel
from .routes import add_routes
from .stall_monitor import StallMonitor
from .text_encoder import LoadClip, TextEncoder
from .train import Train


class TrainerExtension(ComfyExtension):
    async def on_load(self) -> None:
        register_cache_folder()
        add_routes()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        judging = [PreviewSettingsNode, Previewer, Grid, Checkpoints, PickCheckpoint]
        data = [DatasetFolder, DatasetFromImages, DatasetOptions, ImportConfig]
        return [
            *data,
            TextEncoder,
            BaseModel,
            Cache,
            Options,
            Train,
            Pack,
            *judging,
            StallMonitor,
            LoadClip,
            LoadModel,
            LoadLora,
            Demo,
            Doctor,
        ]
