from dataclasses import replace

import torch

from torchlinreg.kernels.cuda import groups, shapes

KERNELS = {"sum_groups", "solve_sums"}
SIZES = [(1, 100_000, width - odd, targets) for width in shapes.TILES for odd, targets in ((0, 1), (1, 2), (2, 1))]
SAMPLED = SIZES[:5]


def launch(problem):
    weights = None if problem.weights is None else problem.weights[0]
    table = replace(problem, X=problem.X[0], y=problem.y[0], weights=weights, batch=(), index=None)
    groups.fused_groups(table, torch.empty(table.rows, dtype=torch.int64, device="meta"), 1000)
