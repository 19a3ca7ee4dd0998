"""Which kernel serves a problem, and with which block sizes.

The sizes follow from register counts and an H100's published rates, not from timings.
"""

from functools import cache
from typing import NamedTuple

from ...problem import Problem

# Past these, the sums no longer fit into the registers of one program, and cuBLAS takes over.
MAX_FEATURES, MAX_TARGETS = 128, 16
# More targets go in runs, each of which sums the design again. Past this width that costs more than plain torch.
MAX_REPEATED_FEATURES = 64
# For data-centre Blackwell cards, Triton tries wider products on tensor cores that have no float64, and fails.
BLACKWELL_MAJORS, MAX_BLACKWELL_FEATURES = (10, 11), 32
# A thread has 255 registers. This many float64 sums (8 features and a target) take 110 of them.
MAX_LANE_SUMS, MAX_LANE_TARGETS = 55, 4
LANE_THREADS = 64
# (most rows, threads a problem). More threads read longer runs, but have more sums to exchange.
LANE_GROUPS = ((32, 4), (512, 8), (float("inf"), 32))
# Padded features -> (rows of a tile, warps). No side of a tensor-core product is below 16.
TILES = {16: (16, 1), 32: (16, 2), 64: (16, 4), 128: (16, 8)}
# So many tiles are on their way from memory, or in use, at a time.
STAGES = 3
# The other passes hold this many numbers in a tile, of at most this many features.
PASS_NUMBERS, MAX_PASS_FEATURES = 1024, 1024

# With fewer warps than the largest cards hold at once, rows are split until there are a few rounds of them.
FEW_WARPS, ENOUGH_WARPS = 2048, 8192
# They are also split so that no sum adds more terms than this one by one, which bounds its rounding.
MAX_CHAIN = 2048
# A segment takes this many rounds of its loop and rows for each feature, or storing its sums would dominate.
MIN_STEPS = 16


class Shape(NamedTuple):
    """How a kernel that sums rows is laid out."""

    in_lanes: bool
    constants: dict[str, int]  # the kernel's block sizes and launch options
    problems: int  # of a program
    step: int  # rows of a problem in one round of the loop
    chains: int  # separate sums that those rows go to


def padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


def max_features(capability: tuple[int, int]) -> int:
    return MAX_BLACKWELL_FEATURES if capability[0] in BLACKWELL_MAJORS else MAX_FEATURES


def for_moments(rows: int, features: int, targets: int) -> Shape:
    sums = (features + 1) * (features + 2) // 2 + targets * (features + 2)
    if sums <= MAX_LANE_SUMS and targets <= MAX_LANE_TARGETS:
        return _lanes(features, targets, next(group for most, group in LANE_GROUPS if rows <= most))
    sizes = for_solve(features, targets)
    step = TILES[sizes["P"]][0]
    return Shape(False, sizes | {"T": step, "STAGES": STAGES}, 1, step, 1)


@cache
def _lanes(features: int, targets: int, group: int) -> Shape:
    ahead = 4 if features + targets <= 6 else 2
    sizes = dict(D=features, K=targets, THREADS=LANE_THREADS, G=group, AHEAD=ahead, num_warps=LANE_THREADS // 32)
    return Shape(True, sizes, LANE_THREADS // group, group * ahead, group)


def for_solve(features: int, targets: int) -> dict[str, int]:
    width = max(16, padded(features))
    return dict(P=width, Q=1 if targets == 1 else MAX_TARGETS, num_warps=TILES[width][1])


def for_pass(rows: int, features: int) -> dict[str, int]:
    """A short problem gets a small tile and one warp."""
    width = max(4, padded(features))
    warps = 1 if rows * width < PASS_NUMBERS and width <= PASS_NUMBERS // 4 else 4
    return dict(P=width, T=PASS_NUMBERS // 4 * warps // width, num_warps=warps)


def split_rows(rows: int, features: int, warps: int, step: int, chains: int, most: int) -> tuple[int, int]:
    """(rows of a segment, segments), where one segment of each problem takes `warps` in all."""
    wanted = -(-rows // (MAX_CHAIN * chains))
    if warps < FEW_WARPS:
        wanted = max(wanted, min(ENOUGH_WARPS // warps, rows // (MIN_STEPS * max(step, features))))
    run = -(-rows // (max(1, min(wanted, most)) * step)) * step
    return run, -(-rows // run)


def has_kernel(problem: Problem, most_features: int) -> bool:
    fits = 0 < problem.features <= most_features and 0 < problem.targets <= MAX_TARGETS
    return fits and problem.rows > 0 and problem.count > 0
