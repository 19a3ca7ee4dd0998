"""The reference for `Backend.rough_gram`, which gives the true products."""

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.statistics import RoughMoments
from .products import moments


def rough_gram(problem: Problem, shift: Tensor, may_merge: bool) -> RoughMoments:
    """Torch's float32 product would obey the settings that lower its precision."""
    products, y_squares, _, rows, noise = moments(problem, shift)
    squares = torch.cat([products.diagonal(0, 1, 2), y_squares], 1)
    return RoughMoments(products.tril(), products[..., 0], squares, rows, 1.0, noise)
