import torch

from torchlinreg.kernels.cuda import held_out
from torchlinreg.problem.ridge_path import LeaveOneOut, RidgePath

KERNELS = {"sum_held_out_errors"}
SIZES = [
    (count, rows, width, k) for width in (3, 32, 64) for count, rows, k in ((1, 2**28, 1), (99, 50, 40), (98, 9, 1))
]
SAMPLED = SIZES[:2] + SIZES[4:7]


def launch(problem):
    def table(*shape):
        return torch.empty(problem.count, *shape, dtype=torch.float64, device="meta")

    features, targets, ridges = problem.features, problem.targets, 20
    mean = table(features + targets)
    path = RidgePath(mean, mean, table(features, features), table(ridges, features), table(targets, features))
    held_out.held_out_errors(problem, path, LeaveOneOut(table(1), table(ridges)) if problem.count % 2 else None)
