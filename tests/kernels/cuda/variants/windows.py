from dataclasses import replace

import torch

from torchlinreg.kernels.cuda import windows
from torchlinreg.problem.solution import Solution
from torchlinreg.problem.windows import Decay, WindowRule

KERNELS = {"merge_rows", "merge_blocks"}
SIZES = [(100, 1000, d, k) for d in range(1, windows.MAX_FEATURES + 1) for k in (1, 11)] + [(1, 2**31 + 1, 2, 1)]
SAMPLED = [*SIZES[:3], SIZES[4], SIZES[-1]]


def launch(problem):
    out = Solution.empty(replace(problem, batch=(problem.count, problem.rows), index=None))
    windows.fit_windows(problem, WindowRule(500, 10), out)
    if problem.targets > 1:
        starts = torch.empty(problem.rows, dtype=torch.int64, device=problem.device)
        windows.fit_windows(problem, WindowRule(500, 10, starts, Decay.of(starts, 30.0)), out)
