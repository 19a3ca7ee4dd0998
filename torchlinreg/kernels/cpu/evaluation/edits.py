"""The stage that tells whether a model has been edited, by the rule of `problem.edits`."""

from functools import cache
from typing import Any

import torch
from numba.extending import register_jitable

from ....problem import formulas
from ..simd.stage import stage, variant_name
from ..simd.vector import doubles, singles

judge_level = register_jitable(formulas.judge_level)


@cache
def edit_check_for(dtype: torch.dtype, packed: int) -> Any:
    """`packed` is the number of features if each fit directly follows the last in all four tensors, and else 0.

    With such constant steps the compiler checks a fit in each lane.
    """
    numbers, item = singles if dtype is torch.float32 else doubles, dtype.itemsize

    def any_edited(
        coefs: int, centres: int, levels: int, intercepts: int,
        coef_step: int, centre_step: int, level_step: int, intercept_step: int,
        count: int, features: int, tolerance: float,
    ) -> bool:  # fmt: skip
        """It takes `count` fits. Addresses and steps are in bytes."""
        coef, centre, level, intercept = numbers(coefs), numbers(centres), numbers(levels), numbers(intercepts)
        steps = coef_step // item, centre_step // item, level_step // item, intercept_step // item
        if packed:
            steps, features = (packed, packed, 2, 1), packed
        edited = False
        for i in range(count):
            shown, base, offset = 1.0 * intercept[i * steps[3]], level[i * steps[2]], level[i * steps[2] + 1]
            at_centre = magnitude = 0.0
            for j in range(features):
                term = 1.0 * centre[i * steps[1] + j] * coef[i * steps[0] + j]
                at_centre, magnitude = at_centre + term, magnitude + abs(term)
            unanswered = (shown != shown) & (offset != offset)  # its predictions are NaN either way
            edited |= not (judge_level(shown, base, offset, at_centre, magnitude, tolerance) | unanswered)
        return edited

    return stage(any_edited, variant_name(dtype, packed), reorder=True)
