"""The penalised cross-entropy of the softmax, and two approximations of its Hessian."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...problem import spans
from ..lbfgs import Preconditioner, Tangent
from .design import Design

# Added to a curvature in the coordinates of the design, where it is at most 1, so that its inverse is finite.
TINY = 1e-200
# The share by which the Hessian's diagonal is raised, which is more than its rounding.
DAMPING = 1e-13


class Objective:
    """A point (b, C (1 + D)) is a move away from the planes `start` (b, C, 1 + D).

    A class whose level is -inf there is not `present`. A point is 0 for those, and sums to 0 over the others.
    Its notes (b, C + 1) are each class's mean curvature, and the largest loss of a row.
    """

    def __init__(self, design: Design, start: Tensor, means: Tensor | None = None) -> None:
        """`means` (b, C, D) are those of the classes' rows, in the design's coordinates."""
        self.design, self.start, self.shape, self.present = design, start, start.shape, start[..., :1].isfinite()
        self._shares = self.present.double() / self.present.sum(1, keepdim=True)
        self._means = torch.zeros_like(start[..., 1:]) if means is None else means

    @staticmethod
    def without_slopes(design: Design, classes: int) -> "Objective":
        """It starts from the best planes that have none."""
        sums = design.basis.new_zeros(len(design.basis), classes, design.basis.shape[1])
        for run in design.runs():
            members = sums.new_zeros(len(sums), classes, run.labels.shape[2]).scatter_(1, run.labels, 1.0)
            sums += design.sums(run, run.weighted(members))
        levels = sums[..., :1].log().where(design.usable[:, None, None] & design.problem.intercept, 0.0)
        levels -= levels.where(levels.isfinite(), math.nan).nanmean(1, keepdim=True)
        means = design.pulled_back(sums)
        means = (means[..., 1:] / means[..., :1]).nan_to_num_(0.0, 0.0, 0.0)
        return Objective(design, pad(levels, (0, design.problem.features)), means)

    def centred(self, point: Tensor) -> Tensor:
        """The same chances from a point (b, C, 1 + D) that sums to 0."""
        return (point - self._shares.mT.bmm(point)).mul_(self.present)

    def planes(self, point: Tensor) -> Tensor:
        return self.design.planes(point.view(self.shape)).add_(self.start)

    def __call__(self, point: Tensor) -> Tangent:
        design, planes = self.design, self.planes(point)
        sums = pad(planes[..., 1:] * design.ridges, (1, 0))
        value = (sums[..., 1:] * planes[..., 1:]).sum((1, 2)) / 2
        curvatures, worst = torch.zeros_like(self._shares), torch.zeros_like(value)
        for run in design.runs():
            logs = design.scores(run, planes).log_softmax(1)
            losses = logs.gather(1, run.labels).neg_()
            # The chance of a row's other classes is summed, as 1 less that of its own would round to 0.
            slopes = logs.exp_().scatter_(1, run.labels, 0.0)
            others = slopes.sum(1, keepdim=True)
            losses = torch.log1p(-others).neg_().where(others < 0.5, losses)
            slopes.scatter_(1, run.labels, others.neg_())
            sizes = slopes.abs()
            curvatures += run.weighted(sizes.addcmul_(sizes, sizes, value=-1)).sum(2, keepdim=True)
            worst = worst.maximum((losses if run.weights is None else losses * (run.weights != 0)).amax((1, 2)))
            value += run.weighted(losses).sum((1, 2))
            sums += design.sums(run, run.weighted(slopes))
        notes = torch.cat([(curvatures / design.weight)[..., 0], worst[:, None]], 1)
        return Tangent(point, value, self.centred(design.pulled_back(sums)).flatten(1), notes)

    def class_by_class(self, curvatures: Tensor) -> Preconditioner:
        """It takes each class's Hessian for its mean curvature (b, C) times the Gram matrix, about the class's mean."""
        shares = self.design.ridge_shares
        inverse = (curvatures[..., None].clamp(min=TINY) * (1 - shares) + shares).reciprocal_()

        def precondition(gradient: Tensor) -> Tensor:
            gradient = gradient.reshape(self.shape)
            step = (gradient - pad(gradient[..., :1] * self._means, (1, 0))).mul_(inverse)
            step[..., 0] -= torch.linalg.vecdot(step[..., 1:], self._means)
            return self.centred(step).flatten(1)

        return precondition

    def exact(self, at: Tangent) -> Preconditioner:
        """It solves with the Hessian at this point, or is `class_by_class` where that cannot be factored."""
        upper, failed = torch.linalg.cholesky_ex(self._hessian(at.point), upper=True)
        rough = self.class_by_class(at.notes[:, :-1]) if failed.any() else None

        def precondition(gradient: Tensor) -> Tensor:
            half = torch.linalg.solve_triangular(upper, gradient[:, None], upper=True, left=False)
            step = torch.linalg.solve_triangular(upper.mT, half, upper=False, left=False)
            step = self.centred(step.reshape(self.shape)).flatten(1)
            return step if rough is None else step.where(failed[:, None] == 0, rough(gradient))

        return precondition

    def _hessian(self, point: Tensor) -> Tensor:
        """It is made regular along the directions that a point does not take."""
        design, planes, (count, classes, terms) = self.design, self.planes(point), self.shape
        hessian = point.new_zeros(count, classes * terms, classes * terms)
        for run in design.runs():
            chances = design.scores(run, planes).softmax(1)
            chances = chances if run.weights is None else chances.mul_(run.weights.sqrt())
            for rows in spans(chances.shape[2], count * classes * terms, design.problem.work_space):
                columns = (chances[:, :, None, rows] * design.whitened(run.X[:, rows])[:, None]).flatten(1, 2)
                hessian -= design.backend.matmul(columns, columns.mT)
        blocks = hessian.view(count, classes, terms, classes, terms)
        own = blocks.diagonal(0, 1, 3).movedim(3, 1).zero_()
        own -= blocks.sum(3)  # as each line sums to 0 over the classes; p - p² would cancel
        slopes = design.basis[:, 1:] * design.ridges.sqrt()
        own += slopes.mT.bmm(slopes)[:, None]
        typical = own.diagonal(0, 2, 3).mean(1) + TINY
        own += design.idle[:, None] + torch.diag_embed((~self.present).double().expand(-1, -1, terms))
        together = (self._shares * self.present.mT)[..., None]
        blocks.diagonal(0, 2, 4).addcmul_(together, typical[:, None, None])
        hessian.diagonal(0, 1, 2).mul_(1 + DAMPING)
        return hessian


def doubts(design: Design, planes: Tensor) -> Tensor:
    """(b, N, 1): each row's chance of being in another class than its own."""
    runs = ((run, design.scores(run, planes).softmax(1)) for run in design.runs())
    return torch.cat([chances.scatter_(1, run.labels, 0.0).sum(1) for run, chances in runs], 1)[..., None]
