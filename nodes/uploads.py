"""Put dropped photos and captions into a dataset's folder.

ComfyUI's own upload renames a file whose name is taken, which would part a caption from its picture.
"""

from dataclasses import asdict
from typing import Any

from ..trainer_core.data.listing import Listing, list_folder, name_in
from ..trainer_core.errors import UserError
from ..trainer_core.files import write_bytes
from ..trainer_core.panel.upload_targets import UPLOAD_SUFFIXES, resolve_upload_targets
from ..trainer_core.settings import WINDOWS_DEVICES
from .dataset_paths import dataset_folder, guard, inside_roots
from .folders import downward


def get_upload_targets(folder_name: str, names: list[str]) -> list[dict[str, Any]]:
    directory = inside_roots(folder_name)
    if directory.is_file():
        raise UserError(f"folder is the file {folder_name}. Set folder to a directory to upload into it.")
    listing = list_folder(directory, guard) if directory.is_dir() else Listing()
    existing_names = [name_in(directory, path) for path in (*map(str, listing.pictures), *listing.others)]
    return [asdict(target) for target in resolve_upload_targets(names, existing_names)]


def store_in_dataset(folder_name: str, name: str, replace: bool, data: bytes) -> None:
    folder, relative = dataset_folder(folder_name), downward(name)
    if not relative or any(map(WINDOWS_DEVICES.fullmatch, relative.parts)):
        raise UserError(f"{name} cannot be a file's name on every system. Rename it.")
    path = (folder / relative).resolve()
    if not path.is_relative_to(folder) or not path.name.lower().endswith(UPLOAD_SUFFIXES):
        raise UserError(f"{name} is not the name of a picture or a caption in {folder.name}.")
    if path.exists() and not replace:
        raise UserError(f"{path} exists already.")
    write_bytes(path, data)
