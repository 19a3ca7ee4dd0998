from dataclasses import replace

import torch

from torchlinreg.kernels.cuda import evaluation
from torchlinreg.problem.membership import Groups, Windows
from torchlinreg.problem.solution import Predictor

KERNELS = {"evaluate_rows", "sum_errors", "finish_errors"}
SIZES = [size for p in range(2, 11) for size in ((1, 2 ** (34 - p), 2**p, 2), (100, 8, 2**p, 2))]
SAMPLED = [SIZES[i] for i in (0, 3, 4, 11, 14)]


class KnownGroups(Groups):
    """Meta tensors have no labels to check."""

    def fits(self):
        return self.labels


def launch(problem):
    """The sizes take turns at a fit for each problem, window or group, and at the two scores."""
    X, rows, turn = problem.X, problem.rows, problem.features.bit_length()
    members, fits = None, problem.batch
    if turn % 3 == 1:
        counts = X.new_empty(len(X), rows, problem.targets, 2, dtype=torch.int64)
        problem, fits = replace(problem, index=None), (len(X), rows)
        members = Windows(counts, 1, 2, strict=problem.weights is None)
    elif turn % 3 == 2:
        weights = None if problem.weights is None else problem.weights[0]
        problem, fits = replace(problem, X=X[0], y=problem.y[0], weights=weights, batch=(), index=None), (3,)
        members = KnownGroups(X.new_empty(rows, dtype=torch.int64), 0, None)
    shapes = (problem.targets, problem.features), (1, problem.features), (problem.targets, 2), (problem.targets,)
    *predictor, intercept = (X.new_empty(*fits, *shape, dtype=problem.dtype) for shape in shapes)
    rest = intercept if turn % 4 else None, members
    values = problem.with_targets(problem.y[..., :0]) if problem.weights is None else problem
    evaluation.evaluate(values, Predictor(*predictor), None, *rest)
    evaluation.evaluate(problem, Predictor(*predictor), "r2" if turn % 2 else "mse", *rest)
