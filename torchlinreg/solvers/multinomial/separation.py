"""Find the problems without a ridge whose planes can move for ever in a way that lowers the loss."""

from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor
from torch.linalg import vecdot

from ...problem.penalty import NO_PENALTY
from ..closed_form.preconditioning import conjugate_gradients
from .design import Design
from .objective import Objective, doubts

# A class whose chance in a row is below this has no more say there: its gradient is lost among the others'.
SURE_CHANCE = 1e-9
# The search for a free direction ends once its squared length, or its squared effect, has shrunk by these factors.
VANISHED, NO_EFFECT = 1e-12, 1e-18
MAX_PASSES = 500


def is_free(design: Design, planes: Tensor, asked: Tensor) -> Tensor:
    """(b,): whether the planes can move without changing any row's odds between its own class and one still in doubt.

    It takes an arbitrary move, and minimises the sum of the squares of those changes. What is left of it is free.
    Only the rows in doubt choose the coordinates, and all count alike, so no outlier and no weight can hide the others.
    """
    problem, counted = replace(design.problem, penalty=NO_PENALTY), doubts(design, planes) > SURE_CHANCE
    counted = counted if problem.weights is None else counted & (problem.weights != 0)
    centre, rank, design = (
        design.centre,
        design.rank,
        Design(replace(problem, weights=counted.double()), planes.shape[1]),
    )
    objective, effect = Objective(design, planes := design.moved(planes, centre)), planes.new_zeros(len(planes))

    def residual(move: Tensor) -> Tensor:
        moved, sums = design.planes(move.view(objective.shape)), torch.zeros_like(planes)
        effect.zero_()
        for run in design.runs():
            changes, in_doubt = design.scores(run, moved), design.scores(run, planes).softmax(1) > SURE_CHANCE
            changes = run.weighted((changes - changes.gather(1, run.labels)).mul_(in_doubt))
            effect.add_(changes.square().sum((1, 2)))
            sums -= design.sums(run, changes.scatter_(1, run.labels, -changes.sum(1, keepdim=True)))
        return objective.centred(design.pulled_back(sums)).view_as(move)

    move = torch.arange(planes[0].numel(), dtype=planes.dtype, device=planes.device).square_().cos_()
    move = objective.centred(move.view_as(planes[0]).expand_as(planes))
    move = (move - move @ design.idle).flatten(1)[:, None]
    size, free = vecdot(move, move)[:, 0], asked & (~design.usable | (design.rank < rank))
    for rest, _ in islice(conjugate_gradients(residual, lambda r: r, move), MAX_PASSES):
        length = vecdot(rest, rest)[:, 0]
        asked = asked & (length > VANISHED * size)
        free |= asked & (effect <= NO_EFFECT * length)
        if not (asked & ~free).any():
            break
    return free
