"""FLUX.2's blocks as residual branches, each one autograd node with a manual backward pass.

A branch computes `x + gate * last(f(first(modulate(x))))`. In a single block, `f` is attention beside SwiGLU. A double
block has one attention branch over both streams, and one SwiGLU branch for each.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...weights.architecture import HEAD
from ..blocks import ALL_TOKENS, BranchLayers, Hold, Pass
from ..positions import Places
from ..regions import attend
from .heads import StreamSpan, TokenLayout, build_token_layout, write_heads, write_heads_backward
from .linear import FusedLinear
from .modulation import modulate, modulate_backward
from .output import MatmulOutput, materialize_output, write_output
from .swiglu import write_swiglu, write_swiglu_backward


@dataclass
class _Stream:
    """One stream's layers in a branch, and its activations while they are alive."""

    first: FusedLinear
    last: FusedLinear
    norms: Sequence[Tensor]
    shift: Tensor
    scale: Tensor
    gate: Tensor
    span: StreamSpan
    projected: MatmulOutput | None = None
    """The first layer's output. The backward pass overwrites it with its gradient."""

    @property
    def attention_width(self) -> int:
        return self.first.input_width if self.norms else 0

    @property
    def mlp_width(self) -> int:
        return self.last.input_width - self.attention_width

    def get_projected(self) -> MatmulOutput:
        assert self.projected is not None
        return self.projected


