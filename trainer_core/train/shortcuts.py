"""The ways of computing a step that are faster but not exact."""

from dataclasses import dataclass

EXACT_PRODUCTS = "bf16"
STAND_INS = (32, 96)
"""The sizes of fold that the probe tries."""


@dataclass(frozen=True)
class Shortcuts:
    products: str = EXACT_PRODUCTS
    stand_ins: int = 0
    """The rows that dev's padding is folded into. 0 leaves it unfolded."""

    @property
    def eight_bit(self) -> bool:
        return self.products != EXACT_PRODUCTS

    @property
    def names(self) -> list[str]:
        """The one that was added last comes last."""
        folding = f"padding folded into {self.stand_ins} rows"
        return [folding] * bool(self.stand_ins) + [f"{self.products} products"] * self.eight_bit

    def without_last(self) -> "Shortcuts":
        return Shortcuts(stand_ins=self.stand_ins) if self.eight_bit else EXACT

    def __str__(self) -> str:
        return " and ".join(self.names) or "exact arithmetic"


EXACT = Shortcuts()
