"""What a problem adds to its sum of squared errors."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Penalty(NamedTuple):
    """`ridge * sum(coef²)`. The intercept is never penalised.

    Code that only rearranges a batch goes through `tensors` and `map`, and so need not know the terms.
    """

    ridge: Tensor | float = 0.0  # (B, 1, 1), or (B, 1, K) until the ladder has separated the targets

    @property
    def tensors(self) -> list[Tensor]:
        """The terms that may differ from one problem to another."""
        return [self.ridge] if isinstance(self.ridge, Tensor) else []

    @property
    def has_ridge(self) -> bool:
        """Whether any problem may have a ridge."""
        return isinstance(self.ridge, Tensor) or self.ridge > 0

    @property
    def per_target(self) -> bool:
        """Whether each target has a penalty of its own."""
        return isinstance(self.ridge, Tensor) and self.ridge.shape[-1] > 1

    def map(self, function: Callable[[Tensor], Tensor]) -> "Penalty":
        """With `function` applied to each of the `tensors`."""
        return Penalty(function(self.ridge)) if isinstance(self.ridge, Tensor) else self


NO_PENALTY = Penalty()
