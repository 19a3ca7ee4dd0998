"""The last phases of `Backend.solve_gram` for few or large problems, once their sums have been factored."""

import ctypes
import math
from typing import Annotated, Any

from ..lanes.inverse import ArraysRecord
from ..simd.job import record_type
from ..simd.matmul import WIDTH
from ..simd.places import clear
from ..simd.stage import stage
from ..simd.vector import LANES, Vectors, doubles, integers
from .record import PANEL, DenseRecord
from .tall import certify
from .triangular import invert_panel, solve_factored


class DenseInverseRecord(ctypes.Structure):
    _anonymous_ = ("dense",)
    _fields_ = [("dense", DenseRecord), ("arrays", ArraysRecord)]


Inverse = Annotated[Any, record_type(DenseInverseRecord)]


@stage
def total_weight(record: Inverse, state: Vectors) -> float:
    dense = record.dense
    return float(doubles(state + (dense.sums + dense.x_totals + 2 * dense.x_width))[0])


@stage
def write_verdict(record: Inverse, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    verdict = work + record.dense.at_scratch
    certify(record.dense, state, total_weight(record, state), verdict)
    contraction, usable = doubles(verdict)[0], doubles(verdict + 1)[0]
    integers(record.arrays.certified)[problem] = usable != 0.0 and contraction < record.dense.job.accuracy


@stage
def solve_panel(record: Inverse, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """A step is a panel of the vectors. The factor is of the centred columns, so the constant is eliminated first."""
    dense, arrays, features = record.dense, record.arrays, record.dense.features
    count, terms, panel = min(PANEL, arrays.sides - step * PANEL), 1 + features, work + dense.at_scratch
    z, mean = doubles(panel), doubles(panel + features * WIDTH)
    centre, start = doubles(arrays.centre) + problem * arrays.centre_step, problem * arrays.sides + step * PANEL
    clear(panel, features * WIDTH)
    for j in range(features):
        mean[j] = (doubles(state + dense.origin)[j] - centre[j]) + doubles(state + dense.drift)[j]
    for k in range(count):
        vector = doubles(arrays.vectors) + (start + k) * terms
        constant = vector[0] if dense.job.intercept else 0.0
        for j in range(features):
            z[j * PANEL + k] = vector[1 + j] - constant * mean[j]
    solve_factored(dense, state, panel, (count + LANES - 1) // LANES)
    for k in range(count):
        solved = doubles(arrays.solved) + (start + k) * terms
        constant = doubles(arrays.vectors)[(start + k) * terms] / total_weight(record, state)
        for j in range(features):
            solved[1 + j] = z[j * PANEL + k]
            constant -= z[j * PANEL + k] * mean[j]
        solved[0] = constant if dense.job.intercept else 0.0


@stage
def write_panel(record: Inverse, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """A step is a panel of the columns, with as many columns of R and rows of its inverse."""
    dense, arrays, features = record.dense, record.arrays, record.dense.features
    first, weight, panel = step * PANEL, total_weight(record, state), work + dense.at_scratch
    upper, reciprocals = doubles(state + dense.factor), doubles(state + dense.reciprocals)
    invert_panel(upper, PANEL, features * PANEL, reciprocals, panel, first, features, panel + features * WIDTH)
    start = problem * features * features
    factor, inverse = doubles(arrays.factor) + start, doubles(arrays.inverse) + start
    if step == 0:
        doubles(arrays.weight)[problem] = weight
    for j in range(first, min(first + PANEL, features)):
        place, origin = problem * features + j, doubles(state + dense.origin)[j]
        doubles(arrays.origin)[place], doubles(arrays.drift)[place] = origin, doubles(state + dense.drift)[j]
        doubles(arrays.scales)[place] = math.sqrt(doubles(state + dense.centred)[j] + weight * origin * origin)
        for i in range(features):
            factor[i * features + j] = upper[(step * features + i) * PANEL + j - first] if i <= j else 0.0
            inverse[j * features + i] = doubles(panel)[i * PANEL + j - first] if i >= j else 0.0
