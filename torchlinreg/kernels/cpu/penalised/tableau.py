"""Solve with the triangle of the free columns, and add a column to it or take one away."""

import math

from ....problem.tolerances import EPS64
from ..simd.stage import stage
from ..simd.vector import LANES, Vectors, any_lane, doubles, integers, lane_numbers, magnitude, splat, sum_lanes, where
from .record import FACTS, FREE, GOAL, KINK, NORM, SIGN, USED, Fits, X


@stage
def find_pull(job: Fits, work: Vectors) -> None:
    """Solve R^T pull = the slopes of the lasso. The rest of `pull` is 0."""
    order, facts, pull = integers(work + job.order), doubles(work + job.facts), work + job.pull
    for v in range((integers(work)[USED] + LANES - 1) // LANES):
        pull[v] = splat(-0.0)
    for i in range(integers(work)[FREE]):
        column, fact, total = work + (job.tableau + order[i] * job.step), facts + order[i] * FACTS, splat(0.0)
        for v in range(i // LANES + 1):
            total += column[v] * pull[v]
        value = (fact[SIGN] * fact[KINK] - sum_lanes(total)) * (1.0 / doubles(column)[i])
        pull[i // LANES] = where(lane_numbers() == float(i % LANES), value, pull[i // LANES])


@stage
def back_substitute(job: Fits, work: Vectors) -> None:
    """Solve R goal = right, which it overwrites."""
    order, facts, right = integers(work + job.order), doubles(work + job.facts), work + job.right
    for i in range(integers(work)[FREE] - 1, -1, -1):
        column = work + (job.tableau + order[i] * job.step)
        facts[order[i] * FACTS + GOAL] = value = doubles(right)[i] * (1.0 / doubles(column)[i])
        for v in range((i + LANES - 1) // LANES):
            right[v] -= column[v] * value


@stage
def add_column(job: Fits, work: Vectors, place: int, pivot: float) -> None:
    """Free the held column `order[place]`, whose rows below the triangle have the norm `pivot`, by one reflection."""
    order, free, step = integers(work + job.order), integers(work)[FREE], job.step
    first, stop = free // LANES, (integers(work)[USED] + LANES - 1) // LANES
    chosen, tableau, mirror = order[place], work + job.tableau, work + job.right
    order[place], order[free], integers(work)[FREE] = order[free], chosen, free + 1
    column, fact = tableau + chosen * step, doubles(work + job.facts) + chosen * FACTS
    head, rows, least = doubles(column)[free], lane_numbers() - float(free % LANES), EPS64 * fact[NORM]
    below = magnitude(where(rows > 0.0, column[first], 0.0))
    for v in range(first + 1, stop):
        mirror[v], column[v], below = column[v], splat(-0.0), below + magnitude(column[v])
    is_ready = not any_lane(below != 0.0)  # as the next column of a triangular design is
    diagonal = head if is_ready else -math.copysign(pivot, head)
    mirror[first] = top = where(rows > 0.0, column[first], where(rows == 0.0, head - diagonal, 0.0))
    column[first] = where(rows < 0.0, column[first], where(rows == 0.0, diagonal if pivot > least else least, 0.0))
    if pivot > least and not is_ready:
        factor = 1.0 / (diagonal * (head - diagonal))
        for i in range(free + 1, job.features + 1):
            other = tableau + order[i] * step
            total = other[first] * top
            for v in range(first + 1, stop):
                total += other[v] * mirror[v]
            share = sum_lanes(total) * factor
            other[first] += top * share
            for v in range(first + 1, stop):
                other[v] += mirror[v] * share
    if fact[X] != 0.0:
        for v in range(first + 1):
            tableau[job.features * step + v] += column[v] * fact[X]


@stage
def remove_column(job: Fits, work: Vectors, place: int) -> None:
    """Hold the free column `order[place]` at its X. Givens rotations make those after it triangular again."""
    order, free, step = integers(work + job.order), integers(work)[FREE] - 1, job.step
    chosen, tableau = order[place], work + job.tableau
    x = doubles(work + job.facts)[chosen * FACTS + X]
    for v in range(place // LANES + 1 if x != 0.0 else 0):
        tableau[job.features * step + v] -= tableau[chosen * step + v] * x
    for i in range(place, free):
        order[i] = order[i + 1]
    order[free], integers(work)[FREE] = chosen, free
    for i in range(place, free):
        pair = doubles(tableau + order[i] * step) + i
        length = math.sqrt(pair[0] * pair[0] + pair[1] * pair[1])
        cosine, sine = pair[0] / length, pair[1] / length
        pair[0], pair[1] = length, 0.0
        for later in range(i + 1, job.features + 1):
            pair = doubles(tableau + order[later] * step) + i
            pair[0], pair[1] = cosine * pair[0] + sine * pair[1], cosine * pair[1] - sine * pair[0]
