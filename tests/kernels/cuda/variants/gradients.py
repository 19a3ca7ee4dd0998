import torch

from torchlinreg.kernels.cuda import gradients
from torchlinreg.problem.statistics import Adjoint

KERNELS = {"fill_gradients"}
SIZES = [size for p in range(2, 11) for size in ((1, 2 ** (34 - p), 2**p, 2), (100, 8, 2**p, 2))]


def launch(problem):
    X, y, features, targets = problem.X, problem.y, problem.features, problem.targets
    origin, coef = (
        X.new_empty(len(X), *shape, dtype=torch.float64) for shape in ([features + targets], [targets, 1 + features])
    )
    out = [torch.empty_like(t, dtype=problem.dtype) for t in (X, y, y[..., :1])]
    gradients.row_gradients(problem, Adjoint(origin, coef, coef), out)
