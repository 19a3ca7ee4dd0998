"""Gradient descent on the same objective as the closed form, with gradients from autograd.

A small gradient proves nothing on an ill-conditioned problem. So with few features, where it costs little, the closed
form is the yardstick for the stopping test. With more, two probes bound the error, and nothing is solved or factored.
"""

import math
import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ...inputs.arguments import check_ridge
from ...inputs.faults import raise_first_fault
from ...problem import Omit, Problem
from ...problem.rank_rule import uneven
from ...problem.solution import UNSETTLED, Solution
from .. import penalised
from . import conjugate, optimizer
from .known_answer import KnownAnswer
from .objective import Objective
from .probe import Probes

DEFAULT_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-6}
# With more features than this, the closed form is not solved.
MAX_SOLVED_FEATURES = 256
# A descent keeps about this many vectors for each target.
VECTORS = 8
# Weights that span more than this ratio are named as the likely cause of a failure.
EXTREME_WEIGHTS = 1e6
# An optimizer's result is worth a proof if its gradient is within this many tolerances. The proof may take as many
# steps as the optimizer did, or this many.
SMALL_GRADIENT, MIN_PROOF_STEPS = 10, 100


@dataclass(frozen=True)
class GradientDescent:
    """Settings for `fit(..., solver=GradientDescent(...))`; `solver="gd"` takes the defaults.

    By default each problem is standardised and follows conjugate directions with an exact line
    search, so there is no learning rate.

    Args:
        max_steps: stop after this many steps and return what was reached. With None, a problem
            that does not reach `tol` raises `ConvergenceError`.
        tol: the distance from the exact answer at which a problem stops, relative and in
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


def solve(problem: Problem, settings: GradientDescent, nan_policy: str) -> Descent:
    """Descend on as many problems at a time as fit into the work space."""
    given, is_empty = problem, not (problem.rows and problem.targets)
    apart = problem.penalty.per_target or (problem.targets > 1 and problem.omit is Omit.IN_X_OR_Y)
    with torch.inference_mode(False), torch.no_grad():
        closed = None
        if problem.features <= MAX_SOLVED_FEATURES or is_empty:
            closed = penalised.solve(replace(problem, dtype=torch.float64), "auto", nan_policy)
            closed = (closed.targets_apart() if apart else closed).flat()
        if apart:
            problem = problem.target_by_target()
        solution = Solution.empty(problem)
        converged = torch.ones(problem.count, dtype=torch.bool, device=problem.X.device)
        rows, features, targets = problem.rows, problem.features, problem.targets
        chunks = (
            [] if is_empty else list(problem.chunks(rows * (features + targets) // 2 + VECTORS * features * targets))
        )
        histories = []
        with _progress(settings, len(chunks), conjugate.steps_between_looks(problem)) as show:
            for place, part in chunks:
                answer = closed and Solution(*(t[place].to(problem.device) for t in closed))
                fitted, history, converged[place] = _descend(part, answer, settings, show)
                solution.flat().put(place, fitted)
                histories.append((place, history))
        if closed and is_empty:
            solution.flat().put(slice(None), closed)

        length = max((len(history) for _, history in histories), default=1)
        losses = solution.coef.new_full((length, problem.count), math.nan)
        for place, history in histories:  # a problem that has stopped keeps its last loss
            losses[: len(history), place], losses[len(history) :, place] = history, history[-1]
        losses, converged = losses.reshape(length, *problem.batch), converged.reshape(problem.batch)
        if apart:
            solution, losses, converged = solution.targets_rejoined(), losses.nanmean(-1), converged.all(-1)
        if not closed and (unsettled := solution.rank == UNSETTLED).any():
            if isinstance(given.penalty.ridge, Tensor):
                check_ridge(given.penalty.ridge)
            raise_first_fault(given, unsettled, nan_policy, certain=True)
        return Descent(solution, losses, converged)


def advice(problem: Problem, position: int) -> str:
    """Why the problem at this position of the flattened batch may have failed, and what to do about it."""
    if uneven(problem.select(range(position, position + 1)), EXTREME_WEIGHTS).item():
        return 'because a few rows far outweigh the others, or the columns are nearly collinear; use solver="auto"'
    return 'because the columns are nearly collinear; use solver="auto", add a ridge, or raise tol'


def _descend(
    problem: Problem, closed: Solution | None, settings: GradientDescent, show: Callable[[Tensor], None] | None
) -> tuple[Solution, Tensor, Tensor]:
    """The solution, the losses (steps + 1, b), and which problems have converged."""
    full_rank = closed.rank == problem.features if closed else None
    objective, tol = Objective(problem, full_rank), settings.tol or DEFAULT_TOLERANCE[problem.dtype]
    known = None
    if closed and full_rank is not None:
        known = KnownAnswer(objective, closed.coef * objective.units, full_rank, tol)
    # Conjugate directions need D steps in exact arithmetic. Rounding stretches that with kappa.
    limit = 1000 + 100 * problem.features if settings.max_steps is None else settings.max_steps

    def report(errors: Tensor) -> None:
        if show:
            show(objective.loss(errors))

    if settings.optimizer:
        coef, height, history = optimizer.descend(objective, settings.optimizer, limit, report)
        slopes, offset = coef * objective.units, objective.standardised(height)
        arrived = known.is_near(slopes, offset) if known else _is_proved(objective, slopes, offset, tol, limit)
        return objective.solution(coef, height), objective.loss(torch.stack(history)), arrived.all(1)

    stopping = known or Probes(objective, tol, patience=limit if settings.max_steps is None else None)
    slopes, history = conjugate.descend(objective, stopping, torch.zeros_like(objective.units), limit, report)
    # The steps subtract from the first errors, and so have their rounding. The last ones are worth a pass.
    errors = torch.stack(history)
    errors = errors.clamp(min=0).where(errors != errors[-1], objective.summed_errors(slopes))
    return objective.solution(slopes / objective.units), objective.loss(errors), stopping.arrived.all(1)


def _is_proved(objective: Objective, slopes: Tensor, offset: Tensor, tol: float, limit: int) -> Tensor:
    """Whether an optimizer has arrived: if its gradient is small, the default descent goes on for a closer answer."""
    size = vector_norm(slopes, dim=-1).clamp(min=1.0)
    small = vector_norm(objective.at(slopes).gradient, dim=-1).hypot(offset) <= SMALL_GRADIENT * tol * size
    if not small.all(1).any():
        return objective.absent
    probes = Probes(objective, tol / 2, patience=None)
    goal, _ = conjugate.descend(objective, probes, slopes, max(limit, MIN_PROOF_STEPS), lambda _: None)
    return probes.arrived & KnownAnswer(objective, goal, ~probes.singular, tol).is_near(slopes, offset)


@contextmanager
def _progress(settings: GradientDescent, chunks: int, period: int) -> Iterator[Callable[[Tensor], None] | None]:
    """A function to call with the losses after each step, if they are shown."""
    if not settings.progress:
        yield None
        return
    from tqdm.auto import tqdm

    total = chunks * settings.max_steps if settings.optimizer and settings.max_steps else None
    with tqdm(total=total, desc="descent", unit="step") as bar:

        def report(losses: Tensor) -> None:
            if bar.n % period == 0:
                bar.set_postfix(mse=losses.nanmean().item(), refresh=False)
            bar.update()

        yield report
