"""Triangles that are merged in a tree, so that rounding grows only with the logarithm of their number."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import work_space_of
from ...problem.tolerances import RANGE
from ...problem.triangle import Triangle
from .. import triangles

# At most this many triangles wait at each level.
MAX_FAN = 16


class Node(NamedTuple):
    """Its rows' weights are those in the triangle times exp(-age). So decay costs no rounding, and cannot underflow."""

    rows: Triangle
    age: Tensor | float = 0.0  # (b,)


# From the leaves up.
Levels = tuple[tuple[Node, ...], ...]


def with_leaf(tree: Levels, rows: Triangle, features: int) -> Levels:
    """A level that becomes full is merged into one triangle of the next."""
    levels, node = [*tree, ()], Node(rows)
    for height, level in enumerate(levels):
        levels[height] = level = (*level, node)
        if len(level) < max(2, min(MAX_FAN, work_space_of(rows.factor.device) // max(1, node.rows.factor.numel()))):
            break
        levels[height], node = (), _merged(level, features)
    return tuple(levels if levels[-1] else levels[:-1])


def aged(tree: Levels, age: float) -> Levels:
    return tuple(tuple(Node(node.rows, node.age + age) for node in level) for level in tree)


def total(tree: Levels, leaves: Sequence[Triangle], features: int) -> Triangle:
    """Of the tree and some more leaves. Weights that have all decayed out of range stop at its end."""
    rows, age = _merged([*map(Node, leaves), *(node for level in tree for node in level)], features)
    if not (isinstance(age, Tensor) or age):
        return rows
    root = (torch.zeros_like(rows.weight) - age / 2).exp()
    return triangles.scaled(rows, root.maximum((rows.weight.rsqrt() / RANGE**0.5).clamp(max=1.0)))


def _merged(nodes: Sequence[Node], features: int) -> Node:
    """Each problem's has the age of its youngest rows."""
    if all(isinstance(node.age, float) and node.age == nodes[-1].age for node in reversed(nodes)):
        return Node(triangles.merged([node.rows for node in nodes], features), nodes[0].age)
    ages = torch.stack(
        [torch.zeros_like(rows.weight).masked_fill_(rows.rows == 0, torch.inf) + age for rows, age in nodes]
    )
    youngest = ages.amin(0).nan_to_num_(posinf=0.0)
    parts = map(triangles.scaled, (node.rows for node in nodes), ((youngest - ages) / 2).exp_())
    return Node(triangles.merged(list(parts), features), youngest)