class _Branch:
    def __init__(self, streams: Sequence[_Stream], layout: TokenLayout, how: Pass, output_tokens: slice) -> None:
        self._streams = streams
        self._layout = layout
        self._hold = how.hold if torch.is_grad_enabled() else Hold.INPUT
        self._keep_dequantized = how.unpack_once and len(streams) == 1
        self._output_tokens = output_tokens
        self._has_attention = bool(streams[0].norms)
        self._attention_graph: tuple[Tensor, list[Tensor]] | None = None

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        for stream, x in zip(self._streams, inputs, strict=True):
            stream.projected = stream.first.forward(*modulate(x, stream.shift, stream.scale))
        attended = self._attend(record_graph=self._hold is Hold.ALL)
        return tuple(self._finish_forward(*pair, attended) for pair in zip(self._streams, inputs, strict=True))

    def _finish_forward(self, stream: _Stream, x: Tensor, attended: MatmulOutput | None) -> Tensor:
        hidden = x.new_empty(*x.shape[:2], stream.last.input_width)
        row_maxima = stream.last.allocate_row_maxima(x)
        self._copy_attended(attended, stream, hidden, row_maxima)
        if stream.mlp_width:
            write_swiglu(stream.get_projected(), stream.mlp_width, hidden, row_maxima)
        if self._hold is Hold.INPUT:
            stream.projected = None

        hidden = hidden[:, self._output_tokens].contiguous()
        residual = x[:, self._output_tokens].contiguous()
        if row_maxima is not None:
            row_maxima = row_maxima[:, self._output_tokens].contiguous()
        update = stream.last.forward(hidden, row_maxima)
        return write_output(update, torch.empty_like(residual), gate=stream.gate, residual=residual)

    def _attend(self, record_graph: bool) -> MatmulOutput | None:
        if not self._has_attention:
            return None
        batch_size, token_count = self._layout.position_counts.shape
        position_count = len(self._layout.key_rotations)
        template = self._streams[0].gate
        head_count = template.shape[2] // HEAD
        lengths = token_count, position_count, position_count
        heads = [template.new_empty(batch_size, length, head_count, HEAD) for length in lengths]
        for stream in self._streams:
            write_heads(stream.get_projected(), stream.norms, self._layout, stream.span, heads)
        with torch.set_grad_enabled(record_graph):
            attended = attend(*(tensor.requires_grad_(record_graph) for tensor in heads))
        if record_graph:
            self._attention_graph = attended, heads
        return MatmulOutput(attended.detach().contiguous())

    @staticmethod
    def _copy_attended(
        attended: MatmulOutput | None, stream: _Stream, hidden: Tensor, row_maxima: Tensor | None = None
    ) -> None:
        if attended:
            out = hidden[..., : stream.attention_width]
            write_output(attended, out, source_offset=stream.span.token_offset, row_maxima=row_maxima)

    def backward(self, inputs: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> list[Tensor]:
        streams = self._streams
        modulated_inputs = [self._recompute(*pair) for pair in zip(streams, inputs, strict=True)]
        row_maxima = [stream.first.allocate_row_maxima(x) for stream, x in zip(streams, inputs, strict=True)]
        grad_attended = self._backward_last_layers(grad_outputs, row_maxima)
        if grad_attended is not None:
            self._backward_attention(grad_attended, row_maxima)
            del grad_attended

        grad_inputs = []
        for index, (stream, x) in enumerate(zip(streams, inputs, strict=True)):
            grad_modulated = stream.first.backward(stream.get_projected().values, row_maxima[index])
            stream.projected = None
            stream.first.accumulate_down_gradient(modulated_inputs[index])
            grad_residual = self._pad_to_all_tokens(grad_outputs[index], x.shape[1])
            grad_inputs.append(
                modulate_backward(x, stream.scale, materialize_output(grad_modulated, x.dtype), grad_residual)
            )
        return grad_inputs

    def _recompute(self, stream: _Stream, x: Tensor) -> Tensor:
        """Restore `stream.projected`, and return the first layer's input."""
        modulated, row_maxima = modulate(x, stream.shift, stream.scale)
        if stream.projected is None:
            stream.projected = stream.first.forward(modulated, row_maxima, self._keep_dequantized)
        return modulated

    def _backward_last_layers(
        self, grad_outputs: Sequence[Tensor], row_maxima: Sequence[Tensor | None]
    ) -> Tensor | None:
        """Differentiate the last layers and SwiGLU. Returns the gradient of attention's output."""
        # The matmuls come first, so that no dequantized weight is alive beside attention's activations.
        grad_hiddens = [self._compute_hidden_gradient(*pair) for pair in zip(self._streams, grad_outputs, strict=True)]
        attended = None
        if self._attention_graph:
            attended = MatmulOutput(self._attention_graph[0].detach().contiguous())
        else:
            attended = self._attend(record_graph=True)
        grad_attended = torch.empty_like(attended.values) if attended else None

        for stream, grad_hidden, maxima in zip(self._streams, grad_hiddens, row_maxima, strict=True):
            # Each part of this buffer is replaced by the last layer's input once its gradient has been read.
            hidden = grad_hidden.values
            if grad_attended is not None:
                write_output(grad_hidden, grad_attended.narrow(1, stream.span.token_offset, hidden.shape[1]))
            self._copy_attended(attended, stream, hidden)
            if stream.mlp_width:
                factors = stream.first.get_gradient_factors()
                write_swiglu_backward(stream.get_projected(), stream.mlp_width, grad_hidden, maxima, factors)
            stream.last.accumulate_down_gradient(hidden[:, self._output_tokens])
        return grad_attended

    def _compute_hidden_gradient(self, stream: _Stream, grad_output: Tensor) -> MatmulOutput:
        row_maxima = stream.last.allocate_row_maxima(grad_output)
        grad_update = write_output(
            MatmulOutput(grad_output),
            torch.empty_like(grad_output),
            gate=stream.gate,
            row_maxima=row_maxima,
            operand_factors=stream.last.get_gradient_factors(),
        )
        grad_hidden = stream.last.backward(grad_update, row_maxima)
        if self._output_tokens == ALL_TOKENS:
            return grad_hidden
        token_count = stream.get_projected().values.shape[1]
        return MatmulOutput(self._pad_to_all_tokens(materialize_output(grad_hidden, grad_output.dtype), token_count))

    def _backward_attention(self, grad_attended: Tensor, row_maxima: Sequence[Tensor | None]) -> None:
        assert self._attention_graph
        grad_heads = [grad.contiguous() for grad in torch.autograd.grad(*self._attention_graph, grad_attended)]
        self._attention_graph = None
        for stream, maxima in zip(self._streams, row_maxima, strict=True):
            factors = stream.first.get_gradient_factors()
            projected = stream.get_projected()
            write_heads_backward(projected, stream.norms, self._layout, stream.span, grad_heads, maxima, factors)

    def _pad_to_all_tokens(self, gradient: Tensor, token_count: int) -> Tensor:
        if self._output_tokens == ALL_TOKENS:
            return gradient
        return F.pad(gradient, (0, 0, self._output_tokens.start, token_count - self._output_tokens.stop))


class _BranchFunction(torch.autograd.Function):
    """The adapters' tensors are inputs only so that autograd reaches this node and runs their hooks after it."""

    @staticmethod
    def forward(ctx: Any, branch: _Branch, input_count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.branch = branch
        ctx.adapter_tensor_count = len(tensors) - input_count
        ctx.save_for_backward(*tensors[:input_count])
        return branch.forward(tensors[:input_count])

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        grad_inputs = ctx.branch.backward(ctx.saved_tensors, [grad.contiguous() for grad in grad_outputs])
        del ctx.branch
        return None, None, *grad_inputs, *[None] * ctx.adapter_tensor_count


class FusedBranchRunner:
    """Runs the residual branches of one forward pass."""

    def __init__(
        self, compute_weights: Mapping[Tensor, Tensor], places: Places, batch_size: int, dtype: torch.dtype
    ) -> None:
        self._compute_weights = compute_weights
        self._layout = build_token_layout(places, batch_size, dtype)

    def __call__(
        self, how: Pass, layers: Sequence[BranchLayers], inputs: Sequence[Tensor], output_tokens: slice = ALL_TOKENS
    ) -> tuple[Tensor, ...]:
        # The first stream begins with the text, so it has the positions that padding compression adds.
        added_position_count = len(self._layout.key_rotations) - self._layout.position_counts.shape[1]
        first_token_count = inputs[0].shape[1]
        spans = [StreamSpan(0, 0, first_token_count + added_position_count)]
        spans += [StreamSpan(first_token_count, spans[0].position_count, x.shape[1]) for x in inputs[1:]]

        streams = []
        adapter_tensors: list[Tensor] = []
        for branch_layers, span in zip(layers, spans, strict=True):
            first = FusedLinear(branch_layers.first, how.product, self._compute_weights)
            last = FusedLinear(branch_layers.last, how.product, self._compute_weights)
            norms = [weight.unpack(inputs[0].dtype) for weight in branch_layers.norm_weights]
            shift, scale, gate = branch_layers.modulation
            streams.append(_Stream(first, last, norms, shift, scale, gate, span))
            adapter_tensors += [tensor for layer in (first, last) if layer.adapter for tensor in layer.adapter.tensors]

        branch = _Branch(streams, self._layout, how, output_tokens)
        contiguous_inputs = [x.contiguous() for x in inputs]
        outputs: tuple[Tensor, ...] = _BranchFunction.apply(branch, len(inputs), *contiguous_inputs, *adapter_tensors)
        return outputs
