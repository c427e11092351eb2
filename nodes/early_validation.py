"""Validate the runs downstream of a Cache node, before that node loads an encoder."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from comfy_execution.graph_utils import is_link

from ..trainer_core.data.cache import require_fit
from ..trainer_core.errors import UserError
from ..trainer_core.settings import SPECS
from ..trainer_core.validation import ProblemList, validate_run
from ..trainer_core.weights.base import BaseFile
from ..trainer_core.weights.encoder_files import text_width
from ..trainer_core.weights.header import read_header
from .folders import roots_of
from .run_request import build_settings, resolve_run
from .sockets import CachedDataset, ChosenBase
from .upstream import upstream_files

TRAIN_NODE = "Flux2TrainerTrain"
PACK_NODE = "Flux2TrainerPack"
DECODER_NORM_NAMES = ("post_attention_layernorm", "ffn_norm")
"""Mistral and Qwen3 have one of these in every file format. CLIP has neither."""


def validate_downstream_runs(graph: Any, node_id: str, cache: CachedDataset, base_model: ChosenBase) -> None:
    problems = ProblemList()
    with problems.collect():
        _validate_clip_socket(graph, node_id, base_model.file)
    for node in _find_consumers(graph, node_id):
        values = {key: value for key, value in node["inputs"].items() if key in SPECS}
        literal_values = {key: value for key, value in values.items() if not is_link(value)}
        with problems.collect():
            request = resolve_run(cache, base_model, build_settings(cache, base_model, **literal_values))
            # A linked widget has no value yet, so only Train can estimate the memory.
            samples = request.samples if literal_values == values else []
            will_train = node["class_type"] == TRAIN_NODE
            validate_run(problems, request.directory, request.settings, base_model.file, samples, will_train)
    problems.raise_if_any()


def _find_consumers(graph: Any, node_id: str) -> Iterator[dict[str, Any]]:
    """Yield the Train and Pack Run nodes that take their settings from this Cache node and share its base model."""
    base_model_link = graph.get_node(node_id)["inputs"]["base_model"]
    for node in map(graph.get_node, sorted(graph.all_node_ids())):
        inputs = node["inputs"]
        is_consumer = node["class_type"] in (TRAIN_NODE, PACK_NODE) and inputs.get("cache") == [node_id, 0]
        if is_consumer and inputs.get("base_model") == base_model_link and "run" not in inputs:
            yield node


def _validate_clip_socket(graph: Any, node_id: str, base: BaseFile) -> None:
    """Check the one text encoder file upstream. With several, or a format that only ComfyUI reads, it is unknown."""
    roots = roots_of("text_encoders")
    paths = {path for path in upstream_files(graph, node_id, "clip") if any(map(path.is_relative_to, roots))}
    if len(paths) != 1:
        return
    path = paths.pop()
    context = None
    with suppress(UserError):
        if not any(name in key for key in read_header(path).entries for name in DECODER_NORM_NAMES):
            context = 0
        context = text_width(path)
    if context is not None:
        require_fit(str(path), context, base)
