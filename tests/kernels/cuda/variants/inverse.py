from dataclasses import replace
from unittest.mock import patch

import torch

from torchlinreg.kernels.cuda import fitting, inverse
from torchlinreg.problem.statistics import GramFactor, RightSides

KERNELS = {"factor_sums"}
# One target asks for the factor, and two for solutions.
SIZES = [(1000, 100, 2**p - targets + 1, targets) for p in range(1, 7) for targets in (1, 2)]
SAMPLED = [SIZES[i] for i in (0, 3, 5, 6, 9)]


def launch(problem):
    count, features, solves = problem.count, problem.features, problem.targets > 1
    centre, vectors = (problem.X.new_empty(count, *n, dtype=torch.float64) for n in ([features], [2, 1 + features]))
    right, out = (RightSides(centre, vectors), None) if solves else (None, GramFactor.empty(count, features, "meta"))
    with patch.object(fitting.Sums, "totals", lambda _: (vectors, centre)):  # those kernels are compiled for `fit`
        inverse.solve_gram(replace(problem, y=problem.y[..., :1], targets=1), right, out)
