import torch

from torchlinreg.kernels.cuda import long_rows

KERNELS = {"weigh_residuals", "sum_columns"}
SIZES = [(1, 2**20, 4096, 3)]


def launch(problem):
    X, features, targets = problem.X, problem.features, problem.targets
    shift, coef = (
        X.new_empty(len(X), *shape, dtype=torch.float64) for shape in ([features + targets], [targets, 1 + features])
    )
    long_rows.long_residual_sums(problem, shift, coef)
