"""What a summary keeps of its fits. Every tensor is float64, and has the batch and then the targets in front."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils import _pytree as pytree

from ..inputs.origins import Origin
from ..runtime.pages import on_huge_pages

Record = TypeVar("Record")


class Kind(NamedTuple):
    """What all the fits of a summary have in common."""

    cov: str
    intercept: bool
    family: str = "gaussian"
    penalised: bool = False  # whether they have a ridge
    has_likelihood: bool = True  # an older stored summary lacks it


class Estimates(NamedTuple):
    """With a = c @ root, a contrast c has the variance scale² (a^T meat a + |c @ influence|²).

    Variances are never stored in the caller's coordinates, where a contrast's would cancel. The rounding of X explains
    c's part in the null space if |c @ null| <= |a|. The fields from `root` to `blind` have size 1 for K where the
    targets share their rows.
    """

    params: Tensor  # (B, K, P), for the data less its `origin`
    scale: Tensor  # (B, K), like the next two
    df_resid: Tensor
    df_tests: Tensor
    meat: Tensor  # (B, K, P, P), or (B, K, 0, 0) for the identity
    root: Tensor  # (B, K, P, P)
    null: Tensor  # (B, K, P, D), or (B, K, P, 0) if there is no null space
    reach: Tensor  # (B, K, P, 1), the size of each parameter in the units of `null`
    blind: Tensor  # (B, K, P, P): u u^T over the rows of leverage 1, or (B, K, 0, 0) if there are none
    influence: Tensor  # (B, K, P, m), of the rows of a leverage just below 1, which would swamp the meat
    floor: Tensor  # (B, K): a robust variance below floor * scale² |a|² is rounding
    origin: Tensor  # (B, K, P), of large integers in y and then in X; (B, K, 0) if there are none


class Variation(NamedTuple):
    """How the variation of y divides between the fit and the residuals. `Goodness` follows from it.

    The vectors are in whitened coordinates, where the design has orthonormal columns.
    """

    norm: Tensor  # (B, K), of the weighted residuals
    noise: Tensor  # (B, K), the residual standard deviation that rounding alone may cause
    effects: Tensor  # (B, K, D), the slopes without their part along `level`
    level: Tensor  # (B, K or 1, D): the direction of the constant, or zeros. D is 0 if no design spans one.
    unused: Tensor  # (B, K or 1, D, D), the projector on the directions past the rank. D is 0 if no test needs it.
    influence: Tensor  # (B, K, D, m), as in `Estimates`
    total: Tensor  # (B, K, 1), the norm of y about its mean, under a ridge. Without one the last size is 0.
    log_terms: Tensor  # (B, K): the sum of the logarithms of the weights, or for another family the log-likelihood


class Goodness(NamedTuple):
    """How well the fit explains y. Each is (B, K)."""

    residual_std: Tensor
    r2: Tensor
    adj_r2: Tensor
    fvalue: Tensor
    df_model: Tensor  # the rank, less one if it holds the constant
    log_likelihood: Tensor


class Analysis(NamedTuple):
    """A stored summary has its `Goodness` in place of what that came from."""

    estimates: Estimates
    variation: Variation

    def targets_rejoined(self) -> "Analysis":
        """From that of `Problem.target_by_target`."""
        return each(lambda part: part.squeeze(self.estimates.scale.ndim - 1), self)

    def with_origin(self, origin: Origin) -> "Analysis":
        """Say what was subtracted from the data."""
        if origin.x is None and origin.y is None:
            return self
        both = torch.zeros_like(self.estimates.params)
        both[..., :1], both[..., 1:] = 0.0 if origin.y is None else origin.y.mT, 0.0 if origin.x is None else origin.x
        return self._replace(estimates=self.estimates._replace(origin=both))

    def with_log_terms(self, log_terms: Tensor) -> "Analysis":
        return self._replace(variation=self.variation._replace(log_terms=log_terms.expand_as(self.variation.norm)))


def each(function: Callable[[Tensor], Tensor], record: Record) -> Record:
    """Apply `function` to all the tensors of a record, or of a tuple of records."""
    return pytree.tree_map(function, record)


def collect(parts: Iterable[tuple[slice | Tensor, Record]], batch: tuple[int, ...]) -> Record:
    """One record for a batch, from those of its parts and their places in the flattened batch.

    Only one part is alive at a time. What only some parts have, such as a null space, is zero for the others.
    """
    count, whole = torch.Size(batch).numel(), []
    for place, part in parts:
        fields, structure = pytree.tree_flatten(part)
        if isinstance(place, slice) and len(fields[0]) == count:
            whole = fields
            continue
        whole = whole or [on_huge_pages(field.new_empty(count, *field.shape[1:])) for field in fields]
        for i, field in enumerate(fields):
            if field.shape[1:] != whole[i].shape[1:]:
                shape = tuple(map(max, field.shape[1:], whole[i].shape[1:]))
                whole[i], field = _grown(whole[i], shape), _grown(field, shape)
            whole[i][place] = field
    return pytree.tree_unflatten([field.reshape(*batch, *field.shape[1:]) for field in whole], structure)


def collect_targets(parts: Iterable[tuple[Tensor, Record]], axis: int, targets: int) -> Record:
    """The same from the records of some targets each, which lie along `axis`. What they shared is repeated for each."""

    def in_front(field: Tensor, count: int) -> Tensor:
        return field.movedim(axis, 0).unsqueeze(1).expand(count, *[-1] * field.ndim)

    whole = collect(((some, each(partial(in_front, count=len(some)), part)) for some, part in parts), (targets,))
    return each(lambda field: field.squeeze(1).movedim(0, axis), whole)


def _grown(field: Tensor, shape: tuple[int, ...]) -> Tensor:
    """(b, *shape). What the targets share is repeated for each, and the other axes are filled up with zeros."""
    if field.shape[1:] == shape:
        return field
    more = [side for size, wanted in zip(field.shape[:1:-1], shape[:0:-1], strict=True) for side in (0, wanted - size)]
    return pad(field, more).expand(-1, *shape).contiguous()
