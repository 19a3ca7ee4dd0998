"""Every size at which one way of computing takes over from another. Measured with `make bench`."""

from ..problem import CHUNK, Omit, Problem
from ..runtime import devices

# Up to this many features a wide problem is treated like any other: D² is small anyway.
NARROW = 32
# N² D, from which on the eigenvectors of a wide problem's rows cost less than elimination.
MIN_DEFLATED = 3 * 10**6
# N D (D + 40), from which on QR takes more than a millisecond.
MIN_KEPT_PRODUCTS = 3 * 10**7

# A problem has a lane to itself only up to these sizes. The lanes' D² products outgrow the caches, long
# sums round too much, and many targets are a matrix product. Fewer problems would leave most lanes idle.
MAX_LANE_FEATURES, MAX_LANE_ROWS, MAX_LANE_TARGETS = 320, 2048, 256
MIN_LANE_PROBLEMS = 3
# Lanes hold a wide problem whole: this many numbers in each are 8 MB.
MAX_WIDE_NUMBERS = 2**17
# With this many numbers in a design that several problems share, it pays to sum it only once.
MIN_SHARED_NUMBERS = 4096

# With up to this many sums (20 features and a target), a pass that is generated for the shape pays.
MAX_NARROW_SUMS = 253
# The same (12 features) for the solve and the gradients.
MAX_UNROLLED_SUMS = 105

# On the CPU, a projector beats the normal equations with few features, once the targets outweigh its set-up.
MAX_PROJECTED_FEATURES, MIN_PROJECTED = 48, 2 * 10**6
# With more features it needs this many targets for each.
PROJECTED_RATIO = 200

# On the CPU a rough factor pays from so many features and products on, with so many features for each target. Its
# passes wait for memory, while the products that it saves do not.
MIN_ROUGH_FEATURES, MIN_ROUGH_PRODUCTS, ROUGH_TARGET_RATIO = 420, 3 * 10**9, 180
# Float64 takes more passes, and so needs this many times the features.
ROUGH_DOUBLE_FACTOR = 1.6
# With so many rows for each feature the products can be summed from fewer rows, and more targets pay.
ROUGH_TALL_RATIO = 20
# These compute capabilities multiply float64 at 1/64 of their float32 rate. The others need no rough factor.
SLOW_FLOAT64_CARDS = (8, 6), (8, 7), (8, 9), (10, 3), (11, 0), (12, 0), (12, 1)
# By a count of operations, it pays there from so many features on, with so many rows for each, and few targets.
MIN_GPU_ROUGH_FEATURES, MIN_GPU_ROUGH_RATIO, MAX_GPU_ROUGH_TARGETS = 48, 8, 4

# More targets than this are predicted as a matrix product, and not one by one.
MAX_DOT_TARGETS = 5
# Rows this short would leave much of a vector idle. Enough of them are worth a stage for their length.
MAX_PACKED_FEATURES, MIN_PACKED_ROWS = 7, 10_000


# In plain torch, QR takes longer problems in segments: its rounding must stay well below the rank rule's cut-off.
SEGMENT_ROWS = 2048

# In vector multiply-adds, of which a core does some 5 a nanosecond:
TORCH_COST = 3_000_000  # what a solve in torch operations costs, however small
THREAD_COST = 60_000  # the least work that is worth a thread
SHARING_COST = 150_000  # the least share of one problem that is worth a thread, which must wait for the others
TASK_COST = 2_000_000  # what a thread claims at a time
SLICE_COST = 500_000_000  # what a thread does before Python may see a Ctrl-C
NARROW_COST = 300_000  # the least work that is worth compiling a stage for its shape
FREE_REFINEMENT = 20_000  # below this, float64 is always refined: the call itself costs more


def is_wide(problem: Problem) -> bool:
    """Whether the careful rungs work on the rows as they are, with no D x D triangle."""
    return problem.is_wide and problem.features > NARROW


def is_dual(problem: Problem) -> bool:
    """Whether the normal equations go to the N x N side. Without a ridge the other is singular."""
    return problem.is_wide and (problem.features > NARROW or not problem.penalty.has_ridge)


