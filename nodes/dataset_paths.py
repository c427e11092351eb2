"""Which files a dataset in a workflow may read, and when they have changed."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

import folder_paths

from ..trainer_core.data.entries import Entries
from ..trainer_core.data.facts import change_stamp
from ..trainer_core.data.listing import list_folder
from ..trainer_core.data.received import received_folder
from ..trainer_core.errors import UserError
from ..trainer_core.files import digest
from ..trainer_core.settings import Settings
from .folders import cache_folder, roots_of


def _roots() -> list[Path]:
    return [Path(folder_paths.get_input_directory()).absolute(), *roots_of("datasets")]


def is_network_path(path: str | Path) -> bool:
    """Merely looking at one makes Windows sign in to that server. Devices are spelt the same way."""
    return str(path).replace("\\", "/").startswith(("//", "/??/"))


def require_inside_roots(path: Path) -> Path:
    """A workflow may come from anyone, so it reaches only these folders. Links are followed first."""
    roots = _roots()
    may_look = not is_network_path(path) or any(
        path.is_relative_to(form) for root in roots for form in (root, root.resolve())
    )
    if not may_look or not any(folder_paths.is_within_directory(str(root), str(path)) for root in roots):
        raise UserError(
            f"{path} lies outside the folders that workflows may read: {', '.join(map(str, roots))}. "
            "Drop the photos onto this node, or add a root: put these lines in ComfyUI's extra_model_paths.yaml "
            "and restart it.\nmy_photos:\n    datasets: /the/folder/that/holds/your/datasets"
        )
    return path


def guard(path: Path) -> None:
    """The allowed roots, and the pictures that came through sockets."""
    if path.parent != received_folder(cache_folder()) or path.name == "..":
        require_inside_roots(path)


def _candidates(name: str) -> list[Path]:
    """Where the name leads from each root. One that leaves the first is refused before anything looks at it."""
    if not (name := name.strip().strip('"')):  # Explorer's "Copy as path" adds quotes
        raise UserError("folder is empty. Type a name for the dataset, then drop photos onto the node.")
    paths = [root / name for root in _roots()]
    require_inside_roots(paths[0])
    return paths


def dataset_folder(name: str) -> Path:
    """The first root that has this folder. One that does not exist yet belongs under the input folder."""
    paths = _candidates(name)
    return require_inside_roots(next(filter(os.path.isdir, paths), paths[0])).resolve()


def inside_roots(name: str) -> Path:
    """A folder or a file, by its name below a root or by its whole path."""
    if os.path.exists(folder := dataset_folder(name)):
        return folder
    return require_inside_roots(next(filter(os.path.isfile, _candidates(name)), folder)).resolve()


def dataset_files(source: Path, image_directory: str = "") -> list[str]:
    """With those that its tables name elsewhere."""
    return Entries(
        Settings(dataset=str(source), image_directory=image_directory, cache_dir=str(cache_folder())), guard
    ).files()


def folder_files(folder: Path) -> list[Path]:
    return list_folder(folder, guard).pictures


def stamp_of(files: Callable[[], Iterable[Path | str]]) -> str | float:
    """For fingerprint_inputs. NaN makes the node run, and so say what is wrong."""
    try:
        return digest([(str(path), change_stamp(path)) for path in files()])
    except (UserError, OSError):
        return float("nan")
