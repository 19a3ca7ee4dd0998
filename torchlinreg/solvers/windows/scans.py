"""Running merges along the second dimension of `Triangle`s, in a logarithmic number of steps.

Nothing is ever taken out of a triangle, so a row that has left a window leaves no trace in it.
"""

import torch
from torch import Tensor

from ...problem.triangle import Triangle
from ..triangles import concatenate, each, join, pick


def prefixes(items: Triangle) -> Triangle:
    """Entry i merges the items up to i. It takes two merges an item."""
    length = items.weight.shape[1]
    if length < 2:
        return items
    odd = prefixes(join(run(items, 0, length - 1, 2), run(items, 1, length, 2)))
    even = join(run(odd, 0, (length - 1) // 2), run(items, 2, length, 2))

    def interleave(own: Tensor, odd: Tensor, even: Tensor) -> Tensor:
        result = own.clone()
        result[:, 1::2], result[:, 2::2] = odd, even
        return result

    return each(interleave, items, odd, even)


def suffixes(items: Triangle) -> Triangle:
    """Entry i merges the items from i on."""
    return _reversed(prefixes(_reversed(items)))


def sliding(items: Triangle, width: int) -> Triangle:
    """Entry i merges the `width` items that end at i: a suffix of one run of that width and a prefix of the next."""
    count, length = items.weight.shape
    if width >= length:
        return prefixes(items)
    if width < 2:
        return items if width else padded(run(items, 0, 0), length, 0)
    runs = each(lambda field: field.unflatten(1, (-1, width)).flatten(0, 1), padded(items, 0, -length % width))
    ends, starts = (
        each(lambda field: field.unflatten(0, (count, -1)).flatten(1, 2)[:, :length], part)
        for part in (prefixes(runs), padded(suffixes(run(runs, 1, width)), 0, 1))
    )
    return concatenate([run(ends, 0, width), join(run(starts, 0, length - width), run(ends, width, length))], 1)


def run(items: Triangle, start: int, stop: int, step: int = 1) -> Triangle:
    return pick(items, (slice(None), slice(start, stop, step)))


def padded(items: Triangle, before: int, after: int) -> Triangle:
    """With triangles of no rows at either end."""

    def pad(field: Tensor) -> Tensor:
        zeros = (field.new_zeros(len(field), size, *field.shape[2:]) for size in (before, after))
        return torch.cat([next(zeros), field, next(zeros)], 1)

    return each(pad, items)


def _reversed(items: Triangle) -> Triangle:
    return each(lambda field: field.flip(1), items)
