"""Launch the kernels for `Backend.rough_gram`.

They are as fast as a good BLAS. Torch's has half their speed on some processors, and obeys the settings that
lower its precision. NumPy's does not run on torch's threads.
"""

import math

import torch
from torch import Tensor

from ....problem import CHUNK, Problem
from ....problem.statistics import RoughMoments
from ....problem.tolerances import EPS32, EPS64, summation_noise
from ....runtime import threads
from ....runtime.pages import on_huge_pages
from ..simd.job import round_up
from ..simd.matmul import WIDTH
from ..simd.vector import LANES
from .long_rows import lay_out, reads_in_place
from .schedule import Launch, new_doubles
from .sizes import vectors

# So many rows of the sketch are held at a time, which keeps a panel in the cache.
DEPTH = 1024
# A sketch of fewer rows for each feature would be a poor preconditioner, and might miss rare values.
MIN_SKETCH_RATIO = 5
# A pass over a float32 row takes as long as its products with so many features for each lane of a vector,
PASS_COST = 4.5
# and so many times as long if it is copied first. More threads than this do not make it any faster.
COPY_COST, MEMORY_THREADS = 3, 4
# The logarithm of the factor by which conjugate gradients must shrink the error. In float64 that is 33, but the
# last third of the way takes compensated passes, which cost over twice as much.
CONVERGENCE = {torch.float32: 19, torch.float64: 48}


def rough_gram(problem: Problem, shift: Tensor, may_merge: bool) -> RoughMoments:
    from ..dense.rough import CHAIN, DITHER, SPAN, TASK_ROWS, add_rows_for

    merged, columns = rows_to_merge(problem) if may_merge else 1, problem.features + problem.targets + 1
    rows, panels = -(-problem.rows // merged), -(-columns // SPAN)
    depth = min(DEPTH, round_up(min(rows, 8 * CHUNK // columns + 1), TASK_ROWS))
    job, record, size = lay_out(problem, TASK_ROWS, add_rows_for)
    shift, sketch = shift.contiguous(), new_doubles(panels, depth + TASK_ROWS + 1, SPAN // 2)  # spread over the cache
    record.sketch_rows, record.panel_step, record.coef_step = rows, sketch.shape[1] * SPAN, vectors(columns + 1)
    gram = on_huge_pages(shift.new_empty(problem.count, columns + 1, columns + 1, dtype=torch.float32)).zero_()
    by_task = new_doubles(depth // TASK_ROWS, 2, record.coef_step * LANES)
    totals = new_doubles(problem.count, *by_task.shape[1:])
    record.in_shift, record.sketch, record.out_sums = shift.data_ptr(), sketch.data_ptr(), by_task.data_ptr()
    multiply = Launch("dense.rough.multiply_panels", panels * (panels + 1) // 2, depth * SPAN * WIDTH, SPAN * SPAN)
    for record.problem in range(problem.count):
        record.out_gram = gram[record.problem].data_ptr()
        by_task.zero_()
        for record.first in range(0, rows, depth):
            record.depth = min(depth, rows - record.first)
            tasks, cost = -(-record.depth // TASK_ROWS), 8 * TASK_ROWS * merged * record.coef_step
            Launch("dense.rough.write_sketch", tasks, cost, size * LANES)(record)
            multiply(record)
        torch.sum(by_task, 0, out=totals[record.problem])
    del job  # it has kept the problems' positions alive

    # The kernels have the constant last, so that X starts at a whole vector.
    gram[:, :-1, 0] = gram[:, -1, 1:].roll(1, 1)
    sums, squares = totals[..., :columns].roll(1, 2).unbind(1)
    noise = summation_noise((CHAIN / 64) ** 2 + depth / CHAIN + rows / depth) * EPS32 / EPS64
    products = gram[:, :-1, : 1 + problem.features]
    return RoughMoments(products, sums, squares, totals[:, 0, columns].long(), merged * (1 + DITHER) ** 2, noise)


def rows_to_merge(problem: Problem) -> int:
    """The number that takes the least time: a shorter sketch has fewer products, but leaves more passes to do."""
    rows, features = problem.rows, problem.features
    one_pass = PASS_COST * LANES * (max(problem.X.itemsize, 4) / 4 + (problem.targets - 1) / 4)
    one_pass *= (1 if reads_in_place(problem) else COPY_COST) * max(1, threads.available() / MEMORY_THREADS)

    def cost(merged: int) -> float:
        # The rate follows from the law of Marchenko and Pastur. Without merging, only the rounding is left.
        rate = max(math.sqrt(features * (merged - 1) / rows), 1e-4)
        return features / merged + one_pass * CONVERGENCE[problem.dtype] / -math.log(rate)

    return min(range(1, max(1, min(rows // (MIN_SKETCH_RATIO * features), features)) + 1), key=cost)
