import torch

from torchlinreg.kernels.cuda import backend

KERNELS = {"sum_compensated"}
SIZES = [size for p in range(2, 11) for size in ((1, 2 ** (34 - p), 2**p, 2), (100, 8, 2**p, 2))]
SAMPLED = SIZES[::4]


def launch(problem):
    count, features, targets = problem.count, problem.features, problem.targets
    shift, fit = (
        problem.X.new_empty(count, *shape, dtype=torch.float64)
        for shape in ([features + targets], [targets, 1 + features])
    )
    backend.residual_products(problem, shift, fit, compensated=True)
