import torch

from torchlinreg.kernels.cuda import backend, shapes

KERNELS = {"fit_lanes", "fit_tiles", "solve_sums", "find_anchors", "sum_residuals"}
# A batch whose problems are solved in one launch, and one of more than 2**31 rows that is split.
MANY, TALL = (100_000, 256), (2, 2**31 + 1)
NARROW = [(d, k) for d in range(1, 17) for k in range(1, 17) if shapes.for_moments(1, d, k).in_lanes]
GROUPS = [(100_000, min(most, 600)) for most, _ in shapes.LANE_GROUPS]
# The largest group of threads also serves split problems.
IN_LANES = [
    (*size, *columns) for i, columns in enumerate(NARROW) for size in (*GROUPS[:-1], TALL if i % 2 else GROUPS[-1])
]
IN_TILES = [
    size
    for width in shapes.TILES
    for size in ((*MANY, width, 1), (*TALL, width - 1, 2), (*TALL, width, 1), (*MANY, width - 2, 2))
]
SIZES = IN_LANES + IN_TILES
# Of the three groups of threads, each width in lanes gets one.
SAMPLED = [IN_LANES[first + first // 6 % 3] for first in range(0, len(IN_LANES), 3)] + IN_TILES


def widest(arch):
    return *MANY, shapes.max_features(divmod(arch, 10)), 1


def launch(problem):
    backend.fused_fit(problem, "cholesky")
    if problem.dtype is torch.float32 and problem.rows < TALL[1] and problem.features > 8:
        count, features, targets = problem.count, problem.features, problem.targets
        origin, coef = (
            problem.X.new_empty(count, *shape, dtype=torch.float64)
            for shape in ([features + targets], [targets, 1 + features])
        )
        backend.residual_products(problem, origin, coef)
