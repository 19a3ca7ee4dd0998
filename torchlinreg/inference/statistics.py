"""The statistics of a fit, from the factor of its design and the norm of its residuals. Nothing here reads a row."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import pad

from ..problem import Problem
from ..problem.solution import Solution
from ..problem.tolerances import SINGULAR
from ..solvers.whitening import Whitening


class Sandwich(NamedTuple):
    """What robust errors add. In whitened coordinates the bread of the sandwich is the identity."""

    meat: Tensor  # (B, K, P, P), the covariance of the sum of the rows' scores, over unit²
    blind: Tensor  # (B, 1, P, P), see `ScoreSums`
    unit: Tensor  # (B, K)
    clusters: Tensor | None  # (B, 1), how many have a usable row


class Estimates(NamedTuple):
    """All in float64. With a = c @ root, a contrast c has the variance scale² a^T meat a.

    Variances are never stored in the caller's coordinates, where a contrast's would cancel. The rounding of X explains
    c's part in the null space if |c @ null| <= |a|. The last four have size 1 for K where the targets share their rows.
    """

    params: Tensor  # (B, K, P)
    scale: Tensor  # (B, K), like the next two
    df_resid: Tensor
    df_tests: Tensor
    meat: Tensor  # (B, K, P, P), or (B, K, 0, 0) for the identity
    root: Tensor  # (B, K, P, P)
    null: Tensor  # (B, K, P, D), or (B, K, P, 0) if there is no null space
    reach: Tensor  # (B, K, P, 1), the size of each parameter in the units of `null`
    blind: Tensor  # like `meat`; see `ScoreSums`

    def targets_rejoined(self) -> "Estimates":
        """From those of `Problem.target_by_target`."""
        return Estimates(*(part.squeeze(self.scale.ndim - 1) for part in self))


class Goodness(NamedTuple):
    """How well the fit explains y. Each is float64 (B, K)."""

    residual_std: Tensor
    r2: Tensor
    adj_r2: Tensor
    fvalue: Tensor


def from_factor(
    problem: Problem, solution: Solution, design: Whitening, residual_norm: Tensor, sandwich: Sandwich | None = None
) -> tuple[Estimates, Callable[[], Goodness]]:
    """`problem` gives all but the data. The weighted `residual_norm` (B, K) is float64, like the `solution`.

    The goodness of fit comes as a function: a robust F test costs more than all the rest, and is often not read.
    """
    rank, rows = solution.counts.double().unbind(-1)
    df_resid = df_tests = (rows - rank).sub_(int(problem.intercept)).clamp_(min=0)
    if sandwich is None:
        scale, nothing = residual_norm / df_resid.sqrt(), df_resid.new_empty(*df_resid.shape, 0, 0)
        meat, blind = nothing, nothing.new_empty(*problem.batch, 1, 0, 0)
    else:
        meat, blind, scale, clusters = sandwich
        if clusters is not None:
            df_tests = (clusters - 1).clamp(min=0).expand_as(df_resid)
            scale = scale.masked_fill(df_tests == 0, math.nan)
    scale = scale * (df_resid / df_resid)  # NaN without a degree of freedom
    params = torch.cat([solution.intercept[..., None]] * problem.intercept + [solution.coef], -1)
    by_design = (part.unsqueeze(-3).expand(*problem.batch, -1, -1, -1) for part in _by_parameter(problem, design))
    estimates = Estimates._make((params, scale, df_resid, df_tests, meat, *by_design, blind))
    unused = _unused_directions(design) if sandwich and design.null.shape[-1] else None
    effects = whitened_slopes(solution, design)
    return estimates, partial(_goodness, estimates, effects, residual_norm, rank, unused, sandwich)


def whitened_slopes(solution: Solution, design: Whitening) -> Tensor:
    """(B, K, D). Their squares add up to the explained sum of squares."""
    return torch.einsum("...kj,...ij->...ki", solution.coef, design.factor)  # matmul would copy a shared factor


def _by_parameter(problem: Problem, design: Whitening) -> tuple[Tensor, Tensor, Tensor]:
    """`root`, `null` and `reach` of `Estimates`. The intercept is the level at the mean, less mean @ coef."""
    root, reach = design.inverse, design.scales.mT.reciprocal()
    null = design.null * reach
    if problem.intercept:
        mean, root = design.origin + design.drift, pad(root, (1, 0, 1, 0))
        of_level = torch.rsqrt(design.weight, out=root[..., :1, :1])
        root[..., :1, 1:].sub_(mean @ design.inverse)
        null, reach = torch.cat([-(mean @ null), null], -2), torch.cat([of_level, reach], -2)
    # The rank rule lets a null direction v have the length cutoff * |v|_1, and the inverse rounds too.
    tolerance = 4 * problem.cutoff * math.sqrt(problem.features + 1)
    return root, null / tolerance, reach / tolerance


def _unused_directions(design: Whitening) -> Tensor:
    """(B, 1, D, D): the projector on the whitened directions past the rank, which hold neither effects nor scores."""
    identity = torch.eye(design.factor.shape[-1], dtype=torch.float64, device=design.factor.device)
    unused, low_rank = identity - design.factor @ design.inverse, design.null.flatten(-2).any(-1)
    return (unused @ unused.mT).where(low_rank[..., None, None], 0.0).unsqueeze(-3)


def _goodness(
    estimates: Estimates, effects: Tensor, residual_norm: Tensor, rank: Tensor, unused: Tensor | None,
    sandwich: Sandwich | None,
) -> Goodness:  # fmt: skip
    df_resid = estimates.df_resid.where(estimates.df_resid > 0, math.nan)
    parts = torch.cat([residual_norm[..., None], effects], -1)
    parts /= parts.abs().amax(-1, keepdim=True)  # so that their squares stay in range
    errors, explained = parts[..., 0].square(), parts[..., 1:].square().sum(-1)
    if sandwich is None:
        wald = explained / errors * df_resid
    else:
        needed = 1 if sandwich.clusters is None else rank  # G clusters span G - 1 directions
        testable = (estimates.df_tests >= needed) & (df_resid > 0) & ~sandwich.blind.flatten(-2).any(-1)
        wald = _wald(effects / sandwich.unit[..., None], sandwich.meat, unused).where(testable, math.nan)
    total = explained + errors
    adj_r2 = 1 - errors / total * (df_resid + rank) / df_resid
    return Goodness(residual_norm / df_resid.sqrt(), explained / total, adj_r2, (wald / rank).where(rank > 0, math.nan))


def _wald(effects: Tensor, meat: Tensor, unused: Tensor | None) -> Tensor:
    """(B, K): the statistic of the test that all slopes are zero."""
    first = meat.shape[-1] - effects.shape[-1]
    meat = meat[..., first:, first:]
    trace = meat.diagonal(0, -2, -1).sum(-1, keepdim=True)
    if unused is not None:  # any variance will do for them
        meat = meat + unused * trace[..., None]
    lower, failed = torch.linalg.cholesky_ex(meat)
    regular = (failed == 0) & (lower.diagonal(0, -2, -1).square() > SINGULAR * trace).all(-1)
    half = torch.linalg.solve_triangular(lower, effects[..., None], upper=False)[..., 0]
    return vecdot(half, half).where(regular, math.nan)
