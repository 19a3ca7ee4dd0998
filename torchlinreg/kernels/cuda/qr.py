"""Launch and check the kernels that reduce rows to their triangle."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.statistics import column_norms
from ...problem.tolerances import EPS64, RANGE
from ...problem.triangle import TOTALS, Triangle, merge, unpack
from .. import portable
from . import guard, shapes
from .device.householder import factor_rows, merge_factors
from .guard import Comparison, Unusable
from .operands import describe_data
from .sampling import ROUNDING, choose, is_informative, sampled_runs

# Past this the triangle no longer fits into the registers of one program.
MAX_FEATURES = 64
# Padded columns of [X y] -> (rows of a tile, warps). A thread holds 8 or 16 numbers of the tile.
TILES = {8: (64, 1), 16: (32, 2), 32: (32, 4), 64: (32, 8), 128: (16, 8)}
# At most so many tiles are folded into one triangle: on repetitive data each fold rounds the same way.
MAX_TILES = 16
# Where that would leave most of a card idle, a program takes only this many, or this many rows for each feature.
MIN_TILES, MIN_ROWS_PER_FEATURE = 4, 8
# No float64 has a logarithm of a larger magnitude.
MAX_LOGARITHM = 745

Stored = tuple[Tensor, Tensor]  # the lines (b, parts, D + 3, D + K) and the totals (b, parts, TOTALS)


def triangle(problem: Problem) -> Triangle:
    if has_kernel(problem):
        if problem.count * numbers_each(problem) > problem.work_space and problem.rows > _run(problem):
            halves = slice(problem.rows // 2), slice(problem.rows // 2, None)
            return merge([triangle(problem.row_range(half)) for half in halves], problem.count, problem.features)
        with suppress(Unusable):
            return by_kernels(problem, None)
    return portable.triangle(problem)


def has_kernel(problem: Problem) -> bool:
    fits = 0 < problem.features <= MAX_FEATURES and problem.features + problem.targets <= max(TILES)
    return fits and problem.rows > 0 and problem.count > 0


def numbers_each(problem: Problem) -> int:
    """The work space that a problem takes."""
    return -(-problem.rows // _run(problem)) * (problem.features + 3) * (problem.features + problem.targets)


def by_kernels(problem: Problem, ridges: Tensor | None) -> Triangle:
    """With rows for the `ridges` (b,) on top. Each launch after the first merges at least 4 triangles into one."""
    (data, width), sizes, run = describe_data(problem), _sizes(problem), _run(problem)
    features, columns, parts = problem.features, problem.features + problem.targets, -(-problem.rows // run)

    def new(parts: int) -> Stored:
        lines = torch.empty(problem.count, parts, features + 3, columns, dtype=torch.float64, device=problem.device)
        return lines, lines.new_empty(problem.count, parts, TOTALS)

    stored = new(parts)
    guard.launch(
        partial(_compare_runs, problem, ridges, stored, run),
        factor_rows, problem.count * parts, problem.device, *data, ridges, *stored,
        problem.rows, run, parts, features // width, problem.targets,
        V=width, INTERCEPT=problem.intercept, OMIT=int(problem.omit), **sizes,
    )  # fmt: skip
    fan = _fan(problem)
    while parts > 1:
        merged = new(groups := -(-parts // fan))
        guard.launch(
            partial(_compare_merges, problem, stored, merged, fan),
            merge_factors, problem.count * groups, problem.device, *stored, *merged,
            parts, fan, groups, features, columns, INTERCEPT=problem.intercept, **sizes,
        )  # fmt: skip
        stored, parts = merged, groups
    return _at(stored, slice(None), 0)


def _sizes(problem: Problem) -> dict[str, int]:
    width = max(min(TILES), shapes.padded(problem.features + problem.targets))
    rows, warps = TILES[width]
    return dict(H=max(width // 2, shapes.padded(problem.features)), P=width, T=rows, num_warps=warps)


def _run(problem: Problem) -> int:
    """The rows of a program."""
    sizes = _sizes(problem)
    warps = problem.count * problem.rows // (MAX_TILES * sizes["T"]) * sizes["num_warps"]
    fewest = max(MIN_TILES, MIN_ROWS_PER_FEATURE * problem.features // sizes["T"])
    return sizes["T"] * (MAX_TILES if warps >= shapes.FEW_WARPS else min(fewest, MAX_TILES))


def _fan(problem: Problem) -> int:
    """The triangles that a program merges. Their means make one tile."""
    tile = _sizes(problem)["T"]
    return min(tile, MAX_TILES * tile // problem.features)


def _at(stored: Stored, problems: slice | int, parts: slice | int) -> Triangle:
    return unpack(stored[0][problems, parts], stored[1][problems, parts])


def _promising(stored: Stored) -> Tensor:
    """(b, parts): whether a triangle's first diagonal entry says anything."""
    return is_informative(stored[0][:, :, 1, 0])


def _compare_runs(problem: Problem, ridges: Tensor | None, stored: Stored, run: int) -> Iterator[Comparison]:
    for at, part, rows in sampled_runs(problem, _promising(stored), run):
        wanted = portable.triangle(rows)
        if ridges is not None and part == 0:
            penalty = (
                torch.eye(problem.features, wanted.factor.shape[2], device=problem.device) * ridges[at, None].sqrt()
            )
            wanted = wanted._replace(factor=torch.cat([penalty[None], wanted.factor], 1))
        yield from _compare(problem, _at(stored, at, part), wanted)


def _compare_merges(problem: Problem, stored: Stored, merged: Stored, fan: int) -> Iterator[Comparison]:
    for position in choose(_promising(merged)):
        at, group = divmod(position, merged[0].shape[1])
        wanted = merge([_at(stored, at, slice(group * fan, (group + 1) * fan))], 1, problem.features)
        yield from _compare(problem, _at(merged, slice(at, at + 1), group), wanted)


def _compare(problem: Problem, found: Triangle, wanted: Triangle) -> Iterator[Comparison]:
    """A factor is not unique, so the products of its unit columns are compared. There is one problem."""

    def with_residuals(rows: Triangle) -> Tensor:
        return torch.cat([rows.factor, torch.nn.functional.pad(rows.residual, (problem.features, 0))[:, None]], 1)

    if not (wanted.factor[..., : problem.features].sum() + wanted.weight.sum()).isfinite():
        return
    norms = column_norms(with_residuals(wanted))
    ours, theirs = (with_residuals(rows) / norms.masked_fill(norms == 0, 1.0) for rows in (found, wanted))
    design = slice(problem.features)
    yield Comparison("factors", ours[..., design].mT @ ours, theirs[..., design].mT @ theirs, ROUNDING)
    yield Comparison("factors", ours.square().sum(1), theirs.square().sum(1), ROUNDING)
    allowed = ROUNDING * norms / wanted.weight.sqrt()[:, None]
    yield Comparison("means or weights", found.origin - wanted.origin + found.drift, wanted.drift, allowed)
    yield Comparison("means or weights", found.origin, wanted.origin, allowed + 4 * EPS64 * wanted.origin.abs())
    for ours, theirs in (found.weight, wanted.weight), (found.pair_weight, wanted.pair_weight):
        yield Comparison("means or weights", ours, theirs, ROUNDING * theirs.abs() + 1 / RANGE)
    yield Comparison("means or weights", found.rows, wanted.rows, 0.0)
    yield Comparison("means or weights", found.log_weight, wanted.log_weight, MAX_LOGARITHM * ROUNDING * wanted.rows)
