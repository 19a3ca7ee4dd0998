"""Launch a kernel for `Backend.solve_gram`: with a problem in each lane, or for one problem at a time."""

from typing import Any

import torch
from torch import Tensor

from ....problem import Problem
from ....problem.statistics import GramFactor, RightSides
from ....problem.tolerances import GRADIENT_ACCURACY, summation_noise
from ... import routing
from ...portable import inverse as portable
from ..dense.record import PANEL
from ..simd.vector import LANES
from .describe import describe, point_at, specialise
from .prepared import Prepared, remembered
from .schedule import groups_launch, new_doubles
from .sizes import fills_lanes, fit_cost, layout_for
from .tall import factoring_tall


def solve_gram(problem: Problem, right: RightSides | None, out: GramFactor | None) -> tuple[Tensor, Tensor]:
    if not (problem.features and problem.rows and problem.count):
        return portable.solve_gram(problem, right, out)
    sides = 0 if right is None else right.vectors.shape[1]
    prepared = _prepare(problem, sides, out is not None)
    record: Any = type(prepared.record).from_buffer_copy(prepared.record)
    point_at(job := record.job, problem)  # the job keeps the problems' positions alive
    arrays, certified = record.arrays, torch.empty(job.count, dtype=torch.int64, device="cpu")
    solved = new_doubles(job.count, sides, 1 + problem.features)
    arrays.sides, arrays.solved, arrays.certified = sides, solved.data_ptr(), certified.data_ptr()
    arrays.centre_step = 0 if right is None else right.centre.stride(0)
    for name, tensor in ((right._asdict() if right else {}) | (out._asdict() if out else {})).items():
        setattr(arrays, name, tensor.data_ptr())
    prepared.start(record)
    return solved, certified.bool()


@remembered
def _prepare(problem: Problem, sides: int, writes_factor: bool) -> Prepared:
    if problem.rows > routing.MAX_LANE_ROWS or problem.features > routing.MAX_LANE_FEATURES:
        return _prepare_dense(problem, sides, writes_factor)
    at = layout_for(problem, problem.rows)
    cost = fit_cost(at, problem.rows)
    if not fills_lanes(problem, cost):
        return _prepare_dense(problem, sides, writes_factor)
    from ..lanes.inverse import InverseRecord

    job, cost = describe(problem, at), cost + sides * at.terms**2
    job.noise, job.accuracy = summation_noise(problem.rows / at.tile_rows), GRADIENT_ACCURACY[problem.dtype]
    if cost * job.count > routing.NARROW_COST * LANES:
        specialise(job, problem, down_rows=False)
    record = InverseRecord(job)
    return Prepared(problem, job, record, groups_launch("lanes.inverse.invert_batch", record.job, cost, at.size))


def _prepare_dense(problem: Problem, sides: int, writes_factor: bool) -> Prepared:
    from ..dense.inverse import DenseInverseRecord

    dense, phases = factoring_tall(problem)
    dense.job.accuracy = GRADIENT_ACCURACY[problem.dtype]
    dense.cost += sides * problem.features**2 // LANES
    phases += [
        ("inverse.write_verdict", 1, 0),
        ("inverse.solve_panel", -(-sides // PANEL), 0),
        ("inverse.write_panel", -(-problem.features // PANEL) * writes_factor, 0),
    ]
    prepared = dense.prepared(phases)
    prepared.record = DenseInverseRecord(dense.record)
    prepared.record.original = dense.record  # it owns the table of the phases
    return prepared
