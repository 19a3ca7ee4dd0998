"""Find the problems without a ridge whose planes can move for ever in a way that lowers the loss."""

from itertools import islice

import torch
from torch import Tensor
from torch.linalg import vecdot

from ..closed_form.preconditioning import conjugate_gradients
from .objective import Objective

# A class whose chance in a row is below this has no more say there: its gradient is lost among the others'.
SURE_CHANCE = 1e-9
# The search for a free direction ends once its squared length, or its squared effect, has shrunk by these factors.
VANISHED, NO_EFFECT = 1e-12, 1e-14
MAX_PASSES = 500


def is_free(objective: Objective, point: Tensor, asked: Tensor) -> Tensor:
    """(b,): whether the planes can move without changing any row's odds between its own class and one still in doubt.

    It takes an arbitrary move, and minimises the sum of the squares of those changes. What is left of it is free.
    """
    design, planes = objective.design, objective.planes(point)

    def residual(move: Tensor) -> Tensor:
        moved, sums = design.planes(move.view(objective.shape)), torch.zeros_like(planes)
        for run in design.runs():
            changes, in_doubt = design.scores(run, moved), design.scores(run, planes).softmax(1) > SURE_CHANCE
            changes = (changes - changes.gather(1, run.labels)).mul_(in_doubt)
            changes = changes if run.weights is None else changes.mul_(run.weights)
            sums -= design.sums(run, changes.scatter_(1, run.labels, -changes.sum(1, keepdim=True)))
        return objective.centred(design.pulled_back(sums)).view_as(move)

    move = torch.arange(point.shape[1], dtype=point.dtype, device=point.device).square_().cos_()
    move = objective.centred(move.view(objective.shape[1:]).expand(objective.shape))
    move = (move - move @ design.idle).flatten(1)[:, None]
    size, free = vecdot(move, move), torch.zeros_like(asked)
    for rest, effect in islice(conjugate_gradients(residual, lambda r: r, move), MAX_PASSES):
        length = vecdot(rest, rest)
        asked = asked & (length > VANISHED * size)[:, 0]
        free |= asked & (effect <= NO_EFFECT * length)[:, 0]
        if not (asked & ~free).any():
            break
    return free
