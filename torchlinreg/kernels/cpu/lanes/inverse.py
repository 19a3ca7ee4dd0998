"""`Backend.solve_gram` for many small problems, with one in each lane."""

import ctypes
from typing import Annotated, Any

from ..simd.job import CONTRACTION, DOUBLE, INTEGER, USABLE, JobRecord, integer_fields, record_type
from ..simd.places import clear, locate
from ..simd.stage import stage
from ..simd.vector import BLOCK, LANES, Vectors, splat, sqrt, where
from .batch import sum_products
from .cholesky import back_substitute, factor, load_ridges, substitute
from .output import read, write
from .tile import prepare


class ArraysRecord(ctypes.Structure):
    """The addresses of `RightSides`, of a `GramFactor` and of the two results; 0 where absent.

    Each problem has `sides` vectors, and the centres lie `centre_step` numbers apart. `certified` holds integers.
    """

    _fields_ = integer_fields(
        "sides centre_step centre vectors origin drift weight scales factor inverse solved certified"
    )


class InverseRecord(ctypes.Structure):
    _fields_ = [("job", JobRecord), ("arrays", ArraysRecord)]


Inverse = Annotated[Any, record_type(InverseRecord)]


@stage
def solve_vectors(record: Inverse, work: Vectors, first: int, lanes: int) -> None:
    """The factor is of the terms [1, x - shift], so each vector is moved there from [1, x - centre], and back."""
    job, arrays, at = record.job, record.arrays, record.job.at
    gram, vector, moved, terms = work + at.gram, work + at.scratch, work + at.raw, at.terms
    read(arrays.centre, first * arrays.centre_step, arrays.centre_step, lanes, moved + 1, at.features)
    for j in range(1, terms):
        moved[j] = work[at.shift + j] - moved[j]
    for k in range(arrays.sides):
        start = (first * arrays.sides + k) * terms
        read(arrays.vectors, start, arrays.sides * terms, lanes, vector, terms)
        vector[0] = vector[0] if job.intercept else splat(0.0)
        for j in range(1, terms):
            vector[j] -= vector[0] * moved[j]
        substitute(gram, at.gram_step, vector, 1, 0, terms)
        back_substitute(gram, at.gram_step, vector, terms)
        for j in range(1, terms):
            vector[0] -= vector[j] * moved[j]
        write(arrays.solved, DOUBLE, start, arrays.sides * terms, lanes, vector, terms)


@stage
def write_factor(record: Inverse, work: Vectors, first: int, lanes: int) -> None:
    """The work space has L, with the constant as term 0 and reciprocals on its diagonal. R is the rest, transposed."""
    arrays, at = record.arrays, record.job.at
    lower, step, features, size = work + at.gram, at.gram_step, at.features, at.features * at.features
    shift, weight, out = work + at.shift, work + at.raw, work + at.scratch
    write(arrays.weight, DOUBLE, first, 1, lanes, weight, 1)
    write(arrays.origin, DOUBLE, first * features, features, lanes, shift + 1, features)
    for j in range(1, at.terms):
        out[j], out[step + j] = lower[j * step] * lower[0], sqrt(work[at.centred + j] + weight[0] * shift[j] * shift[j])
    write(arrays.drift, DOUBLE, first * features, features, lanes, out + 1, features)
    write(arrays.scales, DOUBLE, first * features, features, lanes, out + (step + 1), features)
    for i in range(1, at.terms):
        for j in range(1, at.terms):
            out[j] = lower[j * step + i] if j > i else splat(0.0)
        out[i] = 1.0 / lower[i * step + i]
        write(arrays.factor, DOUBLE, first * size + (i - 1) * features, size, lanes, out + 1, features)
    for top in range(0, at.terms, BLOCK):  # row i of inv(R) solves L z = e_i
        height = min(BLOCK, at.terms - top)
        clear(out, height * step)
        for i in range(height):
            out[i * step + top + i] = splat(1.0)
        substitute(lower, step, out, height, top, at.terms)
        for i in range(max(top, 1), top + height):
            row = out + ((i - top) * step + 1)
            write(arrays.inverse, DOUBLE, first * size + (i - 1) * features, size, lanes, row, features)


@stage
def invert_batch(record: Inverse, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive problems."""
    job, at = record.job, record.job.at
    if fresh:
        prepare(job, work)
    for first in range(task * job.task_size, min((task + 1) * job.task_size, job.count), LANES):
        lanes = min(LANES, job.count - first)
        locate(job, work, first, 1)
        load_ridges(job, work)
        clear(work + at.shift, at.columns)
        sum_products(job, work, 0)
        factor(job, work)
        work[at.scratch] = where(work[at.state + CONTRACTION] < job.accuracy, work[at.state + USABLE], 0.0)
        write(record.arrays.certified, INTEGER, first, 1, lanes, work + at.scratch, 1)
        if record.arrays.factor:
            write_factor(record, work, first, lanes)
        if record.arrays.sides:
            solve_vectors(record, work, first, lanes)
