"""Gradient descent on the same objective as the closed form, with gradients from autograd.

The closed form is the yardstick for the stopping test, because a small gradient proves nothing on
an ill-conditioned problem. It never enters a step.
"""

import itertools
import math
import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...problem import Omit, Problem
from ...problem.solution import Solution
from ..closed_form import ladder
from .objective import Objective, Point, sums_of_squares

# On a GPU the host looks at the result of one step in this many. A problem that has arrived stands still.
GPU_STEPS_UNSEEN = 16


@dataclass(frozen=True)
class GradientDescent:
    """Settings for `fit(..., solver=GradientDescent(...))`; `solver="gd"` takes the defaults.

    By default each problem is standardised and follows conjugate directions with an exact line
    search, so there is no learning rate.

    Args:
        max_steps: stop after this many steps and return what was reached. With None, a problem
            that does not reach `tol` raises `ConvergenceError`.
        tol: the distance from the closed form at which a problem stops, relative and in
            standardised units. The default is 1e-3 for float32 results and 1e-6 for float64.
        optimizer: a function from a list of parameters to a `torch.optim` optimizer. It takes
            exactly `max_steps` steps, from zero, on the unscaled parameters.
        progress: show a progress bar.

    Example:
        >>> import torch, torchlinreg as tlr
        >>> X = torch.arange(4.0)[:, None]
        >>> sgd = tlr.GradientDescent(500, optimizer=lambda p: torch.optim.SGD(p, lr=0.1))
        >>> tlr.fit(X, 2 * X[:, 0] + 1, solver=sgd).coef
        tensor([2.])
    """

    max_steps: int | None = None
    tol: float | None = None
    optimizer: Callable[[list[Tensor]], torch.optim.Optimizer] | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        steps, tol = self.max_steps, self.tol
        if steps is not None and (not isinstance(steps, numbers.Integral) or steps < 0):
            raise ValueError(f"max_steps must be None or an integer of at least 0, got {steps!r}")
        if tol is not None and (not isinstance(tol, numbers.Real) or not 0 < tol < math.inf):
            raise ValueError(f"tol must be None or a positive number, got {tol!r}")
        if self.optimizer is not None and not callable(self.optimizer):
            raise TypeError(
                f"optimizer must be a function of the parameters, got {type(self.optimizer).__name__}; "
                "pass for example lambda p: torch.optim.SGD(p, lr=0.1)"
            )
        if self.optimizer is not None and steps is None:
            raise ValueError("optimizer needs max_steps, as it has no stopping test; pass both")


class Descent(NamedTuple):
    solution: Solution
    losses: Tensor  # (steps + 1, B)
    converged: Tensor  # (B,)


class _Step(NamedTuple):
    point: Point
    value: Tensor  # (b, K), of the objective
    errors: Tensor  # its squared-error part


