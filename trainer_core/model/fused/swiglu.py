"""The MLP's activation. Its gate and value are the last columns of the first linear layer's output."""

import triton
import triton.language as tl
from torch import Tensor

from .output import MatmulOutput, Tile, get_offsets, load_output, update_row_maxima

FORWARD_TILE = Tile(64, 64, 4)
BACKWARD_TILE = Tile(64, 64, 4)


@triton.jit
def _get_tile(
    row_count: int, ROW_COUNT: tl.constexpr, COLUMN_COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's rows clamped to the range, its columns, and the mask of rows that exist."""
    rows = tl.program_id(1) * ROW_COUNT + tl.arange(0, ROW_COUNT)
    columns = tl.program_id(0) * COLUMN_COUNT + tl.arange(0, COLUMN_COUNT)
    return tl.minimum(rows, row_count - 1), columns, rows < row_count


@triton.jit(do_not_specialize=["row_count"])
def swiglu_kernel(
    values: tl.tensor,
    row_scales: tl.tensor,
    column_factors: tl.tensor,
    lora_hidden: tl.tensor,
    lora_weight: tl.tensor,
    hidden: tl.tensor,
    row_maxima: tl.tensor,
    width: tl.tensor,
    hidden_width: tl.tensor,
    mlp_width: tl.tensor,
    row_count: int,
    RANK: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
    ROW_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
) -> None:
    rows, columns, row_mask = _get_tile(row_count, ROW_COUNT, COLUMN_COUNT)
    value_columns = width - mlp_width + columns
    gate_columns = value_columns - mlp_width
    gate = load_output(
        values, row_scales, column_factors, lora_hidden, lora_weight, rows, gate_columns, width, RANK, IS_TRANSPOSED
    )
    value = load_output(
        values, row_scales, column_factors, lora_hidden, lora_weight, rows, value_columns, width, RANK, IS_TRANSPOSED
    )
    activated = gate * tl.sigmoid(gate) * value
    update_row_maxima(row_maxima, None, activated, rows, columns, row_mask)
    offsets = get_offsets(rows, hidden_width - mlp_width + columns, hidden_width)
    tl.store(hidden + offsets, activated.to(hidden.dtype.element_ty), row_mask[:, None])


@triton.jit(do_not_specialize=["row_count"])
def swiglu_backward_kernel(
    values: tl.tensor,
    row_scales: tl.tensor,
    column_factors: tl.tensor,
    lora_hidden: tl.tensor,
    lora_weight: tl.tensor,
    grad_values: tl.tensor,
    grad_row_scales: tl.tensor,
    grad_column_factors: tl.tensor,
    grad_lora_hidden: tl.tensor,
    grad_lora_weight: tl.tensor,
    row_maxima: tl.tensor,
    operand_factors: tl.tensor,
    width: tl.tensor,
    hidden_width: tl.tensor,
    mlp_width: tl.tensor,
    row_count: int,
    RANK: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
    GRAD_RANK: tl.constexpr,
    GRAD_IS_TRANSPOSED: tl.constexpr,
    ROW_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
) -> None:
    rows, columns, row_mask = _get_tile(row_count, ROW_COUNT, COLUMN_COUNT)
    value_columns = width - mlp_width + columns
    gate_columns = value_columns - mlp_width
    hidden_columns = hidden_width - mlp_width + columns
    gate = load_output(
        values, row_scales, column_factors, lora_hidden, lora_weight, rows, gate_columns, width, RANK, IS_TRANSPOSED
    )
    value = load_output(
        values, row_scales, column_factors, lora_hidden, lora_weight, rows, value_columns, width, RANK, IS_TRANSPOSED
    )
    grad = load_output(
        grad_values, grad_row_scales, grad_column_factors, grad_lora_hidden, grad_lora_weight,
        rows, hidden_columns, hidden_width, GRAD_RANK, GRAD_IS_TRANSPOSED,
    )  # fmt: skip
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    grad_gate = grad * value * (sigmoid + silu * (1 - sigmoid))
    grad_value = grad * silu
    update_row_maxima(row_maxima, operand_factors, grad_gate, rows, gate_columns, row_mask)
    update_row_maxima(row_maxima, operand_factors, grad_value, rows, value_columns, row_mask)

    tl.debug_barrier()  # the stores overwrite what other threads load
    dtype: tl.constexpr = values.dtype.element_ty
    store_mask = row_mask[:, None]
    tl.store(values + get_offsets(rows, gate_columns, width), grad_gate.to(dtype), store_mask)
    tl.store(values + get_offsets(rows, value_columns, width), grad_value.to(dtype), store_mask)
    tl.store(grad_values + get_offsets(rows, hidden_columns, hidden_width), (silu * value).to(dtype), store_mask)


def write_swiglu(projected: MatmulOutput, mlp_width: int, hidden: Tensor, row_maxima: Tensor | None) -> None:
    """Write the activation to the last `mlp_width` columns of `hidden`."""
    batch_size, token_count, width = projected.values.shape
    row_count = batch_size * token_count
    grid = mlp_width // FORWARD_TILE.column_count, triton.cdiv(row_count, FORWARD_TILE.row_count)
    swiglu_kernel[grid](
        *projected, hidden, row_maxima, width, hidden.shape[2], mlp_width, row_count, *projected.layout,
        FORWARD_TILE.row_count, FORWARD_TILE.column_count, num_warps=FORWARD_TILE.warp_count,
    )  # fmt: skip


def write_swiglu_backward(
    projected: MatmulOutput,
    mlp_width: int,
    grad_hidden: MatmulOutput,
    row_maxima: Tensor | None,
    operand_factors: Tensor | None,
) -> None:
    """Overwrite the MLP's columns: in `projected` with their gradient, and in `grad_hidden` with the activation."""
    batch_size, token_count, width = projected.values.shape
    row_count = batch_size * token_count
    grid = mlp_width // BACKWARD_TILE.column_count, triton.cdiv(row_count, BACKWARD_TILE.row_count)
    swiglu_backward_kernel[grid](
        *projected, *grad_hidden, row_maxima, operand_factors, width, grad_hidden.values.shape[2], mlp_width, row_count,
        *projected.layout, *grad_hidden.layout,
        BACKWARD_TILE.row_count, BACKWARD_TILE.column_count, num_warps=BACKWARD_TILE.warp_count,
    )  # fmt: skip
