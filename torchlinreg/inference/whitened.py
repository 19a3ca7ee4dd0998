"""The statistics of any fit, in plain torch: whiten each design once, and take the scores in one more pass."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import pad

from .. import kernels
from ..kernels import routing
from ..model import scoring
from ..problem import Omit, Problem, spans
from ..problem.solution import Predictor, Solution
from ..problem.tolerances import RANGE, SINGULAR
from ..solvers.closed_form import regrouping
from ..solvers.whitening import Whitening, whiten
from .options import Covariance
from .sandwich import Rows, Sandwich
from .summary import Estimates

# Each run of rows adds to every filling, which is negligible beside the work on this many rows.
LONG_RUN = 512


def estimate(problem: Problem, solution: Solution, covariance: Covariance) -> Estimates:
    rank, n_rows = solution.counts.double().unbind(-1)
    design = whiten(_distinct_designs(problem), bool((rank == problem.features).all()))
    df_resid = (n_rows - rank - int(problem.intercept)).clamp(min=0)
    effects = solution.coef @ design.factor.mT  # (B, K, D), the whitened slopes
    # Residuals are measured in this unit, so that their squares neither overflow nor underflow.
    (base, offset), weight = solution.level.unbind(-1), design.weight[..., 0]
    unit = (base * weight.sqrt()).abs_()
    unit = unit.maximum(effects.abs().amax(-1)) if problem.features else unit
    unit = unit.where(unit > 0, 1.0)
    effects /= unit[..., None]

    estimator = covariance.estimator()
    if estimator is None and (errors := _fused_errors(problem, solution, unit.square() / weight)) is not None:
        df_tests, filling, blind = df_resid, *(unit.new_zeros(*problem.batch, k, 0, 0) for k in (problem.targets, 1))
    else:
        offset = offset + ((design.origin - solution.centre + design.drift) * solution.coef).sum(-1)
        # (B, K, 5 + D): all that the pass over the rows needs of a fit, as one matrix for `Problem.take`.
        predictor = torch.cat([torch.stack([unit, base, offset, n_rows, df_resid], -1), solution.coef], -1)
        errors, df_tests, filling, blind = _read_rows(problem, design, predictor, estimator)
    explained, variance = vector_norm(effects, dim=-1).square_(), (errors / df_resid).where(df_resid > 0, math.nan)
    residual_std, unexplained = variance.sqrt() * unit, errors / (explained + errors)
    if estimator is None:
        scale, wald = residual_std, explained / variance
    else:
        scale = unit.where((df_resid > 0) & (df_tests > 0), math.nan)
        needed = rank if covariance.name == "cluster" else 1  # G clusters span G - 1 directions
        wald = _wald(effects, filling, design).where((df_tests >= needed) & (df_resid > 0), math.nan)
        wald = wald.where(blind.diagonal(0, -2, -1).sum(-1) == 0, math.nan)
    params = torch.cat([solution.intercept[..., None]] * problem.intercept + [solution.coef], -1)
    by_design = (*(part.unsqueeze(-3) for part in _by_parameter(problem, design)), blind)
    return Estimates(
        params, scale, residual_std, explained / (explained + errors),
        (1 - unexplained * (n_rows - int(problem.intercept)) / df_resid).where(df_resid > 0, math.nan),
        (wald / rank).where(rank > 0, math.nan), df_resid, df_tests, filling,
        *(part.expand(*problem.batch, -1, -1, -1) for part in by_design),
    )  # fmt: skip


def _distinct_designs(problem: Problem) -> Problem:
    """The batch without the dimensions along which only y varies, and with a single target."""
    if problem.omit is Omit.IN_X_OR_Y:
        return problem
    shared = regrouping.shared_axes(problem)
    first = tuple(slice(1 if axis in shared else None) for axis in range(len(problem.batch)))
    batch = tuple(1 if axis in shared else size for axis, size in enumerate(problem.batch))
    y = problem.y[first][..., :1] if problem.targets else problem.y.new_zeros(*batch, problem.rows, 1)
    weights = None if problem.weights is None else problem.weights[first]
    return replace(problem.with_targets(y), X=problem.X[first], weights=weights, batch=batch)


def _fused_errors(problem: Problem, solution: Solution, mean_square: Tensor) -> Tensor | None:
    """The squared errors (B, K) from the back end's MSE, if the `mean_square` of a unit leaves that in range."""
    predictor = Predictor(solution.coef, solution.centre, solution.level)
    errors = scoring.score(replace(problem, dtype=torch.float64), predictor, "propagate", r2=False) / mean_square
    in_range = (errors < RANGE) & (mean_square < RANGE**0.5) & (mean_square > RANGE**-0.5)
    return errors if (in_range | solution.intercept.isnan()).all() else None


