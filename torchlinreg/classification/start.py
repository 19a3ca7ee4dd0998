"""The regression on labels of -1 and +1, from which both two-class fits start."""

from dataclasses import replace
from functools import partial

import torch

from ..glm.minimum import Planes, apart
from ..problem import Problem
from ..problem.loss import label_signs
from ..problem.penalty import Penalty
from ..problem.solution import Predictor
from ..solvers import runs
from .labels import negative_label


def regress(problem: Problem, nan_policy: str) -> tuple[Planes, int]:
    """The planes, and the caller's negative label."""
    (coef, centre, level), counts = Planes.of_regression(problem, nan_policy)
    problem = replace(
        apart(problem), penalty=Penalty(apart(problem).penalty.ridge), dtype=torch.float64, compensated=False
    )
    negative = negative_label(problem)
    if negative == 0 and problem.intercept:  # the signs are 2 y - 1
        coef, level = 2 * coef, 2 * level
        level[..., 0].sub_(1)
    elif negative == 0:  # no intercept takes up the shift
        answered = (~level[:, 0, 1].isnan()).nonzero()[:, 0]
        for place, part in runs.chunks(problem.select(answered), problem.features):
            signed = partial(map, partial(runs.gather, encode=label_signs), runs.split(part))
            coef[answered[place]] = runs.fit(part, signed, "auto").coef
    return Planes(Predictor(coef, centre, level), counts), negative
