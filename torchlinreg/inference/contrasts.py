"""A contrast as the caller holds it becomes a factor for each parameter."""

import torch
from torch import Tensor

from ..inputs.axes import Names, are_placeholders, keys
from ..inputs.containers import ArrayLike, to_tensor
from ..inputs.tables import axes_of, holds_containers


def to_contrast(contrast: ArrayLike, names: Names, intercept: bool) -> Tensor:
    """(P,) or (M, P), for the parameters of these names."""
    factors = _matched(contrast, names)
    if factors.ndim not in (1, 2) or factors.shape[-1] != len(names):
        raise ValueError(
            f"contrast has shape {tuple(factors.shape)}; pass ({len(names)},) or (M, {len(names)}), "
            f"with a factor for each parameter{', the intercept first' * intercept}"
        )
    if factors.requires_grad and torch.is_grad_enabled():
        raise ValueError("contrast requires grad, but a test cannot be differentiated; pass contrast.detach()")
    if not factors.isfinite().all():
        raise ValueError("contrast holds NaN or infinity; pass finite factors")
    return factors


def _matched(contrast: ArrayLike, names: Names) -> Tensor:
    if holds_containers(contrast):
        return to_tensor("contrast", [_matched(line, names).numpy(force=True) for line in contrast])
    if isinstance(contrast, dict):
        return _spread(list(contrast.values()), tuple(contrast), names)
    axes = axes_of("contrast", contrast) or ()
    labels = [axis.labels for axis in axes]
    if labels and labels[-1] is not None and not are_placeholders(keys(labels[-1]), keys(names)):
        return _spread(contrast, labels[-1], names)
    if len(labels) == 2 and labels[0] is not None and set(keys(labels[0])) == set(keys(names)):
        raise ValueError("contrast names the parameters along its rows, but each row is one test; transpose it")
    return to_tensor("contrast", contrast)


def _spread(values: ArrayLike, labels: Names, names: Names) -> Tensor:
    """The last axis of `values` has these labels. The other parameters get the factor 0."""
    given, known, values = keys(labels), keys(names), to_tensor("contrast", values)
    if unknown := [key for key in given if known.count(key) != 1 or given.count(key) != 1]:
        raise ValueError(f"contrast names {unknown}, but the parameters are {list(names)}; use each name once")
    if values.shape[-1] != len(given):
        raise ValueError("contrast has several factors for one name; pass a frame with a row for each test")
    factors = values.new_zeros(*values.shape[:-1], len(names))
    factors[..., [known.index(key) for key in given]] = values
    return factors
