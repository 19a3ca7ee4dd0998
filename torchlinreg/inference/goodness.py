"""R², the F test of all slopes and the likelihood. They wait until they are read, as a robust F test is costly."""

import math

import torch
from torch import Tensor

from ..problem.tolerances import EPS64
from .records import Estimates, Goodness, Kind, Variation
from .variances import wald


def find_goodness(of: Estimates, variation: Variation, counts: Tensor, kind: Kind) -> Goodness:
    """`counts` (B, K, 2) are the ranks and the numbers of rows."""
    (rank, rows), has_constant = counts.double().unbind(-1), variation.level.any(-1).double()
    df_model, df_resid = rank - has_constant, of.df_resid.where(of.df_resid > 0, math.nan)
    fvalue = (_wald_of_slopes(of, variation, df_model) / df_model).where((df_model > 0) & ~of.scale.isnan(), math.nan)
    if kind.family != "gaussian":
        undefined = torch.full_like(fvalue, math.nan)
        return Goodness(undefined, undefined, undefined, fvalue, df_model, variation.log_terms)

    parts = torch.cat([variation.norm[..., None], variation.total if kind.penalised else variation.effects], -1)
    largest = parts.abs().amax(-1)
    parts /= largest[..., None]  # so that their squares stay in range
    errors, explained = parts[..., 0].square(), parts[..., 1:].square().sum(-1)
    if kind.penalised:  # the residuals are not orthogonal to the fit
        explained = explained - errors
    total, df_total = explained + errors, rows - has_constant - int(kind.intercept)
    total.masked_fill_(total <= (variation.noise / largest).square() * df_total, math.nan)  # y is constant

    std = variation.norm / df_resid.sqrt()
    log_variance = 2 * variation.norm.log() - rows.log()
    log_likelihood = (variation.log_terms - rows * (log_variance + math.log(2 * math.pi) + 1)) / 2
    adj_r2 = 1 - errors / total * df_total / df_resid
    return Goodness(
        std, explained / total, adj_r2, fvalue, df_model, log_likelihood.where(std > variation.noise, math.nan)
    )


def _wald_of_slopes(of: Estimates, variation: Variation, df_model: Tensor) -> Tensor:
    """(B, K): the statistic of the test that the effects are zero. It leaves the direction of the constant out."""
    effects, level, unused, influence = variation.effects, variation.level, variation.unused, variation.influence
    if not of.meat.shape[-1]:
        return wald(of, effects, of.meat, influence, df_model)
    first = of.meat.shape[-1] - effects.shape[-1]
    meat = of.meat[..., first:, first:]
    if level.shape[-1]:
        along = level[..., None] * level[..., None, :]
        across = torch.eye(effects.shape[-1], dtype=torch.float64, device=effects.device) - along
        meat, influence, unused = (
            across @ meat @ across,
            across @ influence,
            unused + along if unused.shape[-1] else along,
        )
    if unused.shape[-1]:  # any variance far above the floor will do for them
        meat = meat + unused * (meat.diagonal(0, -2, -1).sum(-1) + of.floor / EPS64**0.5)[..., None, None]
    return wald(of, effects, meat, influence, df_model).masked_fill(of.blind.flatten(-2).any(-1), math.nan)