def _read_rows(
    problem: Problem, design: Whitening, predictor: Tensor, estimator: Callable[[Tensor], Sandwich] | None
) -> tuple[Tensor, ...]:
    """The squared error and the tests' degrees of freedom (B, K), and the two sums of `Sandwich`."""
    targets, terms = problem.targets, problem.features + problem.intercept
    size = terms if estimator else 0
    errors, df_tests = predictor.new_zeros(2, problem.count, targets)
    filling, blind = (predictor.new_zeros(problem.count, lines, size, size) for lines in (targets, 1))
    for place, some, part in _pieces(problem, size):
        own, fitted = Whitening(*map(part.take, design)), part.take(predictor[..., some, :])
        sandwich = estimator(filling[place, some]) if estimator else None
        for run in spans(part.rows, part.count * _row_width(part, size), part.work_space):
            rows = _whitened_rows(part.row_range(run), run, own, fitted, sandwich is not None)
            errors[place, some] += rows.residuals.square().sum(-1)
            if sandwich:
                sandwich.add(rows)
        n_rows, df_tests[place, some] = fitted[..., 3], fitted[..., 4]
        if sandwich:
            filling[place, some], df_tests[place, some] = sandwich.finish(n_rows, fitted[..., 4])
            blind[place] = sandwich.blind
    return tuple(part.reshape(*problem.batch, *part.shape[1:]) for part in (errors, df_tests, filling, blind))


def _pieces(problem: Problem, size: int) -> Iterator[tuple[slice, slice, Problem]]:
    """Runs of problems and of targets, so that a long run of rows still fits into the work space."""
    numbers_each = routing.cache_factor(problem) * min(problem.rows, LONG_RUN) * (size + 2)
    for some in spans(problem.targets, numbers_each, problem.work_space):
        group = problem.with_targets(problem.y[..., some])
        for place, part in group.chunks((group.rows + size) * _row_width(group, size)):
            yield place, some, part


def _row_width(problem: Problem, size: int) -> int:
    return routing.cache_factor(problem) * (problem.features + problem.targets * (size + 2) + 1)


def _whitened_rows(part: Problem, run: slice, design: Whitening, predictor: Tensor, regressors: bool) -> Rows:
    own = part if part.omit is Omit.IN_X_OR_Y else part.with_targets(part.y[..., :0])
    data, weights = own.select(range(len(design.origin))).load()  # a shared design only once
    # Rows run along the last axis, where torch's kernels are fastest.
    X, weights = data[..., : part.features].sub_(design.origin).mT, weights.mT
    unit, base, offset = predictor[..., :3, None].unbind(-2)
    coef, drift = predictor[..., 5:], design.drift.mT
    rise = coef @ (X[0] if len(X) == 1 else X)
    residuals = rise.add_(offset - coef @ drift).sub_(part.take(part.y).mT - base).div_(unit)
    u = X[:, :0]
    if regressors:
        lines = pad(design.inverse.mT, (0, 0, int(part.intercept), 0))
        constant = -(lines @ drift)
        constant[:, : part.intercept] = design.weight.rsqrt()
        u = kernels.backend_for(part).matmul(lines, X).add_(constant)
    present = weights != 0
    if part.is_weighted:
        root = weights.sqrt()
        u, residuals = u * root, residuals.mul_(root).masked_fill_(~present, 0.0)
    return Rows(part, run, u, residuals, present)


def _wald(effects: Tensor, filling: Tensor, design: Whitening) -> Tensor:
    """(B, K): the statistic of the test that all slopes are zero."""
    features = effects.shape[-1]
    first = filling.shape[-1] - features
    filling = filling[..., first:, first:]
    trace = filling.diagonal(0, -2, -1).sum(-1, keepdim=True)
    # Directions past the rank hold neither effects nor scores. Any variance will do for them.
    if (low_rank := design.null.flatten(-2).any(-1)).any():
        unused = torch.eye(features, dtype=trace.dtype, device=trace.device) - design.factor @ design.inverse
        filling = filling + (unused @ unused.mT).where(low_rank[..., None, None], 0.0).unsqueeze(-3) * trace[..., None]
    lower, failed = torch.linalg.cholesky_ex(filling)
    regular = (failed == 0) & (lower.diagonal(0, -2, -1).square() > SINGULAR * trace).all(-1)
    statistic = torch.linalg.solve_triangular(lower, effects[..., None], upper=False).square().sum((-2, -1))
    return statistic.where(regular, math.nan)


def _by_parameter(problem: Problem, design: Whitening) -> tuple[Tensor, Tensor, Tensor]:
    """`root`, `null` and `reach` of `Estimates`. The intercept is the level at the mean, less mean @ coef."""
    reach = design.scales.mT.reciprocal()
    root, null = design.inverse, design.null * reach
    if problem.intercept:
        mean, of_level = design.origin + design.drift, design.weight.rsqrt()
        root = torch.cat([torch.cat([of_level, -mean @ root], -1), pad(root, (1, 0))], -2)
        null, reach = torch.cat([-mean @ null, null], -2), torch.cat([of_level, reach], -2)
    # The rank rule lets a null direction v have the length cutoff * |v|_1, and the inverse rounds too.
    tolerance = 4 * problem.cutoff * math.sqrt(problem.features + 1)
    return root, null / tolerance, reach / tolerance