def is_rough(problem: Problem) -> bool:
    """Whether to try float32 products first, if the back end has a kernel for them."""
    rows, features, targets = problem.rows, problem.features, problem.targets
    if features < MIN_ROUGH_FEATURES and features < MIN_GPU_ROUGH_FEATURES:
        return False
    if problem.on_gpu:
        pays = features >= MIN_GPU_ROUGH_FEATURES and rows >= MIN_GPU_ROUGH_RATIO * features
        return pays and targets <= MAX_GPU_ROUGH_TARGETS and devices.capability(problem.device) in SLOW_FLOAT64_CARDS
    width = features / ROUGH_DOUBLE_FACTOR if problem.dtype.itemsize == 8 else features
    if width < MIN_ROUGH_FEATURES or problem.is_wide or shares_design(problem):
        return False
    few_targets = targets * ROUGH_TARGET_RATIO <= width * (1.5 if rows >= ROUGH_TALL_RATIO * features else 1)
    return few_targets and rows * width**2 >= MIN_ROUGH_PRODUCTS


def keeps_triangle(problem: Problem) -> bool:
    """Whether QR is so dear that its factor should be kept for the refinement, which takes more steps in torch."""
    may_refine = problem.compensated and not (problem.is_wide or problem.on_gpu)
    return may_refine and problem.rows * problem.features * (problem.features + 40) >= MIN_KEPT_PRODUCTS


def is_deflated(problem: Problem) -> bool:
    """Whether a wide problem is so large that elimination, which is not blocked, should be the last resort."""
    return is_wide(problem) and problem.rows**2 * problem.features > MIN_DEFLATED


def targets_at_once(problem: Problem) -> int:
    """How many targets share one factorisation. More would only make the work space larger."""
    if problem.device.type == "cpu":
        fewest = min(1024, max(16, 2 * CHUNK // max(1, problem.features)))
        return max(fewest, CHUNK // (4 * (min(problem.rows, 128) + problem.features)))
    return min(max(256, 4 * problem.features), 1024)


def is_projected(problem: Problem, solver: str, careful: bool = False) -> bool:
    """Whether to solve the design alone, by QR, and then apply it to all its targets.

    `careful`: the other way would be QR too, as the first rung has failed.
    """
    rows, features, targets = problem.rows, problem.features, problem.targets
    many_targets = targets >= max(256, (1 if careful else 8) * min(features, rows))
    if solver == "auto" and problem.device.type == "cpu":
        if careful:
            many_targets &= problem.count * targets * (rows + 40) * (features + 10) > 2 * MIN_PROJECTED
        else:
            many_targets &= features <= max(MAX_PROJECTED_FEATURES, targets // PROJECTED_RATIO)
            many_targets &= targets * (rows + 40) > MIN_PROJECTED
    fits = rows * features <= problem.work_space
    return solver != "cholesky" and fits and many_targets and problem.count * 32 <= targets


def route_of_ridges(problem: Problem, distinct: int, may_decompose: bool) -> str:
    """For a ridge to each target: take the targets "apart", in "groups" of one ridge, or all by one "spectrum"."""
    rows, features, targets, side = problem.rows, problem.features, problem.targets, min(problem.rows, problem.features)
    may_group = 4 * distinct <= targets and 4 * problem.y[..., 0].numel() <= problem.work_space
    if problem.on_gpu:
        return "groups" if may_group else "apart"
    gram, products = rows * features * side // 12, targets * rows * (5 + features // 7)
    costs = dict(apart=problem.count * targets * (rows * features + side**3 // 12 + gram * problem.is_wide + 1000))
    if may_group:
        costs["groups"] = distinct * (TORCH_COST // 5 + problem.count * gram) + 2 * problem.count * products
    # Without refinement, a decomposition of the Gram matrix seldom reaches float64's accuracy.
    if may_decompose and problem.dtype.itemsize == 4 and problem.count == 1 and features and not problem.is_wide:
        costs["spectrum"] = 2 * TORCH_COST + products + 2 * gram + 15 * rows * features + (features + 60) ** 3 // 2
    return min(costs, key=costs.__getitem__)


def shares_design(problem: Problem) -> bool:
    """Whether neighbours in the batch have the same design, and enough rows that it pays to sum that only once."""
    axis, design = len(problem.batch) - 1, [t for t in (problem.X, problem.weights) if t is not None]
    shared = axis >= 0 and problem.batch[axis] > 1 and all(t.shape[axis] == 1 or not t.stride(axis) for t in design)
    return shared and problem.omit is not Omit.IN_X_OR_Y and problem.rows * problem.features > MIN_SHARED_NUMBERS
