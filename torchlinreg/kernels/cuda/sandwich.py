"""Launch and check the kernel for the rows' scores."""

from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.linalg import vecdot

from ...problem import Problem
from ...problem.statistics import HIGH_LEVERAGE, ScoreSums, WhitenedFit
from ...problem.tolerances import RANGE
from ...runtime import devices
from ..portable import sandwich as portable
from . import guard, shapes
from .device.sandwich import add_scores
from .guard import Comparison, Comparisons, Unusable
from .operands import Fits, describe_data, describe_flat
from .sampling import ROUNDING, is_informative, magnitudes, sampled_runs

# A program holds three matrices of the terms. With more of those, they would not stay in its registers.
MAX_TERMS = 64
# Padded terms -> (rows of a tile, warps). No side of a tensor-core product is below 16.
TILES = {16: (16, 1), 32: (16, 4), 64: (16, 8)}


def sum_scores(problem: Problem, fit: WhitenedFit, power: int, out: Tensor | None = None) -> ScoreSums:
    if shapes.has_kernel(problem, min(MAX_TERMS, shapes.max_features(devices.capability(problem.device))) - 1):
        with suppress(Unusable):
            return _sum(problem, fit, power, out)
    return portable.sum_scores(problem, fit, power, out)


def _sum(problem: Problem, fit: WhitenedFit, power: int, out: Tensor | None) -> ScoreSums:
    (data, width), padded = describe_data(problem), max(16, shapes.padded(1 + problem.features))
    (step, warps), size = TILES[padded], ScoreSums.size(problem.features, problem.targets)
    programs, most = problem.count * problem.targets, problem.work_space // (problem.count * size)
    run, segments = shapes.split_rows(problem.rows, problem.features, programs * warps, step, 1, most)
    sums = fit.coef.new_empty(problem.count, segments, size)
    tables = map(describe_flat, (*Fits.of_predictor(*fit[:3]), *fit[3:]))
    guard.launch(
        partial(_compare, problem, fit, power, out, sums, run),
        add_scores, programs * segments, problem.device, *data, *tables, out, sums,
        problem.rows, run, segments, problem.features // width, problem.targets,
        P=padded, V=width, T=step, INTERCEPT=problem.intercept, OMIT=int(problem.omit), POWER=power,
        SHORT=any(t and t[0].element_size() < 4 for t in data), num_warps=warps,
    )  # fmt: skip
    return ScoreSums.view(sums.sum(1) if segments > 1 else sums[:, 0], problem.features, problem.targets)


def _compare(problem: Problem, fit: WhitenedFit, power: int, out: Tensor | None, sums: Tensor, run: int) -> Comparisons:
    """Some runs of rows. Each result may be off by the rounding of the terms that it is made of."""
    for at, segment, part in sampled_runs(problem, is_informative(sums[..., : problem.targets]).any(2), run):
        own, found = WhitenedFit(*(t[at] for t in fit)), ScoreSums.view(sums[at, segment], part.features, part.targets)
        scores = sums.new_empty(1, part.rows, part.targets, 1 + part.features)
        wanted = portable.sum_scores(part, own, power, scores)
        (u, residuals), (u_terms, residual_terms) = portable.whitened_rows(part, own), _sizes_of_terms(part, own)
        slack, slack_error = 1 - vecdot(u, u)[..., None], ROUNDING * vecdot(u.abs(), u_terms)[..., None]
        growth = slack.abs().pow(-power / 2) * (ROUNDING + power * slack_error / slack.abs().clamp(min=1 / RANGE))
        error = (growth * residual_terms)[..., None] * u_terms[:, :, None] + 1 / RANGE

        allowed = vecdot(residuals.abs() + ROUNDING * residual_terms, ROUNDING * residual_terms, dim=1)
        yield Comparison("squared errors", found.errors, wanted.errors, allowed + 1 / RANGE)
        borderline = (slack - (1 - HIGH_LEVERAGE)).abs() <= slack_error
        yield Comparison(
            "scores", found.blind[:, 0], wanted.blind[:, 0], (u_terms * (ROUNDING + borderline)).mT @ u_terms
        )
        if out is not None:
            yield Comparison("scores", out[at, segment * run : (segment + 1) * run], scores, error)
        else:
            scores, error = scores.transpose(1, 2), error.transpose(1, 2)
            allowed = error.mT @ (scores.abs() + error)
            yield Comparison("scores", found.meat, scores.mT @ scores, allowed + allowed.mT + 1 / RANGE)


def _sizes_of_terms(single: Problem, fit: WhitenedFit) -> tuple[Tensor, Tensor]:
    """`portable.whitened_rows` with the magnitude of every term that it adds up."""
    offset = fit.level[..., 1].abs() + vecdot((fit.origin - fit.centre).abs() + fit.drift.abs(), fit.coef.abs())
    zero, level = torch.zeros_like(fit.origin), torch.stack([torch.zeros_like(offset), -offset], -1)
    positive = WhitenedFit(
        -fit.coef.abs(), zero, level, fit.unit, zero, -fit.drift.abs(), fit.weight, fit.inverse.abs()
    )
    return portable.whitened_rows(magnitudes(single, torch.cat([fit.origin[:, 0], fit.level[..., 0]], 1)), positive)
