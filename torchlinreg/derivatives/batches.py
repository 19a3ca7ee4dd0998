"""Bring a batch to the rule in chunks, and add up the gradients of what its problems share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from .. import kernels
from ..problem import Omit, Problem
from ..problem.solution import Fitted
from ..problem.weights import rescaled, scale_of
from ..runtime.pages import on_huge_pages
from ..solvers.closed_form.regrouping import join_targets, split_targets
from . import faces
from .rule import fill_gradients


def gradients(problem: Problem, fitted: Fitted, needs: Sequence[bool], solver: str) -> list[Tensor | None]:
    """The gradients of X, y, weights and the penalty's terms, shaped like them, and None for those not in `needs`."""
    inputs = _inputs(problem)
    is_apart = fitted.centre.shape[-2] > 1 or problem.penalty.per_target
    if problem.omit and problem.targets > 1 and not is_apart:  # a target with gaps would have a centre of its own
        problem = replace(problem, omit=Omit.IN_X)
    if is_apart:
        apart = Fitted(*(part.unsqueeze(-2) for part in fitted._replace(centre=fitted.centre.expand_as(fitted.coef))))
        dX, dy, *others = gradients(problem.target_by_target(), apart, needs, solver)
        found = [dX, None if dy is None else dy.squeeze(-1).mT, *others]
    elif shared := _shared_axes(problem, fitted):
        found = _as_targets(problem, fitted, needs, solver, shared)
    else:
        found = _by_chunks(problem, fitted, needs, solver)
    return [None if d is None else _like(d, t) for d, t in zip(found, inputs, strict=True)]


def _like(gradient: Tensor, tensor: Tensor) -> Tensor:
    same = gradient.shape == tensor.shape and gradient.dtype is tensor.dtype
    return (gradient if same else gradient.reshape(tensor.shape).to(tensor.dtype)).contiguous()


def _inputs(problem: Problem) -> list[Tensor]:
    return [problem.X, problem.y, problem.weights, *problem.penalty]  # type: ignore[list-item]


def _shared_axes(problem: Problem, fitted: Fitted) -> list[int]:
    """Along these the gradients of the design add up, just as they do over its targets."""
    design = [t for t in (problem.X, problem.weights, *problem.penalty.tensors) if t is not None]
    return [
        axis
        for axis, size in enumerate(problem.batch)
        if size > 1 and not problem.omit and problem.y.shape[axis] == size and all(t.shape[axis] == 1 for t in design)
    ]


def _as_targets(
    problem: Problem, fitted: Fitted, needs: Sequence[bool], solver: str, shared: list[int]
) -> list[Tensor | None]:

    def join(tensor: Tensor) -> Tensor:
        """(B, K, n), with the shared axes moved into K."""
        return join_targets(problem.with_targets(tensor.mT), shared).y.mT

    together, joined = join_targets(problem, shared), Fitted(*map(join, fitted))
    # Each problem's centre is the same mean, but may have been rounded from another sum.
    centre = joined.centre.nan_to_num(-math.inf).amax(-2, keepdim=True)
    moved = ((centre - joined.centre).repeat_interleave(problem.targets, -2)).double()
    offset = joined.level[..., 1] + (moved * joined.coef).sum(-1)
    joined = joined._replace(
        centre=centre,
        level=torch.stack([joined.level[..., 0].double(), offset], -1),
        d_coef=joined.d_coef - joined.d_level[..., 1:] * moved,
    )
    dX, dy, *others = _by_chunks(together, joined, needs, solver)
    if dy is not None:
        dy = split_targets(dy.reshape(together.y.shape), problem, shared, -1)
    return [dX, dy, *others]


def _by_chunks(problem: Problem, fitted: Fitted, needs: Sequence[bool], solver: str) -> list[Tensor | None]:
    """Each gradient as (count, m, n). An input that problems share gets the sum over them.

    The gradient of an input that each problem has to itself is written in place, and needs no room of its own.
    """
    inputs, backend = _inputs(problem), kernels.backend_for(problem)
    empty = not (problem.rows and problem.targets and problem.count)
    own = [
        need and t.shape[:-2] == problem.batch and t.device == problem.device
        for t, need in zip(inputs, needs, strict=True)
    ]
    totals = [
        on_huge_pages(
            t.new_empty(math.prod(t.shape[:-2]), *t.shape[-2:], dtype=torch.promote_types(t.dtype, torch.float32))
        )
        if need
        else None
        for t, need in zip(inputs, needs, strict=True)
    ]
    for total, direct in zip(totals, own, strict=True):
        if total is not None and (empty or not direct):
            total.zero_()
    numbers_each = (problem.features + 1) * (
        8 * problem.targets + (problem.rows if problem.is_wide else problem.features)
    )
    if not problem.penalty.is_plain:
        numbers_each += faces.work_space(problem)
    numbers_each += sum(
        math.prod(t.shape[1:]) for t, direct in zip(totals, own, strict=True) if t is not None and not direct
    )
    scale = cache(lambda: scale_of(problem))
    scaled = cache(lambda: rescaled(problem, scale()))
    for place, part in [] if empty else _chunks(problem, numbers_each):
        out = [
            None if t is None else t[place] if direct else t.new_empty(part.count, *t.shape[1:], device=part.device)
            for t, direct in zip(totals, own, strict=True)
        ]
        # Cholesky certifies no problem whose weights are so extreme that its inverse leaves the range.
        if fill_gradients(part, fitted, solver, backend, out) and (factor := scale()) is not None:
            fill_gradients(replace(scaled(), index=part.index), fitted, solver, backend, out)
            for found in out[2:5]:  # the weights, the ridge and the lasso were scaled
                if found is not None:
                    found.mul_(part.take(factor))
        for tensor, total, found, direct in zip(inputs, totals, out, own, strict=True):
            if total is not None and found is not None and not direct:
                _add_up(total, found.to(total.device), tensor.shape[:-2], problem.batch, place)
    return totals


def _chunks(problem: Problem, numbers_each: int) -> Iterable[tuple[slice, Problem]]:
    """A batch that fits into the work space stays whole, so that its tensors need not be indexed."""
    whole = problem.count * numbers_each <= problem.work_space
    return [(slice(None), problem)] if whole else problem.chunks(numbers_each)


def _add_up(total: Tensor, found: Tensor, shape: tuple[int, ...], batch: tuple[int, ...], place: slice) -> None:
    if len(total) == 1:
        total += found.sum(0)
    else:
        owners = torch.arange(len(total), device=total.device).reshape(shape).expand(batch).flatten()[place]
        total.index_put_((owners,), found, accumulate=True)  # unlike index_add_, it is repeatable on CUDA
