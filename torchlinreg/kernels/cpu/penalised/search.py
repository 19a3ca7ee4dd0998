"""The steps of the search."""

import math

from ..simd.stage import stage
from ..simd.vector import LANES, Vectors, doubles, integers, lane_numbers, splat, sum_lanes, where
from .record import (
    DIRECTION,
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
    SCORE,
    SIGN,
    SIZE,
    UPPER,
    USED,
    WEAKEST,
    WEIGHT,
    Fits,
    X,
)  # fmt: skip
from .tableau import add_column, back_substitute, find_pull, remove_column


@stage
def move_to_goal(job: Fits, work: Vectors) -> bool:
    """Whether the free coefficients get there. If not, they go until one is at the end of its piece, and is held."""
    order, facts, free = integers(work + job.order), doubles(work + job.facts), integers(work)[FREE]
    target, pull, right = work + (job.tableau + job.features * job.step), work + job.pull, work + job.right
    if doubles(work)[MOST_LASSO] > 0.0:
        find_pull(job, work)
    for v in range((free + LANES - 1) // LANES):
        right[v] = target[v] - pull[v]
    back_substitute(job, work)
    near, share, leaving, last = doubles(work)[NOISE] * doubles(work)[SIZE], 2.0, -1, 0.0
    for i in range(free):
        fact = facts + order[i] * FACTS
        low = max(fact[LOWER], 0.0) if fact[SIGN] > 0.0 else fact[LOWER]
        high = min(fact[UPPER], 0.0) if fact[SIGN] < 0.0 else fact[UPPER]
        below, above = fact[GOAL] - low, high - fact[GOAL]
        if min(below, above) * fact[NORM] <= near:
            end = low if below < above else high
            own = (end - fact[X]) / (fact[GOAL] - fact[X]) if min(below, above) < 0.0 else 1.0
            if own < share:
                share, leaving, last = own, i, end
    for i in range(free):
        fact = facts + order[i] * FACTS
        if leaving < 0:
            fact[X] = fact[GOAL]
        else:
            x = min(max(fact[X] + share * (fact[GOAL] - fact[X]), fact[LOWER]), fact[UPPER])
            fact[X] = last if i == leaving else 0.0 if x * fact[SIGN] < 0.0 else x
    if leaving >= 0:
        remove_column(job, work, leaving)
    return leaving < 0


@stage
def pivot_of(job: Fits, work: Vectors, chosen: int) -> float:
    """The norm of a held column below the triangle. The row for its ridge comes into use now."""
    state, fact = integers(work), doubles(work + job.facts) + chosen * FACTS
    column, free = work + (job.tableau + chosen * job.step), state[FREE]
    if fact[ROOT] != 0.0:
        doubles(column)[state[USED]] = fact[ROOT]
        doubles(work + (job.tableau + job.features * job.step))[state[USED]] = -fact[ROOT] * fact[X]
        state[USED], fact[ROOT] = state[USED] + 1, 0.0
    if free == state[USED]:
        return -1.0
    top = where(lane_numbers() >= float(free % LANES), column[free // LANES], 0.0)
    total = top * top
    for v in range(free // LANES + 1, (state[USED] + LANES - 1) // LANES):
        total += column[v] * column[v]
    return math.sqrt(sum_lanes(total))


@stage
def is_worthwhile(job: Fits, work: Vectors, chosen: int, pivot: float, gain: float) -> bool:
    """Whether a column is independent of the free ones under the rank rule, or gains without that."""
    state, order, facts = doubles(work), integers(work + job.order), doubles(work + job.facts)
    blur, free = facts[chosen * FACTS + SCALE], integers(work)[FREE]
    # After only clear pivots, no combination of the free columns is large enough to blur this one.
    clear = pivot / blur * state[WEAKEST]
    if not clear * clear > job.cutoff:
        for v in range((free + LANES - 1) // LANES):
            work[job.right + v] = work[job.tableau + chosen * job.step + v]
        back_substitute(job, work)
        for i in range(free):
            blur += abs(facts[order[i] * FACTS + GOAL]) * facts[order[i] * FACTS + SCALE]
        if not (pivot > job.cutoff * blur or gain > (2 * pivot + state[NOISE] * blur) * state[DISTANCE]):
            return False
    state[WEAKEST] = min(state[WEAKEST], pivot / facts[chosen * FACTS + SCALE])
    return True


@stage
def score_columns(job: Fits, work: Vectors) -> None:
    order, facts, free = integers(work + job.order), doubles(work + job.facts), integers(work)[FREE]
    target, residual = work + (job.tableau + job.features * job.step), work + job.right
    first = 0 if doubles(work)[MOST_LASSO] > 0.0 else free // LANES
    stop, total = (integers(work)[USED] + LANES - 1) // LANES, splat(0.0)
    for v in range(first, stop):
        residual[v] = part = where(lane_numbers() < float(free - v * LANES), work[job.pull + v], target[v])
        total += part * part
    doubles(work)[DISTANCE] = math.sqrt(sum_lanes(total))
    for i in range(free, job.features):
        column, fact, total = work + (job.tableau + order[i] * job.step), facts + order[i] * FACTS, splat(0.0)
        for v in range(first, stop):
            total += column[v] * residual[v]
        x, kink = fact[X], fact[KINK]
        descent = sum_lanes(total) - fact[ROOT] * fact[ROOT] * x
        rising = descent - (kink if x >= 0.0 else -kink) if x < fact[UPPER] else 0.0
        falling = -descent - (kink if x <= 0.0 else -kink) if x > fact[LOWER] else 0.0
        fact[SCORE], fact[DIRECTION] = max(rising, falling) * fact[PER_NORM], rising - falling


@stage
def free_best(job: Fits, work: Vectors) -> bool:
    """Free the column of the highest score that is above the noise and worthwhile, if there is one."""
    state, order, facts = doubles(work), integers(work + job.order), doubles(work + job.facts)
    integers(work)[REFUSED] = 0
    while True:
        score, place = state[NOISE] * state[DISTANCE], -1
        for i in range(integers(work)[FREE], job.features):
            own = facts[order[i] * FACTS + SCORE]
            place, score = i if own > score else place, own if own > score else score
        if place < 0:
            return False
        fact, pivot = facts + order[place] * FACTS, pivot_of(job, work, order[place])
        fact[SCORE], gain = 0.0, score * fact[NORM]
        if pivot >= 0.0 and gain > state[NOISE] * (fact[NORM] * state[DISTANCE] + pivot * state[SIZE]):
            if is_worthwhile(job, work, order[place], pivot, gain):
                sign = math.copysign(1.0, fact[X] if fact[X] != 0.0 else fact[DIRECTION])
                fact[SIGN] = sign if fact[WEIGHT] * state[MOST_LASSO] > 0.0 else 0.0
                add_column(job, work, place, pivot)
                return True
            integers(work)[REFUSED] += 1


@stage
def search(job: Fits, work: Vectors) -> None:
    """From the coefficients as they are to the minimiser."""
    doubles(work)[NOISE], left = job.noise, job.patience * job.round_steps
    while True:
        left -= 1
        if left == 0:
            doubles(work)[NOISE], left = 2 * doubles(work)[NOISE], job.round_steps
        if integers(work)[FREE] == 0 or move_to_goal(job, work):
            score_columns(job, work)
            if not free_best(job, work):
                return
