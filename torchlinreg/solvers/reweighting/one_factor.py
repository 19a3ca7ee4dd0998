"""Logistic fits with many features, where a Gram matrix costs as much as many passes over the rows.

One rough factor of the Hessian at the start preconditions L-BFGS, whose steps take two passes each.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import kernels
from ...problem.loss import Logistic
from ...problem.solution import Predictor
from ...problem.tolerances import ACCURACY
from ..closed_form.preconditioning import RoughFactor
from ..lbfgs import Search, Tangent
from .iterate import Iterate, choose
from .separation import SURE_MARGIN

# With fewer features, or fewer numbers in a design, Newton's own steps are as quick.
MIN_FEATURES, MIN_NUMBERS = 128, 2**18
# Most problems take 10 to 30 steps. Newton's method goes on with those that need more than this.
MAX_STEPS = 60
# Of the root of twice the height above the minimum, in units of the least weight, which bounds the chances' errors.
TOLERANCES = {torch.float32: 10 * ACCURACY[torch.float32], torch.float64: 100 * ACCURACY[torch.float64]}
# The last step must have moved no score by more. A row that is running away moves by about 1, however low the height.
MAX_LAST_CHANGE = 1e-3
# Without a ridge, the height proves that there is a minimum only while the margins are below this.
MAX_MARGIN = SURE_MARGIN - 5


def suits(iterate: Iterate) -> bool:
    problem = iterate.problem
    is_large = problem.features >= MIN_FEATURES and problem.rows * problem.features >= MIN_NUMBERS
    is_plain = isinstance(iterate.loss, Logistic) and problem.penalty.is_plain and iterate.scores is not None
    return is_large and is_plain and not problem.is_wide


def steps(iterate: Iterate) -> tuple[Iterate, Tensor]:
    """Where they end, and which problems (b,) have converged there."""
    problem, loss, backend = iterate.problem, iterate.loss, kernels.backend_for(iterate.problem)
    (coef, centre, level), ridges = iterate.predictor, problem.ridges()[:, None, None]
    curvatures = backend.reweight(loss, next(iterate.by_run()).scores, None, problem.y, problem.weights)[1]
    factor = RoughFactor(replace(problem, weights=curvatures), backend)
    shift = pad(factor.shift[:, :-1], (0, 1))
    start = torch.cat([level.sum(2, True) + ((shift[:, None, :-1] - centre) * coef).sum(2, True), coef], 2)

    def planes(point: Tensor) -> Predictor:
        return Predictor(point[:, None, 1:].contiguous(), shift[:, None, :-1], pad(point[:, None, :1], (1, 0)))

    def tangent(point: Tensor) -> Tangent:
        (run,), slopes = iterate.at(planes(point)).by_run(), pad(point[:, None, 1:], (1, 0))
        targets, weights, _ = backend.reweight(loss, run.scores, None, problem.y, problem.weights)
        pulls = backend.residual_products(replace(problem, y=targets - run.scores, weights=weights), shift, 0 * slopes)
        deviances = run.of_used(loss.deviances(run.scores, problem.y), 0.0)
        deviances = deviances if problem.weights is None else deviances * problem.weights
        value = deviances.sum((1, 2)) + (ridges * slopes.square()).sum((1, 2))
        return Tangent(point, value / 2, (ridges * slopes - pulls)[:, 0], run.of_used(run.scores, 0.0)[..., 0])

    search, has_ridge = Search(tangent, start[:, 0]), ridges[:, 0, 0] > 0
    lightest = 1.0 if problem.weights is None else problem.weights.where(problem.weights > 0, torch.inf).amin((1, 2))
    limit = torch.full_like(ridges[:, 0, 0], TOLERANCES[problem.dtype]).where(has_ridge, TOLERANCES[torch.float64])
    running, change = factor.usable[:, 0].clone(), torch.ones_like(limit)
    for _ in range(MAX_STEPS):
        height, before = search.aim(lambda gradient: factor.solve(gradient[:, None])[:, 0]), search.best
        running &= ~((height <= limit.square() * before.value.clamp(max=lightest)) & (change <= MAX_LAST_CHANGE))
        if not running.any():
            break
        search.step(running)
        change = (search.best.notes - before.notes).abs_().amax(1).where(search.length == 1, 1.0)
    end = iterate.at(choose(factor.usable[:, 0], planes(search.best.point), iterate.predictor))
    return end, factor.usable[:, 0] & ~running & (has_ridge | (end.largest_margin() <= MAX_MARGIN))