def solve(problem: Problem, settings: GradientDescent, nan_policy: str) -> Descent:
    """Descend on as many problems at a time as fit into the work space."""
    apart = problem.penalty.per_target or (problem.targets > 1 and problem.omit is Omit.IN_X_OR_Y)
    with torch.inference_mode(False), torch.no_grad():
        closed = ladder.solve(replace(problem, dtype=torch.float64), "auto", nan_policy)
        if apart:
            problem, closed = problem.target_by_target(), closed.targets_apart()
        solution, closed = Solution.empty(problem), closed.flat()
        converged = torch.ones(problem.count, dtype=torch.bool, device=problem.X.device)
        chunks = list(problem.chunks(problem.rows * (problem.features + problem.targets) // 2))
        histories = []
        with _progress(settings, len(chunks), _steps_between_looks(problem)) as report:
            for place, part in chunks if problem.rows else []:
                objective = Objective(part, Solution(*(t[place] for t in closed)), settings.tol)
                fitted, history, converged[place] = _descend(objective, settings, report)
                solution.flat().put(place, fitted)
                histories.append((place, history))
        if not problem.rows:
            solution.flat().put(slice(None), closed)

        length = max((len(history) for _, history in histories), default=1)
        losses = solution.coef.new_full((length, problem.count), math.nan)
        for place, history in histories:  # a problem that has stopped keeps its last loss
            losses[: len(history), place], losses[len(history) :, place] = history, history[-1]
        losses, converged = losses.reshape(length, *problem.batch), converged.reshape(problem.batch)
        if apart:
            return Descent(solution.targets_rejoined(), losses.nanmean(-1), converged.all(-1))
        return Descent(solution, losses, converged)


def _steps_between_looks(problem: Problem) -> int:
    return GPU_STEPS_UNSEEN if problem.on_gpu else 1


@contextmanager
def _progress(settings: GradientDescent, chunks: int, period: int) -> Iterator[Callable[[Tensor], None]]:
    """A function to call with the losses after each step."""
    if not settings.progress:
        yield lambda losses: None
        return
    from tqdm.auto import tqdm

    total = chunks * settings.max_steps if settings.optimizer and settings.max_steps else None
    with tqdm(total=total, desc="descent", unit="step") as bar:

        def report(losses: Tensor) -> None:
            if bar.n % period == 0:
                bar.set_postfix(mse=losses.nanmean().item(), refresh=False)
            bar.update()

        yield report


def _descend(
    objective: Objective, settings: GradientDescent, report: Callable[[Tensor], None]
) -> tuple[Solution, Tensor, Tensor]:
    # Conjugate directions need D steps in exact arithmetic. Rounding stretches that with kappa.
    limit = 1000 + 100 * objective.problem.features if settings.max_steps is None else settings.max_steps
    steps = _textbook(objective, settings.optimizer) if settings.optimizer else _conjugate(objective)
    history = []
    for last in itertools.islice(steps, limit + 1):
        history.append(last.errors)
        if settings.progress and len(history) > 1:
            report(objective.mean_over_targets(last.errors))
    arrived = objective.has_arrived(last.point, last.value).all(1)
    return objective.solution(last.point), objective.mean_over_targets(torch.stack(history)), arrived


def _conjugate(objective: Objective) -> Iterator[_Step]:
    """Each step, until all have arrived. The offset is optimal throughout.

    A step reads the rows twice, as in CGLS. The forward pass maps its direction to a change of the residuals. That map
    is linear, so the backward pass through it turns the new residuals into the next gradient, of half the objective.
    """
    slopes = direction = before = torch.zeros_like(objective.goal)
    squares_before, period = torch.ones_like(objective.y_scale), _steps_between_looks(objective.problem)
    leaf, changes = _record(objective, direction)
    residuals = [-objective.y, *(torch.zeros_like(change) for change in changes[1:])]
    for step in itertools.count():
        value, errors = sums_of_squares(residuals)
        yield _Step(Point(slopes), value, errors)
        arrived = objective.has_arrived(Point(slopes), value)
        if step % period == 0 and (step or period == 1) and arrived.all():  # the start is not worth a wait
            return
        (gradient,) = torch.autograd.grad(changes, leaf, residuals)
        # Polak and Ribière's rule, which restarts by itself when progress stalls.
        squares = _dot(gradient, gradient)
        memory = (squares - _dot(gradient, before)).div_(squares_before).nan_to_num_(0.0, 0.0, 0.0).clamp_(min=0)
        direction = gradient.addcmul(memory[..., None], direction)  # uphill
        leaf, changes = _record(objective, direction)
        length = _dot(gradient, direction).div_(sums_of_squares(changes)[0]).nan_to_num_(0.0, 0.0, 0.0)
        length = length.masked_fill_(arrived, 0.0)[..., None]
        for residual, change in zip(residuals, changes, strict=True):
            residual.addcmul_(length, change, value=-1)
        slopes, before, squares_before = slopes.addcmul(length, direction, value=-1), gradient, squares


def _record(objective: Objective, slopes: Tensor) -> tuple[Tensor, list[Tensor]]:
    """A leaf with these values, and `Objective.apply` of it under autograd."""
    with torch.enable_grad():
        leaf = slopes.detach().requires_grad_()
        return leaf, objective.apply(leaf)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    """`vecdot`, in one launch."""
    return (left[..., None, :] @ right[..., None])[..., 0, 0]


def _textbook(objective: Objective, make: Callable[[list[Tensor]], torch.optim.Optimizer]) -> Iterator[_Step]:
    """The caller's optimizer on each problem's mean error, in the caller's units."""
    coef = torch.zeros_like(objective.goal, requires_grad=True)
    intercept = torch.zeros_like(objective.y_scale, requires_grad=objective.problem.intercept)
    optimizer = make([coef, intercept] if objective.problem.intercept else [coef])
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must return a torch.optim optimizer, got {type(optimizer).__name__}")

    def closure() -> Any:
        optimizer.zero_grad()
        with torch.enable_grad():
            total = objective.in_callers_units(objective(objective.standardise(coef, intercept))[0]).sum()
            total.backward()
        return total

    while True:
        point = objective.standardise(coef, intercept)
        yield _Step(point, *objective(point))
        optimizer.step(closure)
