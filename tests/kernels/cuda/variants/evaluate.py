import torch

from torchlinreg.kernels.cuda import evaluate
from torchlinreg.problem.solution import Predictor

KERNELS = {"evaluate_rows"}
SIZES = [size for p in range(2, 11) for size in ((1, 2 ** (34 - p), 2**p, 2), (100, 8, 2**p, 2))]


def launch(problem):
    X, y, features, targets = problem.X, problem.y, problem.features, problem.targets
    origin, coef = (
        X.new_empty(len(X), *shape, dtype=torch.float64) for shape in ([features + targets], [targets, 1 + features])
    )
    predictor = Predictor(coef[..., 1:], origin[:, None, :features], coef[..., :2])
    evaluate.fused_evaluate(
        problem.with_targets(y[..., :0]) if problem.weights is None else problem, predictor, "residuals"
    )
