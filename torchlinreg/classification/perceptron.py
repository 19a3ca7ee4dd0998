"""`fit_perceptron`: the pocket algorithm, in coordinates where the columns are white."""

import math
import numbers

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import kernels
from ..inputs.alignment import align
from ..inputs.arguments import to_problem, warn_if_feature_axis_is_missing
from ..inputs.containers import ArrayLike
from ..problem import Problem, spans
from ..runtime.pages import on_huge_pages
from ..runtime.transforms import never_compiled
from ..solvers.closed_form.orthogonal import inverse_root
from ..solvers.whitening import whiten
from .labels import check_fit, regress
from .model import LinearClassifier
from .runs import Planes, Run, chunks, row_runs

# An update raises the margin of a typical row by this much. The regression's margins are near 1,
# so a whole step would throw the start away.
RATE = 0.1
# A row counts as misclassified up to this margin, so that rounding the model does not undo a success.
MIN_MARGIN = 1e-6
# How often the host looks whether problems have finished.
LOOK_EVERY = 16
# A problem is held in its white coordinates while they fill at most this many work spaces.
MAX_HELD = 3
# Multiples of the golden ratio, modulo 1, pick rows evenly with no random state.
GOLDEN = (math.sqrt(5) - 1) / 2


@never_compiled
def fit_perceptron(
    X: ArrayLike,
    y: ArrayLike,
    *,
    intercept: bool = True,
    max_steps: int = 1000,
    weights: ArrayLike = None,
    nan_policy: str = "raise",
) -> LinearClassifier:
    """Fit one pocket perceptron, or a batch of them.

    It starts from the regression on labels of -1 and +1. Each step moves the plane towards one
    misclassified row, and the plane with the least (weighted) 0-1 error so far is kept. A problem
    stops once it has no error. The result depends neither on the columns' units nor on chance.

    Args:
        X, intercept, weights, nan_policy: as in `fit`.
        y: (B, N), or (B, N, K) for K separate questions. Labels are 0 and 1, -1 and +1, or bool.
        max_steps: the most updates that a problem gets.

    Example:
        >>> import torchlinreg as tlr
        >>> X, y = [[0], [1], [2], [3], [40]], [-1, -1, 1, 1, 1]
        >>> tlr.fit_perceptron(X, y).predict(X)
        tensor([-1, -1,  1,  1,  1])
    """
    if not isinstance(max_steps, numbers.Integral) or isinstance(max_steps, bool):
        raise TypeError(f"max_steps must be an integer, got {max_steps!r}")
    if max_steps < 0:
        raise ValueError(f"max_steps must be at least 0, got {max_steps}")
    (X, y, weights), axes, _ = align(X=X, y=y, weights=weights)
    problem, many_targets = to_problem(X, y, weights, intercept=intercept, nan_policy=nan_policy)
    if many_targets:
        warn_if_feature_axis_is_missing(problem)
    check_fit(problem, "fit_perceptron")
    start = regress(problem, nan_policy)
    coef, _, level = start.planes
    rank, rows = start.counts.unbind(1)
    converged = (rank + problem.intercept >= rows) & ~level.isnan()  # the regression passes through every label
    running = (~converged & ~level.isnan()).nonzero()[:, 0]
    for place, part in chunks(start.problem.select(running), problem.features + 4):
        index = running[place]
        planes = Planes(*(field[index] for field in start.planes))
        inverse = _whitening(part, bool((rank[index] == problem.features).all()))
        held = part.count > 1 or part.rows * (part.features + 4) <= MAX_HELD * part.work_space
        pocket, errors = (_train if held else _train_in_runs)(part, planes, inverse, max_steps)
        best = _moved(planes, inverse, pocket)
        coef[index], level[index], converged[index] = best.coef, best.level, errors == 0
    solution = start.finish(problem.dtype)
    return LinearClassifier(solution, many_targets, axes, problem.y.dtype, start.negative, converged)


def _whitening(problem: Problem, full_rank: bool) -> Tensor:
    """(b, D, M), which gives the centred rows unit variance in every direction. M is D, or N if that is less."""
    if problem.is_wide:
        rows, root, _ = inverse_root(problem, kernels.backend_for(problem))
        return root.mT * rows.weight.sqrt()[:, None, None]
    design = whiten(problem, full_rank)
    return design.inverse * design.weight.sqrt()


