"""One use of a frozen linear layer and its LoRA in a fused block, from the forward pass to the weight gradients."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..linear import Linear
from ..products import EightBitProduct, Product
from .operand import GradientUpdate, Projection, Quantization, process_operand
from .output import MatmulOutput


class FusedLinear:
    """LoRA gradients are added directly to the `.grad` of the adapter's tensors, which must exist."""

    def __init__(self, layer: Linear, product: Product, compute_weights: Mapping[Tensor, Tensor]) -> None:
        """`compute_weights` maps each adapter tensor to its copy in the compute dtype."""
        self.output_width, self.input_width = layer.weight.shape
        self.adapter = layer.adapter
        self._weight = layer.weight
        self._quantized_matmul = product if isinstance(product, EightBitProduct) else None
        self._compute_weights = compute_weights
        self._lora_hidden: Tensor | None = None
        self._grad_lora_hidden: Tensor | None = None
        self._dequantized: Tensor | None = None

    def allocate_row_maxima(self, x: Tensor) -> Tensor | None:
        """Return zeros for the kernels that produce this layer's next operand, which has the rows of `x`."""
        if not self._quantized_matmul:
            return None
        return x.new_zeros(x.shape[:2], dtype=torch.int32)

    def get_gradient_factors(self) -> Tensor | None:
        """Return the weight's row factors, by which the output gradient is divided before it is quantized."""
        if not self._quantized_matmul:
            return None
        return self._weight.get_row_factors(self._quantized_matmul.dtype)

    def forward(self, x: Tensor, row_maxima: Tensor | None, keep_dequantized: bool = False) -> MatmulOutput:
        """A second call recomputes the output, and reuses the first call's LoRA projection."""
        projection = None
        lora_weight = None
        if self.adapter:
            lora_weight = self._compute_weights[self.adapter.up].T
            if self._lora_hidden is None:
                projection = Projection(self._compute_weights[self.adapter.down], self.adapter.scale)
        quantization = self._allocate_operand(x, row_maxima, None)
        lora_hidden = process_operand(x.flatten(0, 1), quantization, projection)
        if projection:
            self._lora_hidden = lora_hidden
        if keep_dequantized:
            self._dequantized = self._weight.unpack(x.dtype)
        return self._multiply(x, quantization, self._lora_hidden, lora_weight, is_backward=False)

    def backward(self, grad_output: Tensor, row_maxima: Tensor | None) -> MatmulOutput:
        """Return the input's gradient, and add to the gradient of `lora_B`."""
        projection = None
        update = None
        lora_weight = None
        if self.adapter:
            assert self._lora_hidden is not None and self.adapter.up.grad is not None
            projection = Projection(self._compute_weights[self.adapter.up].T, self.adapter.scale)
            update = GradientUpdate(self._lora_hidden, self.adapter.up.grad.T)
            lora_weight = self._compute_weights[self.adapter.down]
        quantization = self._allocate_operand(grad_output, row_maxima, self.get_gradient_factors())
        self._grad_lora_hidden = process_operand(grad_output.flatten(0, 1), quantization, projection, update)
        grad_input = self._multiply(grad_output, quantization, self._grad_lora_hidden, lora_weight, is_backward=True)
        self._dequantized = None
        return grad_input

    def accumulate_down_gradient(self, x: Tensor) -> None:
        """After `backward`, add to the gradient of `lora_A`. `x` is the forward pass's input."""
        if self.adapter:
            assert self._grad_lora_hidden is not None and self.adapter.down.grad is not None
            update = GradientUpdate(self._grad_lora_hidden, self.adapter.down.grad)
            process_operand(x.flatten(0, 1).contiguous(), update=update)

    def _allocate_operand(self, x: Tensor, row_maxima: Tensor | None, factors: Tensor | None) -> Quantization | None:
        if not self._quantized_matmul:
            return None
        assert row_maxima is not None
        rows = x.flatten(0, 1)
        row_scales = x.new_empty(len(rows), dtype=torch.float32)
        return Quantization(row_maxima, factors, self._quantized_matmul.allocate_operand(rows), row_scales)

    def _multiply(
        self,
        x: Tensor,
        quantization: Quantization | None,
        lora_hidden: Tensor | None,
        lora_weight: Tensor | None,
        is_backward: bool,
    ) -> MatmulOutput:
        shape = (*x.shape[:2], -1)
        matmul = self._quantized_matmul
        if not matmul or not quantization:
            matrix = self._weight.unpack(x.dtype) if self._dequantized is None else self._dequantized
            values = x @ (matrix if is_backward else matrix.T)
            return MatmulOutput(values, None, None, lora_hidden, lora_weight)

        row_scales = quantization.row_scales
        if matmul.dtype == torch.float8_e4m3fn:
            values, column_factors = matmul.multiply_unscaled(quantization.out, self._weight, x.dtype, is_backward)
            values = values[: len(row_scales)].view(shape)
            return MatmulOutput(values, row_scales, column_factors, lora_hidden, lora_weight)

        # An int32 result would double the memory of a cached activation, so int8 applies its scales at once.
        if lora_hidden is None or lora_weight is None:
            lora_hidden = x.new_empty(len(row_scales), 0)
            lora_weight = x.new_empty(0, self.input_width if is_backward else self.output_width)
        values = matmul.multiply(quantization.out, row_scales, self._weight, lora_hidden, lora_weight, is_backward)
        return MatmulOutput(values.view(shape))
