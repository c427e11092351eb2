"""The device tensors of one forward pass, in a form that a CUDA graph can replace with its own."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..model.folding import join_texts
from ..model.positions import Fold
from ..model.transformer import Method, Transformer
from .batches import Batch
from .flow import Velocity, flow_losses


class PassInputs(NamedTuple):
    text: Tensor
    fold: Fold | None
    latents: Tensor
    noise: Tensor
    t: Tensor
    modulation: Tensor
    masks: Tensor
    weights: Tensor
    references: list[Tensor]

    @classmethod
    def from_batch(cls, batch: Batch, padding_token_count: int) -> "PassInputs":
        text, fold = join_texts(batch.texts, padding_token_count)
        per_image_tensors = batch.latents, batch.noise, batch.t, batch.modulation, batch.masks, batch.weights
        return cls(text, fold, *per_image_tensors, list(batch.references))

    @property
    def row_count(self) -> int:
        """The number of tokens in the whole batch."""
        image_token_count = sum(x.shape[2] * x.shape[3] for x in (self.latents, *self.references))
        return len(self.text) * (self.text.shape[1] + image_token_count)

    def get_tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(self) if leaf is not None]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "PassInputs":
        """Return a copy that holds `tensors`, which are in the order of `get_tensors`."""
        replacements = iter(tensors)
        inputs: PassInputs = tree_map_only(Tensor, lambda _: next(replacements), self)
        return inputs

    def compute_losses(self, model: Transformer, method: Method, teacher: Transformer | None = None) -> Tensor:
        """Return each image's loss, against the true velocity or against the prediction of `teacher`."""

        def bind_inputs(network: Transformer) -> Velocity:
            return lambda x, t: network.predict(x, self.text, self.modulation, method, self.fold, self.references)

        teacher_velocity = bind_inputs(teacher) if teacher else None
        return flow_losses(bind_inputs(model), self.latents, self.noise, self.t, self.masks, teacher_velocity)
