from torchlinreg.kernels.cuda import elimination, qr
from torchlinreg.problem.rank_rule import under_rank_rule

KERNELS = {"factor_rows", "merge_factors", "solve_factor"}
SIZES = [(3, 9000, features, targets) for features, targets in [
    (4, 1), (7, 1), (8, 1), (12, 4), (16, 2), (31, 1), (32, 1), (48, 16), (64, 1)
]]  # fmt: skip
SAMPLED = SIZES[:5]


def launch(problem):
    if problem.penalty.has_ridge or problem.weights is None:
        elimination.solve_by_qr(problem)
    else:
        elimination.least_norm(under_rank_rule(qr.triangle(problem), problem))
