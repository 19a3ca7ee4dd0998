"""The fit, its gradients and its inverse root as operators, which tracing and `vmap` cannot see into.

Each takes X, y, weights and the terms of the `Penalty` with the same number of batch dimensions, then `Settings`.
`autograd` supplies their derivatives.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..inputs.penalties import check_penalty
from ..problem import Omit, Problem
from ..problem.penalty import Penalty
from ..problem.solution import Fitted, Solution
from ..runtime.devices import is_gpu
from ..solvers import penalised
from ..solvers.closed_form import orthogonal
from . import batches, faces, inverse

_DATA = (
    "Tensor X, Tensor y, Tensor? weights, Tensor? ridges, Tensor? lasso, Tensor? shares, Tensor? lower, Tensor? upper"
)
# Where the data ends among the arguments, and for `gradients` where the `Fitted` after it does.
DATA_END = 3 + len(Penalty._fields)
FITTED_END = DATA_END + len(Fitted._fields)
_SETTINGS = "float ridge, bool intercept, float cutoff, bool single, str solver, str nan_policy, str device, str coarse"


class Settings(NamedTuple):
    ridge: float  # if there is no tensor of ridges
    intercept: bool
    cutoff: float
    single: bool
    solver: str
    nan_policy: str
    device: str  # that computes, or "" for the data's own
    coarse: str = ""  # `Problem.coarse` in the digits 0 and 1; `vmap` would take a sequence apart


def take_apart(problem: Problem, solver: str, nan_policy: str) -> tuple[tuple[Any, ...], Settings]:
    ridges, ridge = (
        (problem.penalty.ridge, 0.0) if isinstance(problem.penalty.ridge, Tensor) else (None, problem.penalty.ridge)
    )
    if torch.compiler.is_dynamo_compiling() and ridge > 0:  # an operator's float is a constant of the graph
        ridges, ridge = problem.X.new_ones([1] * problem.X.ndim, dtype=torch.float64) * ridge, 0.0
    device = "" if problem.device == problem.X.device else str(problem.device)
    single = problem.dtype is torch.float32
    coarse = "".join(["1" if each else "0" for each in problem.coarse]) if problem.coarse else ""
    settings = Settings(ridge, problem.intercept, problem.cutoff, single, solver, nan_policy, device, coarse)
    return (problem.X, problem.y, problem.weights, ridges, *problem.penalty[1:]), settings


def put_together(data: Any, settings: Settings, *others: Tensor) -> Problem:
    """The problem, over a batch that also covers `others`."""
    X, y, weights, ridges, *terms = data
    shapes = [t.shape[:-2] for t in (*data, *others) if t is not None]
    batch = shapes[0] if all(shape == shapes[0] for shape in shapes) else torch.broadcast_shapes(*shapes)
    return Problem(
        X, y, weights, Penalty(settings.ridge if ridges is None else ridges, *terms), tuple(batch),
        X.shape[-2], X.shape[-1], y.shape[-1], settings.intercept,
        Omit.IN_X_OR_Y if settings.nan_policy == "omit" else Omit.NOWHERE, settings.cutoff,
        torch.float32 if settings.single else torch.float64, torch.device(settings.device or X.device),
        compensated=not settings.single, coarse=tuple([digit == "1" for digit in settings.coarse]) or None,
    )  # fmt: skip


def has_targets_apart(problem: Problem) -> bool:
    """Whether the targets may differ in their rows or their ridge, and so each gets a centre."""
    return problem.targets > 1 and (problem.omit is not Omit.NOWHERE or problem.penalty.per_target)


def _fit_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    problem = put_together(arguments[:DATA_END], Settings(*arguments[DATA_END:]))
    return tuple(Solution.empty(problem, problem.targets if has_targets_apart(problem) else 1))


def _fit(*arguments: Any) -> tuple[Tensor, ...]:
    settings = Settings(*arguments[DATA_END:])
    problem = put_together(arguments[:DATA_END], settings)
    if not (problem.penalty.is_plain and is_gpu(problem.X.device)):  # there the ladder checks a ridge
        check_penalty(problem.penalty)
    solution = penalised.solve(problem, settings.solver, settings.nan_policy)
    centre = solution.centre.expand_as(solution.coef) if has_targets_apart(problem) else solution.centre
    return tuple(part.contiguous() for part in solution._replace(centre=centre))


def _gradient_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    data, needs = arguments[:DATA_END], arguments[FITTED_END]
    return tuple(t.new_empty(t.shape) if need else data[0].new_empty(0) for t, need in zip(data, needs, strict=True))


def _gradients(*arguments: Any) -> tuple[Tensor, ...]:
    fitted, needs, settings = (
        Fitted(*arguments[DATA_END:FITTED_END]),
        arguments[FITTED_END],
        Settings(*arguments[FITTED_END + 1 :]),
    )
    found = batches.gradients(put_together(arguments[:DATA_END], settings, *fitted), fitted, needs, settings.solver)
    return tuple([arguments[0].new_empty(0) if gradient is None else gradient for gradient in found])


def _root_shapes(*arguments: Any) -> Tensor:
    problem = put_together(arguments[:DATA_END], Settings(*arguments[DATA_END:]))
    rows = problem.rows if problem.is_wide and problem.penalty.is_plain else problem.features
    return problem.X.new_empty(*problem.batch, rows, problem.features, dtype=torch.float64)


def _root(*arguments: Any) -> Tensor:
    problem, out = put_together(arguments[:DATA_END], Settings(*arguments[DATA_END:])), _root_shapes(*arguments)
    flat = out.view(problem.count, *out.shape[-2:])
    if out.numel() and not problem.penalty.is_plain:
        return _root_of_face(problem, out.zero_())
    for place, part in problem.chunks(inverse.qr_work_space(problem)) if out.numel() else []:
        flat[place] = orthogonal.inverse_root(part, kernels.backend_for(part))[1]
    return out


def _root_of_face(problem: Problem, out: Tensor) -> Tensor:
    """Of the first target, which stands for all."""
    solution = penalised.solve(problem.some_targets(slice(1)))
    is_free, flat = (
        faces.Face.of(problem.penalty, solution.coef, solution.rank).is_free,
        out.view(problem.count, *out.shape[-2:]),
    )
    for place, part in problem.chunks(faces.work_space(problem)):
        own, rank = part.take(is_free).bool(), part.take(solution.counts)[..., 0].long()
        root = faces.inverse_roots(faces.triangle_of_design(part), part, own, rank, kernels.backend_for(part))[1][:, 0]
        flat[place, : root.shape[1]] = root
    return out


def _define(name: str, schema: str, compute: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    torch.library.define(f"torchlinreg::{name}", schema)
    torch.library.impl(f"torchlinreg::{name}", "CompositeExplicitAutograd", compute)
    torch.library.register_fake(f"torchlinreg::{name}", shapes)
    operator = getattr(torch.ops.torchlinreg, name).default

    def batched(info: Any, axes: Any, *arguments: Any) -> tuple[Any, Any]:
        """The mapped axis becomes one more batch dimension."""
        moved = [
            (value[None] if axis is None else value.movedim(axis, 0)) if isinstance(value, Tensor) else value
            for value, axis in zip(arguments, axes, strict=True)
        ]
        if name != "gradients":
            return operator(*moved), 0
        needs = arguments[FITTED_END]  # each index of the mapped axis gets a gradient of its own
        for i in range(DATA_END):
            moved[i] = moved[i].expand(info.batch_size, *moved[i].shape[1:]) if needs[i] else moved[i]
        return operator(*moved), tuple(0 if need else None for need in needs)

    torch.library.register_vmap(f"torchlinreg::{name}", batched)
    return operator


_FITTED = ", ".join(f"Tensor {name}" for name in Fitted._fields)
fit = _define("fit", f"({_DATA}, {_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)", _fit, _fit_shapes)
gradients = _define(
    "gradients",
    f"({_DATA}, {_FITTED}, bool[] needs, {_SETTINGS}) -> ({', '.join(['Tensor'] * DATA_END)})",
    _gradients,
    _gradient_shapes,
)
root = _define("root", f"({_DATA}, {_SETTINGS}) -> Tensor", _root, _root_shapes)
