"""ComfyUI's own text encoder, with layers that read their weights from the file each time they run.

The stock loader maps the file copy-on-write and then copies it, for which Windows must commit twice its size: 70 GB
or more for the bf16 Mistral. This holds the embedding table and one matrix.
"""

from pathlib import Path
from typing import Any

import comfy.ops
import comfy.sd
import folder_paths
import torch
import torch.nn.functional as F
from torch import Tensor

from ..trainer_core.errors import UserError
from ..trainer_core.weights.encoder_files import MISTRAL_LAYERS, encoder_weights, layer_number
from ..trainer_core.weights.frozen import Weight, load_weight
from ..trainer_core.weights.header import read_header
from ..trainer_core.weights.stored import StoredWeight
from ..trainer_core.weights.tensor_files import CPU, DTYPES, read_tensor
from .host import check_cancel


class _Streamed(torch.nn.Module):
    stored: StoredWeight

    def __init__(self, *sizes: int, **options: Any) -> None:
        super().__init__()


class StreamedOps(comfy.ops.manual_cast):
    class Linear(_Streamed):
        def forward(self, x: Tensor) -> Tensor:
            check_cancel()
            return F.linear(x, load_weight(self.stored, x.device).unpack(x.dtype))

    class Embedding(_Streamed):
        table: Weight | None = None

        def forward(self, tokens: Tensor, out_dtype: torch.dtype) -> Tensor:
            self.table = self.table or load_weight(self.stored, CPU)
            return self.table.rows(tokens.flatten().cpu()).unpack(out_dtype).view(*tokens.shape, -1).to(tokens.device)


def load_streamed_clip(path: Path) -> Any:
    header = read_header(path)
    is_mistral = "tekken_model" in header.entries
    weights = encoder_weights(header)
    # ComfyUI recognises the model, and its type, from the norms. It builds the short Mistral if the last are absent.
    state = {
        f"{layer}.weight": load_weight(stored, CPU).unpack(DTYPES[stored.float_format])
        if len(stored.shape) == 1
        else torch.empty(0)
        for layer, stored in weights.items()
        if not is_mistral or layer_number(layer) < MISTRAL_LAYERS
    }
    if is_mistral:
        state["tekken_model"] = read_tensor(header.entries["tekken_model"])
    embeddings, options = folder_paths.get_folder_paths("embeddings"), {"custom_operations": StreamedOps}
    clip = comfy.sd.load_text_encoder_state_dicts([state], embeddings, comfy.sd.CLIPType.FLUX2, options)
    for name, module in clip.cond_stage_model.named_modules():
        if isinstance(module, _Streamed) and (layer := name.partition(".transformer.")[2]) != "model.lm_head":
            if layer not in weights:
                raise UserError(f"{path} has no tensor {layer}.weight. Download it again.")
            module.stored = weights[layer]
    return clip
