import torch

from torchlinreg.kernels.cuda import held_out
from torchlinreg.problem.ridge_path import LeaveOneOut, RidgePath

KERNELS = {"sum_held_out_errors"}
# One for each architecture, in their order. Some take only the narrower ones.
SAMPLED = [(99, 50, 32, 40), (1, 2**28, 3, 1), (1, 2**28, 64, 1), (98, 9, 32, 1), (99, 50, 3, 40)]
SIZES = [*SAMPLED, (98, 9, 3, 1), (1, 2**28, 32, 1), (99, 50, 64, 40), (98, 9, 64, 1)]


def launch(problem):
    def table(*shape):
        return torch.empty(problem.count, *shape, dtype=torch.float64, device="meta")

    features, targets, ridges = problem.features, problem.targets, 20
    mean = table(features + targets)
    path = RidgePath(mean, mean, table(features, features), table(ridges, features), table(targets, features))
    held_out.held_out_errors(problem, path, LeaveOneOut(table(1), table(ridges)) if problem.count % 2 else None)
