"""The stage of `evaluation` for a classifier's mean loss: it is the MSE of the losses' roots."""

import math

from ..simd.stage import call_at, stage
from ..simd.vector import LANES, Vectors, address_of, doubles, integers, magnitude, splat, sqrt, where
from .exponential import exp, log1p
from .record import LEVEL, R2, Evaluation
from .scores import score_tile

# More kinds of evaluation. Adding SIGNED says that the negative label is -1.
ERROR, ENTROPY, SIGNED = R2 + 1, R2 + 3, 1
# Past this margin the cross-entropy is below 1e-300.
MAX_MARGIN = 700.0


@stage
def lose_tile(job: Evaluation, work: Vectors, item: int, row: int, rows: int, lines: int) -> None:
    """A score that is not finite, or any label but the model's two, has the loss NaN."""
    level, entropy = doubles(work + job.at_level), job.kind >= ENTROPY
    negative = -1.0 if job.kind == ERROR + SIGNED or job.kind == ENTROPY + SIGNED else 0.0
    for line in range(lines):
        rise, y = work + (job.at_rise + line * job.step), work + (job.at_y + line * job.step)
        base, offset = level[2 * line], level[2 * line + 1]
        for v in range((rows + LANES - 1) // LANES):
            score, positive = (rise[v] + offset) + base, y[v] == 1.0
            root = where(score > 0.0, 1.0, 0.0) - where(positive, 1.0, 0.0)
            if entropy:
                size = magnitude(score)
                odds = exp(0.0 - where(size < MAX_MARGIN, size, MAX_MARGIN))
                root = sqrt(log1p(odds) + where(root != 0.0, size, 0.0))
            rise[v] = where((positive | (y[v] == negative)) & (score - score == 0.0), root, math.nan)
            y[v] = where(y[v] == y[v], splat(0.0), y[v])
        level[2 * line] = level[2 * line + 1] = 0.0
    score_tile(job, work, item, row, rows, lines)
    call_at(job.copy_model, (integers(work)[LEVEL], job.level_line, job.level_step, address_of(level), 16, lines, 2))
