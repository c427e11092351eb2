"""A weight that stays packed, and is unpacked for each product."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .formats import FLOATS, SCALED
from .stored import StoredWeight
from .tensor_files import KINDS, read_tensor
from .unpack import DECODERS

ROTATION_PIECE = 2**24
LARGEST = {torch.float8_e4m3fn: 448.0, torch.int8: 127.0}
"""Of each type that 8-bit products take."""
LEAST_PEAK = 1e-30
"""Keeps a row of zeros from dividing by zero."""

Kernel = Callable[[Sequence[Tensor], Tensor, Tensor | None], None]
"""Fills a matrix, which may be transposed, from a weight's parts, with each row times its factor if there are any."""


def row_steps(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """What one unit of `dtype` is worth in each row, when the row's largest value fills the type's range."""
    peaks: Tensor = torch.linalg.vector_norm(matrix, torch.inf, dim=-1)
    return peaks.float().clamp_min_(LEAST_PEAK) / LARGEST[dtype]


def to_eight_bits(values: Tensor, dtype: torch.dtype) -> Tensor:
    values = values.clamp(-LARGEST[dtype], LARGEST[dtype])
    return (values if dtype.is_floating_point else values.round_()).to(dtype)


@dataclass
class Weight:
    format: str
    shape: tuple[int, ...]
    parts: tuple[Tensor, ...]
    rotation: int = 0
    input_scale: Tensor | None = None
    kernel: Kernel | None = None
    """Takes the place of the format's torch decoder."""
    fetch: Callable[[], None] | None = None
    """Fills `parts`, for a weight that is streamed from RAM."""
    _factors: dict[torch.dtype, Tensor] = dataclasses.field(default_factory=dict, init=False)
    _cache: dict[tuple[torch.dtype, bool], Tensor] = dataclasses.field(default_factory=dict, init=False)
    """Dequantized copies, by dtype and by whether they are column-major."""

    @classmethod
    def plain(cls, tensor: Tensor) -> "Weight":
        return cls(KINDS[tensor.dtype], tuple(tensor.shape), (tensor,))

    def unpack(self, dtype: torch.dtype) -> Tensor:
        if (dtype, False) in self._cache:
            return self._cache[dtype, False]
        if self.fetch:
            self.fetch()
        if self.format in FLOATS:
            return self.parts[0].to(dtype)
        out = torch.empty(self.shape, dtype=dtype, device=self.parts[0].device)
        if self.kernel:
            self.kernel(self.parts, out, None)
        else:
            DECODERS[self.format](self.parts, out.view(-1))
        if self.rotation:
            turn_back = _hadamard(self.rotation, dtype, out.device)
            for piece in out.view(-1).split(ROTATION_PIECE):
                piece.copy_((piece.view(-1, self.rotation) @ turn_back).view(-1))
        if self.input_scale is not None:
            self.input_scale = self.input_scale.to(out.device)  # a streamed weight's starts in RAM
            out.mul_(self.input_scale)
        return out

    def get_row_factors(self, dtype: torch.dtype) -> Tensor:
        """Return the factor by which each row fills the range of the 8-bit `dtype`."""
        if dtype not in self._factors:
            self._factors[dtype] = 1 / row_steps(self.unpack(torch.bfloat16), dtype)
        return self._factors[dtype]

    def fill_cache(self, dtype: torch.dtype) -> None:
        """Keep the matrix as matmuls in `dtype` read it. 8-bit matmuls need one layout for each direction."""
        if dtype not in LARGEST:
            self._cache[dtype, False] = self.unpack(dtype)
            return
        for transposed in (False, True):
            self._cache[dtype, transposed] = self.operand(dtype, transposed)[0]

    def clear_cache(self) -> None:
        self._cache.clear()

    def operand(self, dtype: torch.dtype, transposed: bool) -> tuple[Tensor, Tensor]:
        """The matrix in 8 bits, and what each row was multiplied by. `transposed` lays it out column by column."""
        factors = self.get_row_factors(dtype)
        if (dtype, transposed) in self._cache:
            return self._cache[dtype, transposed], factors
        rows, width = self.shape
        out = torch.empty_strided(
            self.shape, (1, rows) if transposed else (width, 1), dtype=dtype, device=factors.device
        )
        if not self.kernel:
            return out.copy_(to_eight_bits(self.unpack(torch.float32) * factors[:, None], dtype)), factors
        if (
            self.rotation or self.input_scale is not None
        ):  # these change the weights after decoding, which takes a second pass
            from .kernels import KERNELS

            KERNELS["BF16"]([self.unpack(torch.bfloat16)], out, factors)
        else:
            if self.fetch:
                self.fetch()
            self.kernel(self.parts, out, factors)
        return out, factors

    def rows(self, chosen: slice | Tensor) -> "Weight":
        """Some rows of a matrix of floats, or of one in ComfyUI's formats."""
        parts = tuple(part.view(torch.uint8)[chosen].view(part.dtype) for part in self.parts)  # fp8 has no indexing
        return dataclasses.replace(self, shape=(len(parts[0]), *self.shape[1:]), parts=parts)


@functools.cache
def _hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """ComfyUI's rotation. It is its own inverse, and its entries are exact in bf16."""
    four = (1 - 2 * torch.eye(4).flip(0)) / 2
    return functools.reduce(torch.kron, [four] * (size.bit_length() // 2)).to(device, dtype)


def load_weight(stored: StoredWeight, device: torch.device) -> Weight:
    parts = [read_tensor(entry, device) for entry in stored.parts]
    if stored.format in FLOATS and len(parts) > 1:
        parts = [torch.cat(parts).to(parts[0].dtype)]
    elif stored.format in SCALED:
        parts = _row_by_row(stored, *parts)
    input_scale = read_tensor(stored.input_scale, device) if stored.input_scale else None
    return Weight(stored.format, stored.shape, tuple(parts), stored.rotation, input_scale)


def _row_by_row(stored: StoredWeight, codes: Tensor, *scales: Tensor) -> list[Tensor]:
    """Lay out ComfyUI's scales as the decoders take them, with a row for each row of the matrix."""
    rows = len(codes)

    def per_row(scale: Tensor) -> Tensor:
        return scale.float().view(-1, 1).expand(rows, 1).contiguous()

    def untiled(scale: Tensor) -> Tensor:
        # cuBLAS keeps tiles of 128 rows by 4 scales, with the rows of a tile interleaved 32 apart.
        return scale.view(torch.uint8).view(rows // 128, -1, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(rows, -1)

    if stored.format == "mxfp8":  # a scale is a bare exponent, as bf16 has one
        return [codes, (untiled(scales[0]).short() << 7).view(torch.bfloat16)]
    if stored.format == "nvfp4":
        return [codes, untiled(scales[0]).view(torch.float8_e4m3fn), per_row(scales[1])]
    return [codes, per_row(scales[0] if scales else torch.ones(1, device=codes.device))]
