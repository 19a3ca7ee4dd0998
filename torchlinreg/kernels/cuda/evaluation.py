"""Launch and check the kernels for predictions, residuals and scores."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...problem import Problem, edits, unravel
from ...problem.membership import Groups, Membership, Windows
from ...problem.solution import Predictor
from ...problem.weights import is_in_range
from ..portable import evaluation as portable
from ..portable.groups import sort_rows
from ..portable.scores import Slots, Sums, sums_of
from . import guard, shapes
from .device.evaluation import evaluate_rows, finish_errors, sum_errors
from .guard import Comparison, Unusable
from .operands import Operand, describe, describe_data
from .sampling import ROUNDING, choose, is_informative, sampled_rows, to_rounding

# The sums that a program of `finish_errors` takes at a time: one for each thread.
FINISH_THREADS = 128


class Call(NamedTuple):
    """The arguments of `evaluate`, with the intercept as (B, [F,] K, 1)."""

    problem: Problem
    predictor: Predictor
    intercept: Tensor | None
    members: Membership | None

    def model_operands(self) -> tuple[Any, ...]:
        """The kernels' arguments from `coef` to `tolerance`."""
        parts, by_row = (*self.predictor, self.intercept), self.members is not None

        def operand(tensor: Tensor) -> Operand:
            if by_row:
                return tensor, *describe(self.problem, tensor.select(-3, 0))[1:]
            return describe(self.problem, tensor)

        operands = [None if t is None else operand(t) for t in parts]
        steps = tuple(t.stride(-3) if by_row and t is not None else 0 for t in parts)
        return *operands, steps, edits.tolerance(self.predictor.level.dtype, self.problem.features)


def evaluate(
    problem: Problem, predictor: Predictor, score: str | None = None,
    intercept: Tensor | None = None, members: Membership | None = None,
) -> Tensor:  # fmt: skip
    if _has_kernel(problem, predictor, members):
        shown = None if intercept is None else intercept.view(*predictor.level.shape[:-1], 1)
        call = Call(problem, predictor, shown, members)
        with suppress(Unusable):
            return _finish(problem, _sum(call, score == "r2"), members) if score else _values(call)
    return portable.evaluate(problem, predictor, score, intercept, members)


def _has_kernel(problem: Problem, predictor: Predictor, members: Membership | None) -> bool:
    """Many fits on one X are a matrix product, which torch does better."""
    if not predictor.coef.numel():
        return False
    sharing = math.prod(problem.batch) // max(1, problem.X.shape[:-2].numel())
    fits = 1 if members else predictor.coef.shape[-2] * sharing
    return shapes.has_kernel(replace(problem, targets=fits), shapes.MAX_PASS_FEATURES)


