"""The statistics of a fit, from the factor of its design and the norm of its residuals. Nothing here reads a row."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm
from torch.nn.functional import normalize, pad

from ..problem import Problem
from ..problem.solution import Solution
from ..problem.tolerances import EPS64, GRADIENT_ACCURACY, summation_noise
from ..solvers import eigen
from ..solvers.whitening import Whitening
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


class Estimates(NamedTuple):
    """All in float64. With a = c @ root, a contrast c has the variance scale² (a^T meat a + |c @ influence|²).

    Variances are never stored in the caller's coordinates, where a contrast's would cancel. The rounding of X explains
    c's part in the null space if |c @ null| <= |a|. The fields from `root` to `blind` have size 1 for K where the
    targets share their rows.
    """

    params: Tensor  # (B, K, P), for the data less its `origin`
    scale: Tensor  # (B, K), like the next two
    df_resid: Tensor
    df_tests: Tensor
    meat: Tensor  # (B, K, P, P), or (B, K, 0, 0) for the identity
    root: Tensor  # (B, K, P, P)
    null: Tensor  # (B, K, P, D), or (B, K, P, 0) if there is no null space
    reach: Tensor  # (B, K, P, 1), the size of each parameter in the units of `null`
    blind: Tensor  # (B, K, P, P): u u^T over the rows of leverage 1, or (B, K, 0, 0) if there are none
    influence: Tensor  # (B, K, P, m), of the rows of a leverage just below 1, which would swamp the meat
    floor: Tensor  # (B, K): a robust variance below floor * scale² |a|² is rounding
    origin: Tensor  # (B, K, P), of large integers in y and then in X; (B, K, 0) if there are none

    def targets_rejoined(self) -> "Estimates":
        """From those of `Problem.target_by_target`."""
        return Estimates(*(part.squeeze(self.scale.ndim - 1) for part in self))


class Goodness(NamedTuple):
    """How well the fit explains y. Each is float64 (B, K)."""

    residual_std: Tensor
    r2: Tensor
    adj_r2: Tensor
    fvalue: Tensor
    df_model: Tensor  # the rank, less one if it holds the constant


def from_factor(
    problem: Problem, solution: Solution, design: Whitening, residuals: Residuals, sandwich: Sandwich | None,
    constant: Tensor | None, has_exact_fits: bool,
) -> tuple[Estimates, Callable[[], Goodness]]:  # fmt: skip
    """`problem` gives all but the data, and the `solution` is float64. See `find_constant` for the `constant`.

    The goodness of fit comes as a function: a robust F test costs more than all the rest, and is often not read.
    """
    params = torch.cat([solution.intercept[..., None]] * problem.intercept + [solution.coef], -1)
    df_tests, nothing = residuals.df, params.new_empty(*params.shape[:-1], 0, 0)
    if sandwich is None:
        meat, blind, influence = nothing, nothing, params.new_empty(*params.shape, 0)
        scale, floor = residuals.std, params.new_zeros(()).expand_as(df_tests)
    else:
        meat, blind, influence, scale, clusters = sandwich
        floor = _floor(problem, design, residuals, sandwich)
        if clusters is not None:
            df_tests = (clusters - 1).clamp(min=0).expand_as(df_tests)
            scale = scale.masked_fill(df_tests == 0, math.nan)
    if has_exact_fits:
        scale = scale.masked_fill(residuals.are_noise, math.nan)
    by_design = (part.unsqueeze(-3).expand(*problem.batch, -1, -1, -1) for part in _by_parameter(problem, design))
    origin = params.new_empty(*df_tests.shape, 0)
    estimates = Estimates._make(
        (params, scale, residuals.df, df_tests, meat, *by_design, blind, influence, floor, origin)
    )
    unused = _unused_directions(design) if sandwich and design.null.shape[-1] else None
    return estimates, partial(_goodness, estimates, residuals, solution.rank, design.factor, unused, constant)


def _floor(problem: Problem, design: Whitening, residuals: Residuals, sandwich: Sandwich) -> Tensor:
    """The noise of the residuals, and a share of the variances for the rounding of the meat and of the whitening."""
    share = MEAT_MARGIN * summation_noise(problem.rows / 64) + (GRADIENT_ACCURACY[problem.dtype] / MEAT_MARGIN) ** 2
    noise = residuals.noise.add(residuals.std, alpha=math.sqrt(share))
    if design.null.shape[-1]:  # QR whitens to eps times the condition number
        kappa = (design.factor.abs().amax(-2)[..., None] * design.inverse).square().sum((-2, -1)).sqrt()
        noise.addcmul_(residuals.std, kappa[..., None], value=EPS64)
    trace = sandwich.meat.diagonal(0, -2, -1).sum(-1)
    return noise.div_(sandwich.unit).square_().add_(trace, alpha=share)


def whitened_slopes(coef: Tensor, factor: Tensor) -> Tensor:
    """(B, K, D). Their squares add up to the explained sum of squares."""
    return torch.einsum("...kj,...ij->...ki", coef, factor)  # matmul would copy a shared factor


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
    estimates: Estimates, residuals: Residuals, rank: Tensor, factor: Tensor, unused: Tensor | None,
    constant: Tensor | None,
) -> Goodness:  # fmt: skip
    first, df_model = estimates.params.shape[-1] - factor.shape[-1], rank.double()
    coef, level = estimates.params[..., first:], None
    if constant is not None:  # take the mean out of the fit, and then what the factor's rounding has left of it
        ones = whitened_slopes(constant, factor)
        size = ones.abs().amax(-1, keepdim=True).where(constant.any(-1, keepdim=True), 1.0)
        level, df_model = normalize(ones / size, dim=-1), df_model - constant.any(-1).double()
        mean = vecdot(whitened_slopes(coef, factor), level) / (size[..., 0] * vector_norm(ones / size, dim=-1))
        coef = coef - mean.nan_to_num_(0.0)[..., None] * constant
    effects = whitened_slopes(coef, factor)
    if level is not None:
        effects = effects - vecdot(effects, level)[..., None] * level

    df_resid = residuals.df.where(residuals.df > 0, math.nan)
    parts = torch.cat([residuals.norm[..., None], effects], -1)
    largest = parts.abs().amax(-1)
    parts /= largest[..., None]  # so that their squares stay in range
    errors, explained = parts[..., 0].square(), parts[..., 1:].square().sum(-1)
    total = explained + errors
    total.masked_fill_(total <= (residuals.noise / largest).square() * (df_resid + df_model), math.nan)  # y is constant
    if estimates.meat.shape[-1]:
        # G clusters span G - 1 directions.
        testable = (estimates.df_tests >= df_model) | (estimates.df_tests == residuals.df)
        wald = _wald(estimates, effects, factor, unused, level).where(testable, math.nan)
    else:
        wald = explained / errors * df_resid
    fvalue = (wald / df_model).where((df_model > 0) & ~estimates.scale.isnan(), math.nan)
    adj_r2 = 1 - errors / total * (df_resid + df_model) / df_resid
    return Goodness(residuals.std, explained / total, adj_r2, fvalue, df_model)


def _wald(of: Estimates, effects: Tensor, factor: Tensor, unused: Tensor | None, level: Tensor | None) -> Tensor:
    """(B, K): the statistic of the robust test that the `effects` are zero, but for the direction of the `level`."""
    first = of.meat.shape[-1] - effects.shape[-1]
    meat, influence = of.meat[..., first:, first:], factor.unsqueeze(-3) @ of.influence[..., first:, :]
    identity = torch.eye(effects.shape[-1], dtype=torch.float64, device=effects.device)
    if level is not None:
        along = level[..., None] * level[..., None, :]
        meat, influence = (identity - along) @ meat @ (identity - along), (identity - along) @ influence
        unused = along if unused is None else unused + along
    if unused is not None:  # any variance far above the floor will do for them
        meat = meat + unused * (meat.diagonal(0, -2, -1).sum(-1) + of.floor / EPS64**0.5)[..., None, None]
    if influence.shape[-1]:  # squaring it would lose the meat
        values, vectors = eigen.eigh(meat.nan_to_num(0.0, 0.0, 0.0).flatten(0, -3))
        roots = torch.cat([influence, (vectors * values.clamp(min=0).sqrt()[:, None]).view_as(meat)], -1)
        lower, regular = torch.linalg.qr(roots.mT, mode="r").R.mT, meat.isfinite().flatten(-2).all(-1)
    else:
        lower, failed = torch.linalg.cholesky_ex(meat)
        regular = failed == 0
    inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
    regular &= (inverse.square().sum((-2, -1)) * of.floor < 1) & ~of.blind.flatten(-2).any(-1)
    half = (inverse @ (effects / of.scale[..., None])[..., None])[..., 0]
    return vecdot(half, half).where(regular, math.nan)
