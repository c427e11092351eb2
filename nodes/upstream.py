"""Name what a socket will deliver, without running the nodes behind it."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import folder_paths

from ..trainer_core.files import digest
from ..trainer_core.settings import SOCKET
from ..trainer_core.weights.identity import get_encoder_identity
from .dataset_paths import is_network_path
from .folders import MODEL_SUFFIXES, cache_folder


def socket_identity(graph: Any, node_id: str, socket: str) -> str | None:
    """A hash of every node and value upstream, with model files by their content. None if nothing is connected."""

    @functools.cache
    def of_node(upstream_id: str) -> str:
        node = graph.get_node(upstream_id)
        return digest(node["class_type"], {name: of_value(value) for name, value in node["inputs"].items()})

    def of_value(value: Any) -> Any:
        match value:
            case [str(source), int(slot)] if graph.has_node(source):
                return of_node(source), slot
            case str() if files := _model_files(value):
                return sorted({get_encoder_identity(path, cache_folder()) for path in files})
        return value

    link = graph.get_node(node_id)["inputs"].get(socket)
    return SOCKET + digest(of_value(link)) if link else None


def _upstream(graph: Any, node_id: str, socket: str) -> Iterator[dict[str, Any]]:
    """The nodes behind a socket, the nearest first."""
    values, seen = [graph.get_node(node_id)["inputs"].get(socket)], set()
    for value in values:
        match value:
            case [str(source), int()] if graph.has_node(source) and source not in seen:
                seen.add(source)
                yield (node := graph.get_node(source))
                values += node["inputs"].values()


def upstream_files(graph: Any, node_id: str, socket: str) -> list[Path]:
    values = (value for node in _upstream(graph, node_id, socket) for value in node["inputs"].values())
    return [path for value in values if isinstance(value, str) for path in _model_files(value)]


def is_settled(graph: Any, node_id: str, socket: str) -> bool:
    """Whether the identity says it all. A node that tells ComfyUI when it has changed depends on something more."""
    return not any("is_changed" in node for node in _upstream(graph, node_id, socket))


def _model_files(name: str) -> list[Path]:
    if PureWindowsPath(name).anchor:  # a loader that takes a whole path. ComfyUI's look-up fails on another drive
        is_model = name.lower().endswith((*MODEL_SUFFIXES, *folder_paths.supported_pt_extensions))
        return [Path(name)] if is_model and not is_network_path(name) and os.path.isfile(name) else []
    found = (folder_paths.get_full_path(kind, name) for kind in folder_paths.folder_names_and_paths)
    return [Path(path) for path in found if path]
