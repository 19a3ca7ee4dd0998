"""Launch the kernel for a lasso and bounds."""

import torch

from ....problem.penalty import Minimisers, PenalisedFits
from ....runtime.devices import CPU
from ...portable.active_set import HUGE, NOISE, PATIENCE, SPARE_STEPS
from ..penalised.record import ARRAYS, FACTS, STATE, ArrayRecord, FitsRecord
from ..simd.vector import LANES
from .schedule import new_doubles, run, task_size
from .sizes import place, vectors


def active_set(fits: PenalisedFits) -> Minimisers:
    (_, rows, features), (count, each, length) = fits.design.shape, fits.lassos.shape
    counts = torch.empty(2, count, each, length, dtype=torch.int64, device=CPU)
    found, arrays = (
        Minimisers(new_doubles(count, each, length, features), *counts),
        fits._replace(floors=fits.floors[:, None]),
    )
    job = FitsRecord(
        count=count * each, each=each, length=length, rows=rows, features=features, step=vectors(fits.height)
    )
    job.cutoff, job.noise, job.huge, job.patience, job.round_steps = (
        fits.cutoff,
        NOISE,
        HUGE,
        PATIENCE,
        features + SPARE_STEPS,
    )
    for name in ARRAYS:
        if (array := getattr(arrays, name)) is not None:
            setattr(job, name, ArrayRecord(array.data_ptr(), *array.stride()))
    job.coef, job.ranks, job.refused = (part.data_ptr() for part in found)
    job.step |= job.step > 2  # an odd step keeps the columns out of each other's cache sets
    parts = dict(original=features * vectors(rows), tableau=(features + 1) * job.step, pull=job.step, right=job.step)
    size = place(job, vectors(STATE), parts | dict(order=vectors(features + 1), facts=vectors(FACTS * features)))
    cost = (min(fits.height, features) + length) * (features * (job.step + 20) + 200)
    job.task_size = task_size(job.count, cost)
    if job.count:
        run("penalised.fits.minimise", job, -(-job.count // job.task_size), cost * job.task_size, size * LANES)
    return found