def _moved(start: Planes, inverse: Tensor, plane: Tensor) -> Planes:
    """A plane (b, 2 + M) is the start, with the factor 1, plus multiples of the constant and of the white columns."""
    return Planes(start.coef + (inverse @ plane[:, 2:, None])[..., 0], start.centre, start.level + plane[:, 1])


def _lines(problem: Problem, start: Planes, inverse: Tensor) -> Tensor:
    """(b, 4 + M, N): each row's margin under the parts of a plane, its weight and its turn."""
    lines = on_huge_pages(start.coef.new_empty(problem.count, inverse.shape[2] + 4, problem.rows))
    mixture = torch.cat([start.coef[:, None], torch.zeros_like(start.coef[:, None]), inverse.mT], 1)
    constants = pad(
        torch.stack([start.level, torch.full_like(start.level, problem.intercept)], 1), (0, inverse.shape[2])
    )
    for rows in spans(problem.rows, 4 * problem.count * (problem.features + 2), problem.work_space):
        data, weights = problem.row_range(rows).load()
        X, signs = data[..., :-1].sub_(start.centre[:, None]).mT, 2.0 * (data[:, None, :, -1] > 0) - 1
        lines[:, :-2, rows], lines[:, -2, rows] = constants[..., None].baddbmm(mixture, X).mul_(signs), weights[..., 0]
    lines[:, -1] = _turns(lines[:, -2], 0)
    return lines


def _turns(weights: Tensor, rows_before: Tensor | int) -> Tensor:
    """Absent rows take no turn, so that padding changes nothing."""
    return (weights != 0).cumsum(1).add_(rows_before).double().mul_(GOLDEN).frac_()


def _judge(margins: Tensor, weights: Tensor, turns: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each (b,): the errors, and the priority and the place of the misclassified row whose turn it is."""
    wrong = (margins <= MIN_MARGIN) * weights
    return wrong.sum(1), *(turns * (step + 1)).frac_().add_(1.0).mul_(wrong.sign_()).max(1)


def _train(problem: Problem, start: Planes, inverse: Tensor, max_steps: int) -> tuple[Tensor, Tensor]:
    """The best planes (b, 2 + M), and their errors (b,)."""
    lines, rate = _lines(problem, start, inverse), RATE / (inverse.shape[2] + 1)
    if fused := kernels.backend_for(problem).pocket_steps(lines, max_steps, rate, MIN_MARGIN):
        return fused
    plane = pad(torch.ones_like(lines[:, :1, 0]), (0, inverse.shape[2] + 1))
    pocket, least = plane.clone(), torch.full_like(plane[:, 0], math.inf)
    index = torch.arange(len(lines), device=lines.device)
    for step in range(max_steps + 1):
        errors, _, chosen = _judge((plane[:, None] @ lines[:, :-2])[:, 0], lines[:, -2], lines[:, -1], step)
        best = least[index]
        pocket[index], least[index] = plane.where((errors < best)[:, None], pocket[index]), errors.minimum(best)
        plane[:, 1:] += rate * lines[:, 1:-2].take_along_dim(chosen[:, None, None], 2)[..., 0]
        if step % LOOK_EVERY == 0 and not (running := least[index] > 0).all():
            index, plane, lines = index[running], plane[running], lines[running]
            if not len(index):
                break
    return pocket, least


def _train_in_runs(problem: Problem, start: Planes, inverse: Tensor, max_steps: int) -> tuple[Tensor, Tensor]:
    """The same for one problem that is too large to hold: each step reads its rows again."""
    pocket = plane = pad(torch.ones_like(start.level[:, None]), (0, inverse.shape[2] + 1))
    least = torch.full_like(start.level, math.inf)
    for step in range(max_steps + 1):
        planes, errors, rows_before, highest = _moved(start, inverse, plane), torch.zeros_like(least), 0, -1.0
        for part in row_runs(problem):
            run = Run.of(part)
            wrong, priority, row = _judge(
                run.margins(part, planes), run.weights, _turns(run.weights, rows_before), step
            )
            errors, rows_before = errors + wrong, rows_before + int(run.signs.count_nonzero())
            if priority > highest:
                highest, chosen = float(priority), part.row_range(slice(int(row), int(row) + 1))
        if errors < least:
            pocket, least = plane, errors
        if least == 0:
            break
        plane = plane + pad(_lines(chosen, start, inverse)[:, 1:-2, 0], (1, 0)) * (RATE / (inverse.shape[2] + 1))
    return pocket, least
