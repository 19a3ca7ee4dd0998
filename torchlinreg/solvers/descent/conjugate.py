"""Conjugate gradients: the default descent. Each target of each problem follows its own directions."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.tolerances import EPS64
from .objective import Measured, Objective, dot

# On a GPU the host looks at the result of one step in this many. A problem that has arrived stands still.
GPU_STEPS_UNSEEN = 16
# The rounding of a gradient, relative to the norm of the residuals from which it was last summed.
NOISE = 4 * EPS64
# That is a bound. A gradient that is smaller by this factor still is certainly nothing but rounding.
EXHAUSTED = 1e-4
# The rounding of the objective's value after thousands of steps, relative to what it was when it was last summed.
VALUE_NOISE = 1e-12


class Conjugate:
    """The state of a descent with J lines of slopes: the K targets', and then any whose targets are 0.

    A step reads the rows once, to find how the gradient changes along its direction. So the gradient is updated and
    not summed anew, and keeps the rounding of the residuals at the start. Where those have since become much smaller
    and that rounding is all that is left, the descent restarts. This is iterative refinement.

    Attributes:
        slopes, gradient, direction: (b, J, D). The direction points uphill.
        value: (b, J), of the objective.
        squares: (b, J), the gradient's squared norm.
        start_value: (b, J), the value at the last restart.
    """

    def __init__(self, objective: Objective, slopes: Tensor) -> None:
        self.objective, self.slopes = objective, slopes
        _, self.value, self.gradient = self._measure()
        self.direction, self.start_value, self.squares = self.gradient, self.value, dot(self.gradient, self.gradient)

    def _measure(self) -> Measured:
        targets = self.objective.problem.targets
        measured = self.objective.at(self.slopes[:, :targets])
        if self.slopes.shape[1] == targets:
            return measured
        others = self.objective.along(self.slopes[:, targets:])
        return Measured(*(torch.cat(pair, 1) for pair in zip(measured, others, strict=True)))

    def step(self, along: Measured, resting: Tensor) -> tuple[Tensor, Tensor]:
        """An exact line search, given `Objective.along` the direction. The `resting` lines (b, J) stand still.

        Returns twice the step's length, and the share of its direction that the next one keeps.
        """
        length = (self.squares / along.value).nan_to_num_(0.0, 0.0, 0.0).masked_fill_(resting, 0.0)
        self.slopes = self.slopes.addcmul(length[..., None], self.direction, value=-1 / 2)
        self.gradient = self.gradient.addcmul(length[..., None], along.gradient, value=-1 / 2)
        self.value = self.value.addcmul(length, self.squares, value=-1 / 4)
        squares = dot(self.gradient, self.gradient)
        self.squares, memory = squares, (squares / self.squares).nan_to_num_(0.0, 0.0, 0.0)
        self.direction = self.gradient.addcmul(memory[..., None], self.direction)
        return length, memory

    def restart(self, which: Tensor) -> None:
        """Sum the gradients of some lines (b, J) anew."""
        _, value, gradient = self._measure()
        self.value, self.start_value = value.where(which, self.value), value.where(which, self.start_value)
        self.gradient = gradient.where(which[..., None], self.gradient)
        self.direction = gradient.where(which[..., None], self.direction)
        self.squares = dot(self.gradient, self.gradient)

    def noise(self) -> Tensor:
        """(b, J), a bound on the rounding of the gradient."""
        return self.start_value.clamp(min=0).sqrt_().mul_(NOISE * 2**0.5)

    def can_be_refined(self) -> Tensor:
        """Whether a restart would halve the `noise`."""
        return self.value < self.start_value / 4

    def errors(self) -> Tensor:
        """(b, K), the objective without its ridge."""
        targets = self.objective.problem.targets
        if not self.objective.problem.penalty.has_ridge:
            return self.value[:, :targets]
        return self.value[:, :targets] - self.objective.penalty(self.slopes[:, :targets])


class Stopping:
    """What decides when each line of a `Conjugate` descent stops.

    Attributes:
        arrived: (b, K), whether each target is within the tolerance.
        resting: (b, J), whether each line stands still.
    """

    arrived: Tensor
    resting: Tensor
    judges_each_step = True  # or only those that the host looks at

    def start(self, slopes: Tensor) -> Tensor:
        """The lines to descend on, given the targets'."""
        return slopes

    def judge(self, descent: Conjugate) -> None:
        """Update `arrived` and `resting`."""
        raise NotImplementedError

    def step(self, descent: Conjugate) -> None:
        descent.step(descent.objective.along(descent.direction), self.resting)

    def restart(self, descent: Conjugate, which: Tensor) -> None:
        descent.restart(which)

    def answer(self, descent: Conjugate) -> Tensor:
        """The targets' slopes."""
        return descent.slopes


def descend(
    objective: Objective, stopping: Stopping, slopes: Tensor, limit: int, report: Callable[[Tensor], None]
) -> tuple[Tensor, list[Tensor]]:
    """At most `limit` steps from `slopes`. Returns the last slopes, and the errors at the start and after each step."""
    descent, period = Conjugate(objective, stopping.start(slopes)), steps_between_looks(objective.problem)
    history = [descent.errors()]
    stopping.judge(descent)
    for step in range(limit):
        is_seen = step % period == 0 and (step or period == 1)  # the start is not worth a wait
        if is_seen and _is_over(descent, stopping):
            break
        stopping.step(descent)
        if stopping.judges_each_step or (step + 1) % period == 0 or step + 1 == limit:
            stopping.judge(descent)
        history.append(descent.errors())
        report(history[-1])
    return stopping.answer(descent), history


def _is_over(descent: Conjugate, stopping: Stopping) -> bool:
    """Look at the descent from the host. A line that has sunk into its rounding restarts, if that can help it."""
    moving = ~stopping.resting
    sunk = descent.squares.div(2 * NOISE**2).minimum(descent.value / VALUE_NOISE) <= descent.start_value
    sunk &= moving
    all_arrived, any_moving, any_sunk = torch.stack([stopping.arrived.all(), moving.any(), sunk.any()]).tolist()
    if all_arrived or not any_moving:
        return True
    if not any_sunk:
        return False
    refinable = descent.can_be_refined()
    restarting, hopeful = sunk & refinable, refinable | (descent.squares.sqrt() > EXHAUSTED * descent.noise())
    any_restarting, any_hopeful = torch.stack([restarting.any(), (moving & hopeful).any()]).tolist()
    if any_restarting:
        stopping.restart(descent, restarting)
    return not any_hopeful


def steps_between_looks(problem: Problem) -> int:
    return GPU_STEPS_UNSEEN if problem.on_gpu else 1
