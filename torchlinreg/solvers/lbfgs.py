"""Preconditioned L-BFGS for a batch of smooth convex functions of float64 points (b, n).

Each step evaluates all functions once, at trial points. One that rose keeps its old point and tries a shorter step
next, so no problem waits for another's line search.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular, vecdot

from ..problem import work_space_of

# The steps that are remembered: as many as fit into so many work spaces, within these limits.
MEMORY_SPACES, MIN_MEMORY, MAX_MEMORY = 4, 4, 24
# A step must gain this share of what its first slope promises.
MIN_GAIN = 1e-4
# Values this close may differ by rounding alone. The step then counts if its last slope has not undone its first.
VALUE_ROUNDING, MAX_SLOPE_RATIO = 1e-9, 0.8
# A step that fails shrinks by this factor, and grows back by it.
SHRINK = 4.0

# From a gradient to roughly the inverse Hessian times that.
Preconditioner = Callable[[Tensor], Tensor]


class Tangent(NamedTuple):
    """A function at a point."""

    point: Tensor  # (b, n)
    value: Tensor  # (b,), at least 0
    gradient: Tensor  # (b, n)
    notes: Tensor  # (b, any): what else the caller has learnt there


class Search:
    """`best` is the last point that was accepted. Call `aim` and `step` in turn."""

    def __init__(self, function: Callable[[Tensor], Tangent], start: Tensor) -> None:
        self.function, self.best, (count, size) = function, function(start), start.shape
        memory = MEMORY_SPACES * work_space_of(start.device) // (2 * start.numel())
        memory = max(MIN_MEMORY, min(memory, MAX_MEMORY))
        # A ring of the steps s and of the changes y that they made in the gradient, and the products s_i . y_j.
        self.steps, self.changes = start.new_empty(2, count, memory, size)
        self.products, self.pairs = start.new_zeros(count, memory, memory), 0
        self.length, self.direction = start.new_ones(count), torch.zeros_like(start)
        self.scale = start.new_ones(count)  # of the preconditioner, as the last step found it

    def forget(self) -> None:
        """For a preconditioner that knows more than the earlier steps."""
        self.pairs, self.scale = 0, torch.ones_like(self.scale)

    def aim(self, precondition: Preconditioner) -> Tensor:
        """Choose the next direction. It returns an estimate (b,) of twice the height above the minimum."""
        gradient = self.best.gradient
        self.direction = precondition(gradient)
        plain = vecdot(gradient, self.direction)
        if self.pairs:
            self.direction = self._corrected(precondition)
        return vecdot(gradient, self.direction).maximum(plain)

    def step(self, running: Tensor) -> None:
        """The problems that are not `running` (b,) stand still."""
        old, step = self.best, (self.direction * -self.length[:, None]).where(running[:, None], 0.0)
        new = self.function(old.point + step)
        first, last = vecdot(step, old.gradient), vecdot(step, new.gradient)
        is_level = (new.value <= old.value * (1 + VALUE_ROUNDING)) & (last <= -MAX_SLOPE_RATIO * first)
        accepted = is_level | (new.value < old.value + MIN_GAIN * first)
        self.best = Tangent(
            *(a.where(accepted if a.ndim == 1 else accepted[:, None], b) for a, b in zip(new, old, strict=True))
        )
        self.length = (self.length * SHRINK).clamp_(max=1.0).where(accepted, self.length / SHRINK)
        is_curved = (accepted & (last > first))[:, None]  # the curvature at a failed point may be far from that here
        self._remember(step.where(is_curved, 0.0), (new.gradient - old.gradient).where(is_curved, 0.0))

    def _remember(self, step: Tensor, change: Tensor) -> None:
        memory = self.steps.shape[1]
        slot, self.pairs = self.pairs % memory, self.pairs + 1
        self.steps[:, slot], self.changes[:, slot] = step, change
        self.products[:, : self.pairs, slot] = _times(self.steps[:, : self.pairs], change)

    def _corrected(self, precondition: Preconditioner) -> Tensor:
        """The two loops of L-BFGS, each as one triangular solve. A pair of zeros has no effect."""
        steps, changes, gradient = self.steps[:, : self.pairs], self.changes[:, : self.pairs], self.best.gradient
        known = steps.shape[1]
        oldest, newest = self.pairs % known, (self.pairs - 1) % known
        upper = self.products[:, :known, :known].roll((-oldest, -oldest), (1, 2))
        curvatures = upper.diagonal(0, 1, 2)
        scale = curvatures[:, -1] / vecdot(changes[:, newest], precondition(changes[:, newest]))
        self.scale = scale.where(scale > 0, self.scale)
        curvatures.masked_fill_(curvatures <= 0, 1.0)
        shares = solve_triangular(upper, _times(steps, gradient).roll(-oldest, 1)[..., None], upper=True)
        direction = precondition(gradient - _combined(shares.roll(oldest, 1), changes))
        direction = direction * self.scale[:, None]
        right = curvatures[..., None] * shares - _times(changes, direction).roll(-oldest, 1)[..., None]
        return direction + _combined(solve_triangular(upper.mT, right, upper=False).roll(oldest, 1), steps)


def _times(lines: Tensor, vector: Tensor) -> Tensor:
    return vector[:, None].bmm(lines.mT)[:, 0]


def _combined(shares: Tensor, lines: Tensor) -> Tensor:
    return shares.mT.bmm(lines)[:, 0]
