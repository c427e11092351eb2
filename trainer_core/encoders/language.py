"""transformers' Mistral and Qwen3, in float32 as in ComfyUI, with one matrix in memory at a time."""

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import psutil
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from ..memory.room import get_free_vram
from ..progress import Progress
from ..weights.architecture import HEAD
from ..weights.formats import GGUF
from ..weights.frozen import Weight, load_weight
from ..weights.stored import StoredWeight
from ..weights.tensor_files import CPU
from .batches import in_batches, token_bytes
from .text_files import TABLE, TextModel
from .tokens import CaptionTokenizer


def _unpacked(weight: Weight) -> Tensor:
    """ComfyUI-GGUF unpacks in float16, and 27 layers later that shows in bf16."""
    return weight.unpack(torch.float16 if weight.format in GGUF else torch.float32).float()


class StreamedLinear(torch.nn.Module):
    def __init__(self, stored: StoredWeight, is_interleaved: bool) -> None:
        super().__init__()
        self.stored, self.is_interleaved = stored, is_interleaved

    def forward(self, x: Tensor) -> Tensor:
        y = F.linear(x, _unpacked(load_weight(self.stored, x.device)))
        # llama.cpp takes the two rotary halves of a head in turns.
        return y.unflatten(-1, (-1, HEAD // 2, 2)).transpose(-1, -2).flatten(-3) if self.is_interleaved else y


def _empty_network(model: TextModel) -> Any:
    """ComfyUI reads no config.json either: it has the same constants."""
    kind, eps, theta = ("qwen3", 1e-6, 1e6) if model.is_qwen else ("mistral", 1e-5, 1e9)
    config = transformers.AutoConfig.for_model(
        kind,
        hidden_size=model.width,
        num_hidden_layers=model.taps[-1],
        num_attention_heads=model.rows_of("self_attn.q_proj") // HEAD,
        num_key_value_heads=model.rows_of("self_attn.k_proj") // HEAD,
        head_dim=HEAD,
        rms_norm_eps=eps,
        rope_parameters={"rope_type": "default", "rope_theta": theta},
        sliding_window=None,
        use_cache=False,
    )
    with torch.device("meta"):
        network = transformers.AutoModel.from_config(config, attn_implementation="sdpa")
    network.rotary_emb, network.norm = type(network.rotary_emb)(config), torch.nn.Identity()
    return network.eval()


class LanguageModel:
    def __init__(self, model: TextModel, tokenize: CaptionTokenizer, device: torch.device, progress: Progress) -> None:
        self._model, self._tokenize, self._device, self._progress = model, tokenize, device, progress
        self._network = network = _empty_network(model)
        network.rotary_emb.to(device)
        for layer, stored in model.weights.items():
            name = layer.removeprefix("model.")
            if len(stored.shape) == 1:
                norm = load_weight(stored, device).unpack(torch.float32)
                network.get_submodule(name).weight = torch.nn.Parameter(norm, requires_grad=False)
            elif layer != TABLE:
                is_interleaved = model.header.is_gguf and not model.is_qwen and name.endswith(("q_proj", "k_proj"))
                network.set_submodule(name, StreamedLinear(stored, is_interleaved))

    def encode(self, captions: Iterable[str]) -> Iterator[Tensor]:
        every = [self._tokenize(caption) for caption in captions]  # so that a refusal comes before minutes of work
        free = psutil.virtual_memory().available
        if self._device.type == "cuda":
            free = min(free, get_free_vram(self._device))
        for batch in in_batches(every, free // token_bytes(self._model.width, self._model.rows_of("mlp.up_proj"))):
            rows = self._hidden_states(batch)
            yield from (each[None, : len(tokens)] for each, tokens in zip(rows, batch, strict=True))

    def _hidden_states(self, batch: list[list[int]]) -> Tensor:
        """Attention is causal, so padding on the right changes nothing in a caption's own rows."""
        longest, pad, layers = max(map(len, batch)), self._tokenize.pad, self._network.layers
        tokens = torch.tensor([each + [pad] * (longest - len(each)) for each in batch])
        tapped: list[Tensor] = []

        def after(done: int, hidden: Tensor) -> None:
            self._progress(f"Encoding {len(batch)} of the captions. Layers", done, len(layers))
            if done in self._model.taps:
                tapped.append(hidden.cpu())

        with ExitStack() as hooks:
            for done, layer in enumerate(layers, 1):
                hooks.enter_context(layer.register_forward_hook(lambda _, __, out, done=done: after(done, out)))
            is_seen = (tokens == pad).cumsum(1) == 0
            self._network(inputs_embeds=self._embedded(tokens), attention_mask=is_seen.to(self._device))
        return torch.cat(tapped, -1)

    def _embedded(self, tokens: Tensor) -> Tensor:
        table = load_weight(self._model.weights[TABLE], CPU)
        if table.format in GGUF:  # its blocks come as one run of bytes
            table = dataclasses.replace(table, parts=(table.parts[0].view(table.shape[0], -1),))
        return _unpacked(table.rows(tokens.flatten())).view(*tokens.shape, -1).to(self._device)