def _values(call: Call) -> Tensor:
    problem, members, targets = call.problem, call.members, call.predictor.coef.shape[-2]
    out = torch.empty(problem.count, problem.rows, targets, dtype=problem.dtype, device=problem.device)
    ((x, y, _), width), sizes = describe_data(problem), shapes.for_pass(problem.rows, problem.features)
    fits, lag = members.fits() if isinstance(members, Groups) else None, getattr(members, "lag", None)
    tiles = -(-problem.rows // sizes["T"])
    guard.launch(
        partial(_compare_values, call, out),
        evaluate_rows, problem.count * tiles, problem.device, x, y if problem.targets else None, *call.model_operands(),
        fits, out, problem.rows, lag, tiles, problem.features // width, targets, V=width, **sizes,
    )  # fmt: skip
    return out.reshape(*problem.shape, problem.rows, targets)


def _sum(call: Call, r2: bool) -> Tensor:
    """The `Sums` of each segment, as (problems or groups, K, segments, 5 or 2)."""
    problem, members, slots, each = call.problem, call.members, call.problem.count, call.problem.rows
    order = edges = n_rows = None
    lag, min_rows, strict = 0, 0, False
    if isinstance(members, Groups):
        slots = len(call.predictor.coef)
        (order, edges), each = sort_rows(members.fits(), slots), -(-problem.rows // slots)
    elif members:
        n_rows, lag, min_rows, strict = describe(problem, members.counts[..., 1]), *members[1:]
    (data, width), sizes = describe_data(problem), shapes.for_pass(each, problem.features)
    tile, scores, count = sizes["T"], slots * problem.targets, 5 if r2 else 2
    most = min(-(-each // tile), problem.work_space // (scores * count))
    segments = shapes.split_rows(problem.rows, 0, scores * sizes["num_warps"], tile, tile, most)[1]
    sums = torch.empty(slots, problem.targets, segments, count, dtype=torch.float64, device=problem.device)
    guard.launch(
        partial(_compare_sums, call, order, edges, tile, sums),
        sum_errors, scores * segments, problem.device, *data, *call.model_operands(), order, edges, n_rows, sums,
        problem.rows, lag, min_rows, segments, problem.features // width, problem.targets,
        V=width, OMIT=bool(problem.omit), STRICT=strict, R2=r2, **sizes,
    )  # fmt: skip
    return sums


def _finish(problem: Problem, sums: Tensor, members: Membership | None) -> Tensor:
    out = torch.empty(sums.shape[:2], dtype=problem.dtype, device=problem.device)
    segments, scores = sums.shape[2], out.numel()
    together = FINISH_THREADS if segments == 1 else 1
    guard.launch(
        partial(_compare_scores, sums, out),
        finish_errors, -(-scores // together), problem.device, sums, out, scores, segments,
        M=together, N=FINISH_THREADS // together, R2=sums.shape[3] > 2,
    )  # fmt: skip
    return out if isinstance(members, Groups) else out.reshape(*problem.shape, problem.targets)


class _Sample(NamedTuple):
    """Some rows of one problem, evaluated in plain torch."""

    problem: Problem
    values: Tensor  # (n, K), in float64
    terms: Tensor  # the sums of the magnitudes behind them
    slots: Slots  # which rows count in a score


def _sample(call: Call, at: int, rows: slice | Tensor) -> _Sample:
    problem, members = call.problem, call.members
    position = torch.as_tensor(at if problem.index is None else problem.index[at])
    where = tuple(map(int, unravel(position, problem.batch)))
    fits = None if members is None else members.fits()[rows]

    def of_problem(tensor: Tensor) -> Tensor:
        return tensor.expand(*problem.batch, *tensor.shape[len(where) :])[where]

    def of_rows(tensor: Tensor) -> Tensor:
        return of_problem(tensor)[None] if fits is None else of_problem(tensor)[fits.clamp(min=0)]

    X, y = (of_problem(t)[rows].double() for t in (problem.X, problem.y))
    weights = None if problem.weights is None else of_problem(problem.weights)[rows]
    stored = Predictor(*map(of_rows, call.predictor))
    shown = edits.checked(stored, None if call.intercept is None else of_rows(call.intercept))
    values = portable.from_centre(X[:, None], y[:, None], *(t.double() for t in shown))[:, 0]
    coef, centre, level = (t.double().abs() for t in shown)
    terms = portable.from_centre(X[:, None].abs(), -y[:, None].abs(), coef, -centre, level)[:, 0].abs()
    slots = Slots()
    if isinstance(members, Windows) and fits is not None:
        values = values.where(fits[:, None] >= 0, math.nan)
        slots = Slots(fits, windows=members._replace(counts=of_problem(members.counts)))
    return _Sample(replace(problem, X=X, y=y, weights=weights, batch=(), rows=len(X), index=None), values, terms, slots)


def _compare_values(call: Call, out: Tensor) -> Iterator[Comparison]:
    for at, rows, _ in sampled_rows(call.problem, out):
        sample = _sample(call, at.start, rows)
        yield to_rounding("values", out[at.start, rows], sample.values, sample.terms)


def _compare_sums(
    call: Call, order: Tensor | None, edges: Tensor | None, tile: int, sums: Tensor
) -> Iterator[Comparison]:
    segments, r2 = sums.shape[2], sums.shape[3] > 2
    for position in choose(is_informative(sums[..., 0]).any(1)):
        slot, segment = divmod(position, segments)
        first, stop = (0, call.problem.rows) if edges is None else edges[slot : slot + 2].tolist()
        run = -(-(stop - first) // (segments * tile)) * tile
        rows = slice(first + segment * run, min(stop, first + (segment + 1) * run))
        if rows.start >= rows.stop:
            continue
        part, values, terms, slots = _sample(call, slot, rows) if order is None else _sample(call, 0, order[rows])
        found, wanted = Sums(*sums[slot, :, segment].T), sums_of(part, values.square(), r2, True, slots)
        if ((wanted.weight > 0) & (wanted.scale != 1)).any():  # the kernel's sums are out of range
            continue
        at_most = sums_of(part, (values.abs() + ROUNDING * terms).square(), False, True, slots).errors
        yield Comparison("errors", found.errors, wanted.errors, (at_most - wanted.errors).abs() + ROUNDING * at_most)
        yield to_rounding("weights", found.weight, wanted.weight, wanted.weight)
        if r2:
            anchor, mean, spread = map(torch.as_tensor, wanted[2:5])
            size = anchor.abs() + mean.abs() + (spread / wanted.weight).sqrt()
            yield to_rounding("means", torch.as_tensor(found.anchor + found.mean), anchor + mean, size)
            yield to_rounding("spreads", torch.as_tensor(found.spread), spread, spread)


def _compare_scores(sums: Tensor, out: Tensor) -> Iterator[Comparison]:
    chosen = choose(is_informative(out))
    segments = sums.flatten(0, 1)[chosen].unbind(1)
    joined = reduce(Sums.joined, (Sums(*segment.T) for segment in segments))
    wanted = joined.score().where(is_in_range(joined.weight), math.nan)
    yield to_rounding("scores", out.flatten()[chosen], wanted, wanted.abs() + (sums.shape[3] > 2))
