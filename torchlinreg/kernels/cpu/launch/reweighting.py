"""Launch the kernel for the working targets and weights of a Newton step."""

from torch import Tensor

from ....problem.loss import Loss
from ..simd.vector import LANES
from .schedule import new_doubles, run, task_size

# A long problem is shared among the threads in pieces of so many rows. A vector of rows costs about so much.
PIECE_ROWS, VECTOR_COST = 4096, 50


def reweight(
    loss: Loss, scores: Tensor, previous: Tensor | None, y: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    from ..reweighting import ReweightRecord

    count, rows, _ = scores.shape
    pieces, cost = -(-rows // PIECE_ROWS), VECTOR_COST * (1 + min(rows, PIECE_ROWS) // LANES)
    targets, curvatures, changes = new_doubles(count, rows, 1), new_doubles(count, rows, 1), new_doubles(count, pieces)
    arrays = [None if t is None else t.contiguous() for t in (scores, previous, y, weights, loss.parameter)]
    *inputs, parameter = (0 if t is None else t.data_ptr() for t in arrays)
    job = ReweightRecord(
        count, rows, pieces, PIECE_ROWS, task_size(count * pieces, cost), *inputs, targets.data_ptr(),
        curvatures.data_ptr(), changes.data_ptr(), parameter, *loss.parameter_steps, loss.reach,
    )  # fmt: skip
    name = f"reweighting.reweight_{type(loss).__name__.lower()}"
    run(name, job, -(-count * pieces // job.task_size), cost * job.task_size, LANES)
    return targets, curvatures, changes.amax(1) if pieces > 1 else changes[:, 0]
