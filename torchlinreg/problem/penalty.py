"""What a problem adds to its sum of squared errors, and the bounds on its coefficients."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Penalty(NamedTuple):
    """`sum(weights * (ridge * coef² / 2 + lasso * |coef|))`, beside half the squared errors, for lower ≤ coef ≤ upper.

    The intercept is never penalised. Each tensor is float64 and broadcasts to (B, D, K). Code that only rearranges a
    batch goes through `tensors` and `map`, and so need not know the terms.
    """

    ridge: Tensor | float = 0.0  # (B, 1, 1), or (B, 1, K) until the ladder has separated the targets
    lasso: Tensor | None = None  # (B, 1, 1 or K)
    weights: Tensor | None = None  # (B, D, 1)
    lower: Tensor | None = None  # (B, 1 or D, 1)
    upper: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        """The terms that may differ from one problem to another."""
        return [term for term in self if isinstance(term, Tensor)]

    @property
    def has_ridge(self) -> bool:
        """Whether any problem may have a ridge."""
        return isinstance(self.ridge, Tensor) or self.ridge > 0

    @property
    def is_smooth(self) -> bool:
        """Whether there is neither a lasso nor a bound, so that the answer has a closed form."""
        return self.lasso is None and self.lower is None and self.upper is None

    @property
    def is_plain(self) -> bool:
        """Whether it is at most one ridge for all features, which is all that the ladder and its kernels know."""
        return self.weights is None and self.is_smooth

    @property
    def per_target(self) -> bool:
        """Whether each target has a penalty of its own."""
        return any([term.shape[-1] > 1 for term in self.tensors])  # noqa: C419  (Dynamo cannot trace a generator)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Penalty":
        """With `function` applied to each of the `tensors`."""
        ridge = function(self.ridge) if isinstance(self.ridge, Tensor) else self.ridge
        return Penalty(ridge, *[None if term is None else function(term) for term in self[1:]])

    def some_targets(self, which: slice | Tensor) -> "Penalty":
        return self.map(lambda term: term[..., which] if term.shape[-1] > 1 else term)

    def times(self, factor: Tensor | float) -> "Penalty":
        """For a sum of squared errors that is multiplied by `factor`, a number or (B, 1, 1)."""
        lasso = None if self.lasso is None else self.lasso * factor
        return self._replace(ridge=self.ridge * factor if self.has_ridge else 0.0, lasso=lasso)

    def by_feature(self, strength: Tensor | float | None, like: Tensor) -> Tensor:
        """The `ridge` or the `lasso`, times the weights. A number goes to the device of the float64 `like`."""
        strength = strength if isinstance(strength, Tensor) else like.new_full((1,) * like.ndim, strength or 0.0)
        return strength if self.weights is None else strength * self.weights

    def clamp(self, coef: Tensor) -> Tensor:
        """The allowed values nearest to `coef` (B, D, K)."""
        return coef if self.lower is None and self.upper is None else coef.clamp(self.lower, self.upper)

    def value(self, coef: Tensor) -> Tensor:
        """(B, K), at the float64 `coef` (B, D, K)."""
        squares = (self.by_feature(self.ridge, coef).sqrt() * coef).square()
        return (squares / 2 + self.by_feature(self.lasso, coef) * coef.abs()).sum(-2)


NO_PENALTY = Penalty()


class PenalisedFits(NamedTuple):
    """Small problems for a back end's `active_set`: J fits to each of b designs, each along a path of A lassos.

    A fit minimises `|design @ coef - target|² / 2` plus a `Penalty`. All tensors are float64, of any strides.
    """

    design: Tensor  # (b, m, D), the factor of a `Triangle`
    floors: Tensor  # (b, D); a column was rounded against hypot(its norm, its floor)
    targets: Tensor  # (b, J, m)
    lassos: Tensor  # (b, J, A); each starts from the answer for the one before
    weights: Tensor  # (b, J, D), of the lasso
    lower: Tensor  # (b, J, D)
    upper: Tensor  # (b, J, D)
    start: Tensor  # (b, J, D), finite; the search begins at the allowed values nearest to it
    ridges: Tensor | None  # (b, J, D), with their weights
    cutoff: float  # of the rank rule

    @staticmethod
    def of(
        factor: Tensor, floors: Tensor, cutoff: float, penalty: Penalty, lassos: Tensor | None, start: Tensor | None
    ) -> "PenalisedFits":
        """From a factor (b, m, D + J), whose targets may be one for all, and a penalty over a flat batch.

        Paths of `lassos` take the place of the penalty's own.
        """
        (count, features), zero = floors.shape, factor.new_zeros(1, 1, 1)
        design, targets = factor.tensor_split([features], 2)
        if lassos is None:
            lassos = zero if penalty.lasso is None else penalty.lasso.mT
        fits = max(targets.shape[2], lassos.shape[1], *(term.shape[2] for term in penalty.tensors), 0)

        def lines(term: Tensor | None, default: float) -> Tensor:
            return (torch.full_like(zero, default) if term is None else term).mT.expand(count, fits, features)

        return PenalisedFits(
            design, floors, targets.mT.expand(-1, fits, -1), lassos.expand(count, fits, -1),
            lines(penalty.weights, 1.0), lines(penalty.lower, -math.inf), lines(penalty.upper, math.inf),
            lines(start, 0.0), lines(penalty.by_feature(penalty.ridge, zero), 0.0) if penalty.has_ridge else None,
            cutoff,
        )  # fmt: skip

    @property
    def height(self) -> int:
        """The rows that the method works on: the design's, one for each ridge, and a spare one if it is wide."""
        rows, features = self.design.shape[1:]
        return rows + features * (self.ridges is not None) + (rows < features)


class Minimisers(NamedTuple):
    """The answers to `PenalisedFits`."""

    coef: Tensor  # (b, J, A, D); NaN where the design or the target is not finite
    ranks: Tensor  # (b, J, A), of the free columns
    refused: Tensor  # (b, J, A): how many more would be free, but count as dependent under the rank rule
