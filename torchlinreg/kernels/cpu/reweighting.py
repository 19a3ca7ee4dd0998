"""The working targets and weights of a Newton step, from the formulas of each loss. A vector holds rows."""

import ctypes
import math
from typing import Annotated, Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from ...problem import formulas, loss
from .simd import loads
from .simd.copying import reader_for
from .simd.job import integer_fields, record_type
from .simd.stage import stage
from .simd.vector import I64, LANES, VECTOR, Vectors, doubles, largest_lane, lowered, magnitude, splat, vector, where

# log(2) in two parts, of which the first has so few bits that its multiples are exact.
LOG2_HIGH, LOG2_LOW = 0.6931471803691238, 1.9082149292705877e-10
INVERSE_LOG2 = 1 / math.log(2)
# Adding this rounds to a whole number k, and leaves the exponent of 2^k in the lowest bits.
ROUNDER = 1.5 * 2.0**52 + 1023
# Below this the exponential is subnormal, and is taken as 0.
MIN_EXPONENT = -708.0
# Of Taylor's series, highest first. These reach float64's precision up to log(2) / 2.
TAYLOR = tuple(1 / math.factorial(power) for power in range(13, -1, -1))


class ReweightRecord(ctypes.Structure):
    """The arrays hold doubles, and an absent one has the address 0. Each problem's rows are cut into `pieces`.

    `parameter_step` leads to the next problem's parameter, and `by_row` says whether each row has its own.
    """

    _fields_ = [
        *integer_fields("count rows pieces piece_rows task_size scores previous y weights targets curvatures changes"),
        *integer_fields("parameter parameter_step by_row"),
        ("reach", ctypes.c_double),
    ]


Reweight = Annotated[Any, record_type(ReweightRecord)]
read = reader_for(torch.float64)


@intrinsic
def write(_: Any, value: Any, address: Any, count: Any) -> Any:
    return lowered(types.void(vector, types.int64, types.int64), loads.write_some)


@intrinsic
def as_exponent(_: Any, value: Any) -> Any:
    """The power of two whose biased exponent is in the lowest bits of `value`."""
    words = ir.VectorType(I64, LANES)
    return lowered(vector(vector), lambda b, v: b.bitcast(b.shl(b.bitcast(v, words), words([52] * LANES)), VECTOR))


@register_jitable(forceinline=True)
def exp(value: Any) -> Any:
    """For values below 709, past which it overflows."""
    rounded = value * INVERSE_LOG2 + ROUNDER
    power = rounded - ROUNDER
    rest, series = (value - power * LOG2_HIGH) - power * LOG2_LOW, splat(0.0)
    for coefficient in TAYLOR:
        series = series * rest + coefficient
    return where(value < MIN_EXPONENT, 0.0, series * as_exponent(rounded))


_inlined = register_jitable(forceinline=True)
_NAMES = dict(
    exp=exp, where=where, abs=magnitude,
    at_most=_inlined(lambda value, limit: where(value > limit, limit, value)),
    at_least=_inlined(lambda value, limit: where(value < limit, limit, value)),
)  # fmt: skip


def _kernel_for(kind: type[loss.Loss]) -> Any:
    parabola, change = (_inlined(formulas.rebound(formula, **_NAMES)) for formula in (kind.parabola, kind.change))

    def reweight(job: Reweight, work: Vectors, task: int, fresh: bool) -> None:
        """A task is `task_size` consecutive pieces."""
        scores, previous, targets, curvatures = job.scores, job.previous, job.targets, job.curvatures
        labels, weights, by_row, reach = job.y, job.weights, job.by_row, job.reach
        for piece in range(task * job.task_size, min((task + 1) * job.task_size, job.count * job.pieces)):
            problem, part = divmod(piece, job.pieces)
            own, stop = job.parameter + 8 * problem * job.parameter_step, min((part + 1) * job.piece_rows, job.rows)
            parameter, largest = splat(doubles(own)[0] if own else 0.0), splat(0.0)
            for row in range(part * job.piece_rows, stop, LANES):
                at, count = 8 * (problem * job.rows + row), stop - row
                score, y = read(scores + at, count), read(labels + at, count)
                before = read(previous + at, count) if previous else splat(0.0)
                weight = read(weights + at, count) if weights else splat(1.0)
                if by_row:
                    parameter = read(own + 8 * row, count)
                step, curvature = parabola(score, y, parameter, reach)
                curvature, changed = curvature * weight, change(score, before, y, parameter, reach)
                write(score + step, targets + at, count)
                write(where(curvature == curvature, curvature, 0.0), curvatures + at, count)
                largest = where((changed > largest) & (weight != 0.0), changed, largest)
            doubles(job.changes)[piece] = largest_lane(largest)

    return stage(reweight, f"_{kind.__name__.lower()}")


reweight_logistic, reweight_poisson, reweight_huber = map(_kernel_for, (loss.Logistic, loss.Poisson, loss.Huber))
