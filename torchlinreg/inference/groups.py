"""`summarize_groups`: the groups of a long table become padded batches, and each is summarised like any batch.

Classical errors need only a group's triangle. Where a kernel finds that accurately, the group is not gathered.
"""

from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from .. import kernels
from ..derivatives import refuse
from ..glm.offsets import screen
from ..groups import GroupModel, refuse_batch
from ..inputs import origins
from ..inputs.alignment import align, check_time_order
from ..inputs.arguments import to_problem
from ..inputs.axes import Axis
from ..inputs.containers import ArrayLike
from ..inputs.labels import encode
from ..problem import Problem, spans
from ..problem.rank_rule import has_real_weights
from ..problem.solution import UNSETTLED, Solution
from ..problem.triangle import Triangle
from ..runtime.host import needs_float64
from ..runtime.transforms import never_compiled
from ..solvers import triangles
from ..solvers.groups import map_groups
from ..solvers.streams.precision import eps_of_columns
from . import factors, families
from .estimate import check_summary, least_squares
from .families import Fitted
from .options import Options, to_options, with_ridge
from .records import collect
from .rounding import Rounding
from .summary import Summary


@needs_float64
@never_compiled
def summarize_groups(
    X: ArrayLike,
    y: ArrayLike,
    groups: ArrayLike,
    *,
    intercept: bool = True,
    weights: ArrayLike = None,
    nan_policy: str = "raise",
    cov: str = "classical",
    clusters: ArrayLike = None,
    lags: int | None = None,
    frequencies: ArrayLike = None,
    ridge: ArrayLike = 0.0,
    family: str = "gaussian",
    offset: ArrayLike = None,
) -> Summary:
    """`summarize` for the rows of each label.

    By default each group minimises `sum(weights * (X @ coef + intercept - y)²)` over its rows.

    Args:
        X, y, groups, ridge: as for `fit_groups`: (N, D), (N,) or (N, K), and (N,) labels or a frame of key columns.
        intercept, weights, nan_policy, cov, clusters, lags, frequencies, family, offset: as for `summarize`, without
            batch dimensions. Clusters are counted, and lags taken, within each group.

    Returns:
        A summary with a batch of G fits, in the order of its sorted `labels`. Its `model` is a `GroupModel`, which for
        another family gives the log-odds or the logarithm of the rate.

    Example:
        >>> import torchlinreg as tlr
        >>> X, y = [[0], [1], [2], [3]] * 2, [1.0, 3.0, 4.0, 8.0, 0.0, 1.0, 0.0, 1.0]
        >>> s = tlr.summarize_groups(X, y, ["b"] * 4 + ["a"] * 4)
        >>> s.labels.tolist(), s.loc["b"].stderr
        (['a', 'b'], tensor([0.7937, 0.4243], dtype=torch.float64))
    """
    by_row = dict(weights=weights, groups=groups, clusters=clusters, frequencies=frequencies, offset=offset)
    (X, y, weights, groups, clusters, frequencies, offset), axes, indexes = align(X=X, y=y, **by_row)
    table, many_targets = to_problem(X, y, weights, intercept=intercept, nan_policy=nan_policy)
    refuse(table, "summarize_groups")
    table, options = to_options(table, cov, clusters, lags, frequencies, family, offset)
    refuse_batch(table)
    labels, codes = encode("groups", groups, table.rows, table.device)
    if lags:
        check_time_order(indexes, 'cov="HAC"', codes)
    count = len(labels)
    by_group = with_ridge(
        replace(table, batch=(count,)), ridge, many_targets, axes._replace(batch=(Axis(None, labels),))
    )
    if by_group.batch != (count,):
        raise ValueError(f"ridge has {by_group.count} values, but groups has one label; pass one for all groups")
    table.penalty = by_group.penalty
    kind, rounding = options.kind(table), Rounding.of(by_group, eps_of_columns(table, y))
    check_summary(table, count, count if cov == "classical" else None)

    first_rows = partial(origins.first_rows_of_groups, codes=codes, groups=count)
    table, origin = origins.subtract(table, first_rows, targets=kind.family == "gaussian")
    if kind.family == "poisson" or options.offset is not None:  # while a row still has the caller's number
        table, offset = screen(table, options.offset, nan_policy)
        options = options._replace(offset=offset)
    parts, rest = _from_sums(table, codes, count, options, rounding)
    if rest is None or len(rest):
        of_batch = partial(_of_batch, options, rounding, nan_policy)
        parts += map_groups(_with_options(table, options), codes, count, nan_policy, False, of_batch, rest)[0]
    solution, analysis, outcomes = collect(parts if len(parts) > 1 else [(slice(count), parts[0][1])], (count,))
    model = GroupModel(origin.restore(solution), many_targets, axes, labels)
    summary = Summary(model, table.dtype, kind, *analysis.with_origin(origin))
    if kind.family != "gaussian":
        families.check(outcomes, summary)
    return summary


