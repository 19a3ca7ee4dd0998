"""The kernel that applies the inverse of the Gram matrix to given lines, one problem in each lane."""

import ctypes
from typing import Annotated, Any

from ..simd.job import CONTRACTION, DOUBLE, INTEGER, USABLE, JobRecord, integer_fields, record_type
from ..simd.places import clear, locate
from ..simd.stage import stage
from ..simd.vector import LANES, Vectors, splat, where
from .batch import sum_products
from .cholesky import back_substitute, factor, load_ridges, substitute
from .output import read, write
from .tile import prepare


class InverseRecord(ctypes.Structure):
    """centre (count, D), right and solved (count, lines, 1 + D) hold doubles; accurate (count,) integers."""

    _fields_ = [("job", JobRecord), *integer_fields("lines centre right solved accurate")]


Inverse = Annotated[Any, record_type(InverseRecord)]


@stage
def invert_batch(inverse: Inverse, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive problems."""
    job = inverse.job
    at = job.at
    gram, line, moved, terms = work + at.gram, work + at.scratch, work + at.raw, at.terms
    if fresh:
        prepare(job, work)
    for first in range(task * job.task_size, min((task + 1) * job.task_size, job.count), LANES):
        lanes = min(LANES, job.count - first)
        locate(job, work, first, 1)
        load_ridges(job, work)
        clear(work + at.shift, at.columns)
        sum_products(job, work, 0)
        factor(job, work)
        # The factor is over [1, x - shift], and the lines over [1, x - centre].
        read(inverse.centre, first * at.features, at.features, lanes, moved + 1, at.features)
        for j in range(1, terms):
            moved[j] = work[at.shift + j] - moved[j]
        for k in range(inverse.lines):
            start = (first * inverse.lines + k) * terms
            read(inverse.right, start, inverse.lines * terms, lanes, line, terms)
            line[0] = line[0] if job.intercept else splat(0.0)
            for j in range(1, terms):
                line[j] -= line[0] * moved[j]
            substitute(gram, at.gram_step, line, 1, 0, terms)
            back_substitute(gram, at.gram_step, line, terms)
            for j in range(1, terms):
                line[0] -= line[j] * moved[j]
            write(inverse.solved, DOUBLE, start, inverse.lines * terms, lanes, line, terms)
        line[0] = where(work[at.state + CONTRACTION] < job.accuracy, work[at.state + USABLE], 0.0)
        write(inverse.accurate, INTEGER, first, 1, lanes, line, 1)
