"""Check the offset of a generalised linear model, and the counts of a Poisson regression."""

import math
from dataclasses import replace

from torch import Tensor

from ..inputs.arguments import with_batch_dims
from ..inputs.containers import ArrayLike, to_tensor
from ..inputs.faults import name_problem
from ..inputs.origins import usable_rows
from ..problem import Problem, unravel
from .arguments import widened


def to_offset(value: ArrayLike, problem: Problem) -> tuple[Problem, Tensor]:
    """The problem, whose batch the offset may widen, and the offset (B, N or 1, 1) in float64."""
    offset, home = to_tensor("offset", value, problem.X.device).double(), problem.X.device
    if offset.ndim and offset.shape[-1] != problem.rows:
        raise ValueError(
            f"offset has shape {tuple(offset.shape)}, but X has {problem.rows} rows; "
            f"pass a number, or one for each row, as (..., {problem.rows})"
        )
    if offset.ndim and offset.device != home:
        raise ValueError(f'offset is on {offset.device}, but the other data on {home}; pass offset.to("{home}")')
    offset = offset.unsqueeze(-1) if offset.ndim else offset.to(home).reshape(1, 1)
    problem = widened(problem, offset=offset)
    return problem, with_batch_dims(offset, problem.batch)


def screen(problem: Problem, offset: Tensor | None, nan_policy: str) -> tuple[Problem, Tensor | None]:
    """`screen_offset` for a Poisson regression, which also refuses a negative count."""
    problem, offset = (problem, None) if offset is None else screen_offset(problem, offset, nan_policy)
    y = problem.y
    if y.dtype.is_signed and y.numel() and not y.amin() >= 0:
        _refuse(problem, "y", y, y < 0, "counts must be at least 0")
    return problem, offset


def screen_offset(problem: Problem, offset: Tensor, nan_policy: str) -> tuple[Problem, Tensor]:
    """Refuse a value that `nan_policy` forbids. Any other that is not finite becomes a NaN in y."""
    if offset.isfinite().all():
        return problem, offset
    if nan_policy != "propagate":
        cure = 'give the row weight 0, as one without exposure, or drop a NaN with nan_policy="omit"'
        _refuse(problem, "offset", offset, offset.isinf() if problem.omit else ~offset.isfinite(), cure)
    known = offset.isfinite()
    return replace(problem, y=problem.y.double().where(known, math.nan)), offset.where(known, 0.0)


def _refuse(problem: Problem, name: str, values: Tensor, bad: Tensor, cure: str) -> None:
    """Raise for the first `bad` value in a row that is used."""
    shape = *problem.batch, problem.rows, values.shape[-1]
    bad, values = bad.expand(shape), values.expand(shape)
    if len(found := (bad & usable_rows(problem, bad)[..., None]).flatten().nonzero()[:, 0]):
        position, row, _ = unravel(found[0], (problem.count, *shape[-2:]))
        where = f" in problem {name_problem(position, problem.batch)}" if problem.batch else ""
        raise ValueError(f"{name} holds {values[unravel(found[0], shape)].item():g}{where} at row {int(row)}; {cure}")
