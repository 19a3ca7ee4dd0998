import torch

from torchlinreg.kernels.cuda import sandwich, shapes
from torchlinreg.problem.statistics import WhitenedFit
from torchlinreg.runtime import devices

KERNELS = {"add_scores"}
# One target asks for the meat, and two for the scores themselves.
SIZES = [(100, 500, features, targets) for features in (4, 16, 63) for targets in (1, 2)]
SAMPLED = SIZES[:5]


def launch(problem):
    count, features, targets = problem.count, problem.features, problem.targets
    if features >= shapes.max_features(devices.capability(problem.device)):
        return
    by_fit = [(targets, features), (1, features), (targets, 2), (targets, 1)]
    sizes = [*by_fit, (1, features), (1, features), (1, 1), (features, features), (problem.rows, targets, 1 + features)]
    *fit, out = (problem.X.new_empty(count, *shape, dtype=torch.float64) for shape in sizes)
    sandwich.sum_scores(problem, WhitenedFit(*fit), *((0, out) if targets > 1 else (1 + features % 2, None)))