def _from_sums(
    table: Problem, codes: Tensor, count: int, options: Options, rounding: Rounding
) -> tuple[list[tuple[Tensor, Fitted]], Tensor | None]:
    """The groups that `Backend.fused_groups` serves with their results, and the other groups, or None for all."""
    is_classical = options.cov == "classical" and options.family == "gaussian" and not options.by_row
    if not (is_classical and table.intercept) or table.penalty.has_ridge or table.on_gpu:
        return [], None
    rows = triangles.empty((count,), table.features, table.targets, table.device)
    solution = kernels.backend_for(table).fused_groups(replace(table, dtype=torch.float64), codes, count, rows)
    if solution is None:
        return [], None
    is_served = ((solution.rank != UNSETTLED) & rows.residual.isfinite()).all(1)
    rows, served = _with_weight_sums(rows, table, codes), is_served.nonzero()[:, 0]
    if len(served) < count:
        rows, solution = triangles.pick(rows, served), Solution(*(part[served] for part in solution))
    problem = replace(table, batch=(len(served),))
    runs = ((place, triangles.pick(rows, place), None) for place, _ in problem.chunks(factors.numbers_each(problem)))
    analysis = factors.from_triangles(problem, solution, rounding, runs)
    return [(served, Fitted(solution, analysis, solution.counts[:, :0, 0]))], (~is_served).nonzero()[:, 0]


def _with_weight_sums(rows: Triangle, table: Problem, codes: Tensor) -> Triangle:
    """With the pair weight and the log weight, which the kernel leaves out."""
    if not has_real_weights(table):
        return rows._replace(pair_weight=rows.weight - 1)
    pairs = rows.weight.clone()
    for run in spans(table.rows, table.features + table.targets, table.work_space):
        weights = cast(Tensor, table.row_range(run).fetch()[2]).flatten()
        pairs -= codes[run].bincount(weights / rows.weight[codes[run]] * weights, len(pairs))
        rows.log_weight.add_(codes[run].bincount(weights.log().nan_to_num_(neginf=0.0), len(pairs)))
    return rows._replace(pair_weight=pairs.clamp_(min=0))


def _with_options(table: Problem, options: Options) -> Problem:
    """The options' numbers for each row as further targets, so that they are gathered with the rest."""
    if not options.by_row:
        return table
    return table.with_targets(torch.cat([values.double() for values in (table.y, *options.by_row.values())], -1))


def _of_batch(
    options: Options, rounding: Rounding, nan_policy: str, batch: Problem, members: Tensor
) -> tuple[Tensor, Fitted]:
    if names := list(options.by_row):
        y, *others = batch.y.split([batch.targets - len(names)] + [1] * len(names), -1)
        batch, options = batch.with_targets(y), options._replace(**dict(zip(names, others, strict=True)))
    if options.codes is not None:
        options = options.with_codes(options.codes, options.clusters)
    if options.family != "gaussian":
        return members, families.fit(batch, options, rounding, nan_policy)[0]
    solution, analysis = least_squares(batch, options, rounding, nan_policy)
    return members, Fitted(solution, analysis, solution.counts[:, :0, 0])
