"""The kernel: set up each fit, search along its path, and write the answers."""

import math

from numba.extending import register_jitable

from ..simd.stage import stage
from ..simd.vector import LANES, Vectors, doubles, integers, largest_lane, power_of_two, splat, sum_lanes
from .record import (
    BACK,
    DIAGONAL,
    DISTANCE,
    FACTS,
    FREE,
    GOAL,
    KINK,
    LOWER,
    MOST_LASSO,
    NOISE,
    NORM,
    PER_NORM,
    REFUSED,
    ROOT,
    SCALE,
    SIGN,
    SIZE,
    UNIT,
    UPPER,
    USED,
    WEAKEST,
    WEIGHT,
    Y_UNIT,
    Array,
    Fits,
    X,
)  # fmt: skip
from .search import is_worthwhile, pivot_of, search
from .tableau import add_column, back_substitute, remove_column


@register_jitable
def entry(array: Array, i: int, j: int, k: int) -> float:
    return doubles(array.address)[i * array.first + j * array.second + k * array.third]


@stage
def load_design(job: Fits, work: Vectors, design: int, fit: int) -> None:
    """Into `original`, with each column multiplied by a power of two that brings it near 1."""
    width, source = (job.rows + LANES - 1) // LANES, doubles(job.design.address) + design * job.design.first
    down, across, least = job.design.second, job.design.third, 1.0 if job.rows == job.features else 0.0
    for j in range(job.features):
        column, fact = work + (job.original + j * width), doubles(work + job.facts) + j * FACTS
        column[width - 1] = splat(-0.0)
        largest = root = math.sqrt(entry(job.ridges, design, fit, j)) if job.ridges.address else 0.0
        for i in range(job.rows):
            doubles(column)[i] = value = source[i * down + j * across]
            largest, least = max(largest, abs(value)), 0.0 if i > j and value != 0.0 else least
        fact[UNIT], fact[GOAL] = largest, root
    for j in range(job.features):
        column, fact, total = work + (job.original + j * width), doubles(work + job.facts) + j * FACTS, splat(0.0)
        power = largest_lane(power_of_two(splat(fact[UNIT])))
        unit = 1.0 / power if power > 0.0 else 1.0
        for v in range(width):
            column[v] = part = column[v] * unit
            total += part * part
        root, floor = fact[GOAL] * unit, entry(job.floors, design, 0, j) * unit
        squares = sum_lanes(total) + root * root
        norm = math.sqrt(squares)
        fact[UNIT], fact[ROOT], fact[NORM], fact[PER_NORM] = unit, root, norm, 1.0 / norm if norm > 0.0 else 0.0
        fact[SCALE] = math.sqrt(squares + floor * floor) if floor != 0.0 else norm
        if least > 0.0:
            least = min(least, abs(doubles(column)[j]) / fact[SCALE]) if norm > 0.0 and root == 0.0 else 0.0
    doubles(work)[DIAGONAL] = least


@stage
def begin(job: Fits, work: Vectors, design: int, fit: int) -> bool:
    """Hold all coefficients at their allowed values nearest 0. Returns whether the data is finite."""
    order, facts, step = integers(work + job.order), doubles(work + job.facts), job.step
    width, tableau, target = (
        (job.rows + LANES - 1) // LANES,
        work + job.tableau,
        work + (job.tableau + job.features * step),
    )
    for v in range(step):
        target[v] = work[job.pull + v] = splat(-0.0)
    reach, source = 0.0, doubles(job.targets.address) + (design * job.targets.first + fit * job.targets.second)
    for i in range(job.rows):
        doubles(target)[i] = value = source[i * job.targets.third]
        reach = max(reach, abs(value))
    spoilt, largest = 0.0, reach
    for j in range(job.features):
        fact, original, column = facts + j * FACTS, work + (job.original + j * width), tableau + j * step
        for v in range(step):
            column[v] = original[v] if v < width else splat(-0.0)
        fact[LOWER], fact[UPPER] = entry(job.lower, design, fit, j), entry(job.upper, design, fit, j)
        order[j], fact[X], spoilt = j, min(max(0.0, fact[LOWER]), fact[UPPER]), spoilt + fact[NORM] * 0.0
        if fact[X] != 0.0:
            largest = max(largest, abs(fact[X] / fact[UNIT]) * fact[NORM])
            for v in range(width):
                target[v] -= column[v] * (fact[X] / fact[UNIT])
    power, total = largest_lane(power_of_two(splat(largest))), splat(0.0)
    power = power if power > 0.0 else 1.0
    for v in range(width):
        target[v] = part = target[v] * (1.0 / power)
        total += part * part
    for j in range(job.features):
        fact = facts + j * FACTS
        fact[BACK], forth = power * fact[UNIT], 1.0 / (power * fact[UNIT])
        fact[X], fact[LOWER], fact[UPPER] = fact[X] * forth, fact[LOWER] * forth, fact[UPPER] * forth
        fact[WEIGHT] = entry(job.weights, design, fit, j) * fact[UNIT]
    state, size, most = doubles(work), math.sqrt(sum_lanes(total)), 0.0
    for stage_of_path in range(job.length):
        most = max(most, entry(job.lassos, design, fit, stage_of_path))
    order[job.features], integers(work)[FREE] = job.features, 0
    integers(work)[USED] = job.rows + (job.rows < job.features)
    state[SIZE], state[MOST_LASSO], state[WEAKEST], state[NOISE] = max(size, largest / power), most, 1.0, job.noise
    state[DISTANCE], state[Y_UNIT] = 0.0, 1.0 / power
    return (spoilt + size * 0.0) == 0.0


