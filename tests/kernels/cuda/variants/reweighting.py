import torch

from torchlinreg.kernels.cuda import reweighting
from torchlinreg.problem.loss import Huber, Logistic, Poisson

KERNELS = {"reweight_rows"}
SIZES = [(100, 8, 1, 1), (100, 100, 1, 1), (1, 2**32, 1, 1), (100, 2000, 1, 1), (2**26, 100, 1, 1)]


def launch(problem):
    scores = problem.y.new_empty(problem.count, problem.rows, 1, dtype=torch.float64)
    previous, weights = None if problem.penalty.has_ridge else scores, scores if problem.is_weighted else None
    for loss in Logistic(), Poisson(scores), Huber(scores[:, :1]):
        reweighting.reweight(loss, scores, previous, scores, weights)
