"""Choose the few problems and rows on which `guard` compares a kernel with plain torch."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.penalty import NO_PENALTY
from ...problem.tolerances import RANGE
from .guard import Comparison

# So many problems, or runs of rows, are compared. A run of results for each row is this long.
SAMPLES, SAMPLE_ROWS = 8, 1024


# Two float64 sums of a few thousand terms agree to this, even if all terms round the same way.
ROUNDING = 1e-12


def choose(promising: Tensor) -> list[int]:
    """Positions in the flattened mask, from its first to its last, each moved on to the next that is True."""
    mask = promising.flatten().view(torch.uint8)
    starts = {(len(mask) - 1) * i // (SAMPLES - 1) for i in range(SAMPLES)}
    return sorted(set(torch.stack([start + mask[start:].argmax() for start in starts]).tolist()))


def is_informative(results: Tensor) -> Tensor:
    return results.isfinite() & (results != 0)


def sampled_runs(problem: Problem, promising: Tensor, length: int) -> Iterator[tuple[slice, int, Problem]]:
    """Some of the runs (b, runs) of `length` rows: the problem's place, the run's number, and the run as a problem."""
    for position in choose(promising):
        at, run = divmod(position, promising.shape[1])
        yield (
            slice(at, at + 1),
            run,
            problem.select(range(at, at + 1)).row_range(slice(run * length, (run + 1) * length)),
        )


def sampled_rows(problem: Problem, results: Tensor) -> Iterator[tuple[slice, slice, Problem]]:
    """The same where each row has results (b, N, n), with the rows in place of the run's number."""
    length = min(problem.rows, SAMPLE_ROWS)
    promising = torch.nn.functional.pad(is_informative(results[..., 0]), (0, -problem.rows % length))
    for at, run, part in sampled_runs(problem, promising.unflatten(1, (-1, length)).any(2), length):
        yield at, slice(run * length, (run + 1) * length), part


def magnitudes(single: Problem, origin: Tensor) -> Problem:
    """With |data - origin| as its data. Given lines of one sign, a primitive then sums its terms' magnitudes."""
    x_origin, y_origin = origin[:, None].tensor_split([single.features], 2)
    X, y = (single.take(single.X) - x_origin).abs(), (single.take(single.y) - y_origin).abs()
    weights = None if single.weights is None else single.take(single.weights)
    return replace(single, X=X, y=y, weights=weights, penalty=NO_PENALTY, batch=(1,), index=None)


def to_rounding(name: str, found: Tensor, wanted: Tensor, terms: Tensor) -> Comparison:
    """`terms` is the sum of the magnitudes. Where that has overflowed, a gradient's is 0."""
    dtype, wanted, terms = torch.finfo(found.dtype), wanted.to(found.dtype).double(), terms.abs()
    allowed = ROUNDING * terms + 2 * dtype.eps * wanted.abs() + max(dtype.tiny, 1 / RANGE)
    return Comparison(name, found, wanted, allowed.where(2 * terms >= wanted.abs(), torch.inf))
