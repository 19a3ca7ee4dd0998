"""The statistics of a fit, from the factor of its design and the norm of its residuals. Nothing here reads a row.

Batches, groups, windows and streams all end here.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm
from torch.nn.functional import normalize

from ..problem import Problem
from ..problem.solution import Solution
from ..problem.tolerances import EPS64, GRADIENT_ACCURACY, summation_noise
from ..solvers import triangles
from ..solvers.whitening import Whitening
from .records import Analysis, Estimates, Variation
from .rounding import Residuals

# A robust variance must exceed the rounding of the meat's sums by this factor.
MEAT_MARGIN = 8


class Sandwich(NamedTuple):
    """What robust errors add. In whitened coordinates the bread of the sandwich is the identity."""

    meat: Tensor  # (B, K, P, P), the covariance of the sum of the rows' scores, over unit²
    blind: Tensor  # (B, 1, P, P), like the next as in `Estimates`
    influence: Tensor  # (B, K, P, m)
    unit: Tensor  # (B, K)
    clusters: Tensor | None  # (B, 1), how many have a usable row


def from_factor(
    problem: Problem, solution: Solution, design: Whitening, residuals: Residuals, sandwich: Sandwich | None,
    constant: Tensor | None, has_exact_fits: bool,
) -> Analysis:  # fmt: skip
    """`problem` gives all but the data, and the `solution` is float64. See `find_constant` for the `constant`.

    The `log_terms` are those of weights that are all 1.
    """
    params = torch.cat([solution.intercept[..., None]] * problem.intercept + [solution.coef], -1)
    df_tests, nothing = residuals.df, params.new_empty(*params.shape[:-1], 0, 0)
    zeros, none = params.new_zeros(()).expand_as(df_tests), params.new_empty(*df_tests.shape, 0)
    if sandwich is None:
        meat, blind, influence = nothing, nothing, params.new_empty(*params.shape, 0)
        scale, floor = residuals.std, zeros
    else:
        meat, blind, influence, scale, clusters = sandwich
        floor = _floor(problem, design, residuals, sandwich)
        if clusters is not None:
            df_tests = (clusters - 1).clamp(min=0).expand_as(df_tests)
            scale = scale.masked_fill(df_tests == 0, math.nan)
    if has_exact_fits:
        scale = scale.masked_fill(residuals.are_noise, math.nan)

    def for_all(matrix: Tensor) -> Tensor:
        return matrix.unsqueeze(-3).expand(*problem.batch, -1, -1, -1)

    by_design = map(for_all, _by_parameter(problem, design))
    estimates = Estimates._make(
        (params, scale, residuals.df, df_tests, meat, *by_design, blind, influence, floor, none)
    )
    effects, level = _effects(solution.coef, design.factor, constant)
    unused = for_all(_unused_directions(design)) if sandwich and design.null.shape[-1] else nothing
    moves = influence[..., problem.intercept :, :]
    moves = design.factor.unsqueeze(-3) @ moves if moves.shape[-1] else moves
    level = none if level is None else level.expand(*problem.batch, -1, -1)
    return Analysis(estimates, Variation(residuals.norm, residuals.noise, effects, level, unused, moves, none, zeros))


def whitened_slopes(coef: Tensor, factor: Tensor) -> Tensor:
    """(B, K, D). Their squares add up to the explained sum of squares."""
    return triangles.dots(coef, factor)


def _floor(problem: Problem, design: Whitening, residuals: Residuals, sandwich: Sandwich) -> Tensor:
    """The noise of the residuals, and a share of the variances for the rounding of the meat and of the whitening."""
    share = MEAT_MARGIN * summation_noise(problem.rows / 64) + (GRADIENT_ACCURACY[problem.dtype] / MEAT_MARGIN) ** 2
    noise = residuals.noise.add(residuals.std, alpha=math.sqrt(share))
    if design.null.shape[-1]:  # QR whitens to eps times the condition number
        kappa = (design.factor.abs().amax(-2)[..., None] * design.inverse).square().sum((-2, -1)).sqrt()
        noise.addcmul_(residuals.std, kappa[..., None], value=EPS64)
    trace = sandwich.meat.diagonal(0, -2, -1).sum(-1)
    return noise.div_(sandwich.unit).square_().add_(trace, alpha=share)


def _by_parameter(problem: Problem, design: Whitening) -> tuple[Tensor, Tensor, Tensor]:
    """`root`, `null` and `reach` of `Estimates`. The intercept is the level at the mean, less mean @ coef."""
    # The rank rule lets a null direction v have the length cutoff * |v|_1, and the inverse rounds too.
    tolerance = 4 * problem.cutoff * math.sqrt(problem.features + 1)
    root, reach, null = design.inverse, design.scales.mT.reciprocal(), design.null / design.scales.mT
    if problem.intercept:
        mean, terms = design.origin + design.drift, problem.features + 1
        root = root.new_empty(*root.shape[:-2], terms, terms)
        root[..., 1:, 1:], root[..., 1:, 0] = design.inverse, 0.0
        torch.rsqrt(design.weight, out=root[..., :1, :1])
        torch.neg(triangles.dots(mean, design.inverse.mT), out=root[..., :1, 1:])
        null = torch.cat([-(mean @ null), null], -2) if null.shape[-1] else root[..., :0]
        reach = torch.cat([root[..., :1, :1], reach], -2)
    return root, null / tolerance, reach.div_(tolerance)


def _effects(coef: Tensor, factor: Tensor, constant: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """`effects` and `level` of `Variation`."""
    if constant is None:
        return whitened_slopes(coef, factor), None
    # Take the mean out of the fit, and then what the factor's rounding has left of it.
    ones = whitened_slopes(constant, factor)
    size = ones.abs().amax(-1, keepdim=True).where(constant.any(-1, keepdim=True), 1.0)
    level = normalize(ones / size, dim=-1).where(constant.any(-1, keepdim=True), 0.0)
    mean = vecdot(whitened_slopes(coef, factor), level) / (size[..., 0] * vector_norm(ones / size, dim=-1))
    effects = whitened_slopes(coef - mean.nan_to_num_(0.0)[..., None] * constant, factor)
    return effects - vecdot(effects, level)[..., None] * level, level


def _unused_directions(design: Whitening) -> Tensor:
    """(B, D, D): the projector on the whitened directions past the rank, which hold neither effects nor scores."""
    identity = torch.eye(design.factor.shape[-1], dtype=torch.float64, device=design.factor.device)
    unused, low_rank = identity - design.factor @ design.inverse, design.null.flatten(-2).any(-1)
    return (unused @ unused.mT).where(low_rank[..., None, None], 0.0)
