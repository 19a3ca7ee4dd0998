import torch

from torchlinreg.kernels.cuda.rough_gram import rough_gram

KERNELS = {"sum_rough_products"}
SIZES = [(1, 2**28, 64, 1), (100, 512, 51, 2), (3, 10**5, 2000, 1), (1, 4000, 130, 4), (9, 999, 96, 1), (2, 600, 70, 1)]
SAMPLED = SIZES[:5]


def launch(problem):
    part = problem.row_range(slice(4096)) if problem.omit else problem  # its weights are found a chunk at a time
    rough_gram(part, problem.X.new_empty(problem.count, problem.features + problem.targets, dtype=torch.float64), True)
