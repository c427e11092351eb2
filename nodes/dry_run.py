"""Compute the outputs of the nodes upstream of Train outside a job. Only nodes that load no model are executed."""

from collections.abc import Sequence
from typing import Any

from comfy_api.latest import io
from comfy_execution.graph import DynamicPrompt
from comfy_execution.graph_utils import is_link

from ..trainer_core.errors import UserError
from .base_model import BaseModel
from .cache import Cache, _plan, build_cached_dataset
from .dataset import DatasetFolder, DatasetOptions
from .demo import Demo
from .import_config import ImportConfig
from .options import Options
from .text_encoder import TextEncoder

NODE_CLASSES: dict[str, Any] = {
    "Flux2TrainerBaseModel": BaseModel,
    "Flux2TrainerCache": Cache,
    "Flux2TrainerDataset": DatasetFolder,
    "Flux2TrainerDatasetOptions": DatasetOptions,
    "Flux2TrainerDemo": Demo,
    "Flux2TrainerImport": ImportConfig,
    "Flux2TrainerOptions": Options,
    "Flux2TrainerTextEncoder": TextEncoder,
}
PRIMITIVE_TYPES = ("PrimitiveString", "PrimitiveStringMultiline", "PrimitiveInt", "PrimitiveFloat", "PrimitiveBoolean")
IDENTIFIED_INPUTS = ("clip", "vae")
"""Cache identifies these by the nodes upstream, and needs no value."""


class UnknownOutputError(Exception):
    """An input comes from a node that only a job can execute. The message is that node's title."""


class DryRun:
    """Call its methods with `is_dry_run` set."""

    def __init__(self, prompt: dict[str, Any]) -> None:
        self._prompt = prompt
        self._outputs: dict[str, Sequence[Any]] = {}
        self._started_node_ids: set[str] = set()

    def resolve_input(self, value: Any) -> Any:
        if not is_link(value):
            return value
        node_id, slot = value
        if node_id not in self._outputs:
            self._outputs[node_id] = self._execute_node(node_id)
        return self._outputs[node_id][slot]

    def _get_node(self, node_id: str) -> dict[str, Any]:
        if node_id not in self._prompt:
            raise UnknownOutputError("a subgraph or virtual node")
        return dict(self._prompt[node_id])

    def _validate_links_are_resolved(self, value: Any, visited: set[str]) -> None:
        if is_link(value) and value[0] not in visited:
            visited.add(value[0])
            for upstream_value in self._get_node(value[0])["inputs"].values():
                self._validate_links_are_resolved(upstream_value, visited)

    def _execute_node(self, node_id: str) -> Sequence[Any]:
        node = self._get_node(node_id)
        class_type = node["class_type"]
        title = node.get("_meta", {}).get("title", class_type)
        if class_type not in NODE_CLASSES and class_type not in PRIMITIVE_TYPES:
            raise UnknownOutputError(title)
        if node_id in self._started_node_ids:
            raise UnknownOutputError(title)  # a cycle, or a node whose inputs were unknown before
        self._started_node_ids.add(node_id)
        if class_type in PRIMITIVE_TYPES:
            return [self.resolve_input(node["inputs"]["value"])]

        hidden_inputs = {io.Hidden.unique_id: node_id, io.Hidden.dynprompt: DynamicPrompt(self._prompt)}
        node_class = NODE_CLASSES[class_type].PREPARE_CLASS_CLONE({"hidden_inputs": hidden_inputs})
        for name in node_class.INPUT_TYPES()["required"]:
            if name not in node["inputs"]:
                raise UserError(f"{title} has nothing connected to {name}.")
        inputs = {}
        for name, value in node["inputs"].items():
            if NODE_CLASSES[class_type] is Cache and name in IDENTIFIED_INPUTS:
                self._validate_links_are_resolved(value, set())
            else:
                inputs[name] = self.resolve_input(value)
        if NODE_CLASSES[class_type] is not Cache:
            return tuple(node_class.execute(**inputs).args)
        plan = _plan(node_class.hidden, **inputs)
        return [build_cached_dataset(plan, inputs["dataset"], inputs.get("options"))]
