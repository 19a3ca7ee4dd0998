"""A model that comes from an iteration."""

from torch import Tensor

from ..inputs.axes import Axes
from ..model import LinearModel
from ..problem.solution import Solution


class IteratedModel(LinearModel):
    """`converged` is shaped like `intercept`. It is False only in the model of a `ConvergenceError`."""

    _TENSORS = (*LinearModel._TENSORS, "converged")

    def __init__(self, solution: Solution, many_targets: bool, axes: Axes, converged: Tensor) -> None:
        super().__init__(solution, many_targets, axes)
        self.converged = self._like_y(converged)