@stage
def free_start(job: Fits, work: Vectors, design: int, fit: int) -> None:
    """Free the coefficients that start inside a piece, unless their columns depend on each other."""
    order, facts = integers(work + job.order), doubles(work + job.facts)
    for place in range(job.features):
        fact = facts + order[place] * FACTS
        x, has_kink = (
            entry(job.start, design, fit, order[place]) / fact[BACK],
            fact[WEIGHT] * doubles(work)[MOST_LASSO] > 0.0,
        )
        if fact[LOWER] < x < fact[UPPER] and (x != 0.0 or not has_kink):
            pivot = pivot_of(job, work, order[place])
            if pivot > 0.0 and is_worthwhile(job, work, order[place], pivot, 0.0):
                add_column(job, work, place, pivot)
                fact[X], fact[SIGN] = x, math.copysign(1.0, x) if has_kink else 0.0


@stage
def free_most(job: Fits, work: Vectors) -> bool:
    """Free the coefficients that lie within their bounds in the plain fit, if those are most. Returns whether they are.

    A triangular design is the tableau with all columns free, and it is then quicker to take a few of them away.
    """
    state, facts, tableau = doubles(work), doubles(work + job.facts), work + job.tableau
    target, width = tableau + job.features * job.step, (job.rows + LANES - 1) // LANES
    square = state[DIAGONAL] * state[DIAGONAL]
    if state[MOST_LASSO] > 0.0 or not square * square > job.cutoff:  # as in `is_worthwhile`
        return False
    for v in range(width):
        work[job.right + v] = target[v]
    integers(work)[FREE], inside = job.features, 0
    back_substitute(job, work)
    for j in range(job.features):
        fact = facts + j * FACTS
        inside += (fact[LOWER] < fact[X] + fact[GOAL]) & (fact[X] + fact[GOAL] < fact[UPPER])
    if 2 * inside <= job.features:
        integers(work)[FREE] = 0
        return False
    for j in range(job.features):
        fact = facts + j * FACTS
        for v in range(width if fact[X] != 0.0 else 0):
            target[v] += tableau[j * job.step + v] * fact[X]
        fact[X], fact[SIGN] = min(max(fact[X] + fact[GOAL], fact[LOWER]), fact[UPPER]), 0.0
    for j in range(job.features - 1, -1, -1):
        if not facts[j * FACTS + LOWER] < facts[j * FACTS + X] < facts[j * FACTS + UPPER]:
            remove_column(job, work, j)
    state[WEAKEST] = state[DIAGONAL]
    return True


@stage
def minimise(job: Fits, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive fits."""
    facts, features, first = doubles(work + job.facts), job.features, task * job.task_size
    design, fit = divmod(first, job.each)
    for number in range(first, min(first + job.task_size, job.count)):
        if number == first or fit == 0 or job.ridges.address:
            load_design(job, work, design, fit)
        is_finite = begin(job, work, design, fit)
        if is_finite and not free_most(job, work):
            free_start(job, work, design, fit)
        for along in range(job.length):
            lasso, place = entry(job.lassos, design, fit, along) * doubles(work)[Y_UNIT], number * job.length + along
            for j in range(features):
                kink = facts[j * FACTS + WEIGHT] * lasso
                facts[j * FACTS + KINK] = min(kink, job.huge) if kink > 0.0 else 0.0
            integers(work)[REFUSED] = 0
            if is_finite:
                search(job, work)
            for j in range(features):
                x = facts[j * FACTS + X] * facts[j * FACTS + BACK]
                doubles(job.coef)[place * features + j] = x if is_finite else math.nan
            integers(job.ranks)[place], integers(job.refused)[place] = integers(work)[FREE], integers(work)[REFUSED]
        design, fit = (design + 1, 0) if fit + 1 == job.each else (design, fit + 1)
