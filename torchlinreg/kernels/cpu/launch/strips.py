"""Launch the kernels that multiply many targets."""

import torch
from torch import Tensor

from ...portable import matmul as portable
from ..simd.matmul import WIDTH
from ..simd.vector import LANES
from .schedule import new_doubles, run

# With fewer targets most lanes would be idle, and with less work the kernel is not worth compiling.
MIN_STRIP_TARGETS, MIN_STRIP_COST = 2 * LANES, 2**22
# A product's task has at most this many rows, whose sums stay in the cache.
BAND_ROWS = 512


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """On some processors torch's BLAS has half this speed."""
    if not _suits_strips(left, right, 1):
        return left @ right
    from ..strips import PANEL

    out = new_doubles(*left.shape[:2], right.shape[2])
    _run_strips("multiply_strip", left, dict(right=right, out=out), BAND_ROWS, PANEL + BAND_ROWS)
    return out


def held_out_errors(scores: Tensor, y: Tensor, coef: Tensor, filters: Tensor, gains: Tensor, slack: float) -> Tensor:
    ridges = filters.shape[1]
    if not _suits_strips(scores, coef, ridges):
        return portable.held_out_errors(scores, y, coef, filters, gains, slack)
    from ..strips import PANEL

    out = new_doubles(len(y), ridges, y.shape[2])
    arrays = dict(right=coef, out=out, y=y, filters=filters, gains=gains)
    if fewer := _fewer_filters(filters, slack):
        arrays["mix"], arrays["filters"] = fewer
    bases = arrays["filters"].shape[1]
    _run_strips(
        "sum_errors", scores, arrays, y.shape[1], 2 * coef.shape[1] + (2 + bases) * PANEL + ridges, ridges, bases
    )
    return out


def _fewer_filters(filters: Tensor, slack: float) -> tuple[Tensor, Tensor] | None:
    """(b, A, Q) and (b, Q, r) whose product is within `slack` of each filter, if that saves work.

    Ridges far below the squared singular values filter almost alike, and so do those far above.
    """
    _, ridges, rank = filters.shape
    by_ridge = filters.amax(2, keepdim=True)
    by_column = (filters / by_ridge).amax(1, keepdim=True)
    even = filters / by_ridge / by_column
    if not (even > 0).all():
        return None
    left, values, right = torch.linalg.svd(even, full_matrices=False)
    left, rest = left * values[:, None], even.clone()
    for bases in range(1, ridges * rank // (ridges + rank) + 1):  # mixing costs A Q a row, and saves (A - Q) r
        if (
            rest.baddbmm_(left[..., bases - 1 : bases], right[:, bases - 1 : bases], alpha=-1).abs() <= slack * even
        ).all():
            return left[..., :bases] * by_ridge, right[:, :bases] * by_column
    return None


def _suits_strips(left: Tensor, right: Tensor, repeats: int) -> bool:
    return right.shape[2] >= MIN_STRIP_TARGETS and left.numel() * right.shape[2] * repeats >= MIN_STRIP_COST


def _run_strips(
    name: str, left: Tensor, arrays: dict[str, Tensor], band_rows: int, work_lines: int, ridges: int = 0, bases: int = 1
) -> None:
    from ..strips import StripRecord

    (count, rows, inner), targets = left.shape, arrays["right"].shape[2]
    bands, arrays = -(-rows // band_rows), {field: array.contiguous() for field, array in arrays.items()}
    job = StripRecord(
        -(-targets // (WIDTH * LANES)), rows, inner, targets, *left.stride(), bands, band_rows, ridges, bases
    )
    for field, array in (arrays | dict(left=left)).items():
        setattr(job, field, array.data_ptr())
    run(
        f"strips.{name}",
        job,
        count * bands * job.strips,
        bases * rows * inner * WIDTH / bands,
        work_lines * WIDTH * LANES,
    )
