"""The labels of many classes become their positions in a table of the classes."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..inputs.containers import ArrayLike
from ..inputs.labels import encode_all, look_up
from ..inputs.origins import usable_rows
from ..problem import Problem
from ..runtime.devices import CPU
from ..runtime.transforms import to_numpy


def encode(y: ArrayLike, X: ArrayLike) -> tuple[np.ndarray, Tensor]:
    """All labels in `y`, sorted, and each row's position among them in float64: NaN for a missing one."""
    device = next((t.device for t in (y, X) if isinstance(t, Tensor)), CPU)
    labels, codes = encode_all("y", y, device)
    return labels, codes.double().masked_fill_(codes < 0, math.nan)


def to_classes(value: ArrayLike) -> np.ndarray:
    """The caller's `classes`, in their order."""
    labels, codes = encode_all("classes", value, CPU)
    if codes.ndim != 1 or not len(codes) or len(labels) != len(codes):
        raise ValueError(f"classes must list each class once, with none missing, as in [0, 1, 2]; got {value!r}")
    return _checked("classes", labels[codes.numpy()])


def classified(problem: Problem, labels: np.ndarray, classes: np.ndarray | None) -> tuple[Problem, np.ndarray]:
    """The problem, whose target comes from `encode`, with positions among the classes instead.

    By default the classes are the labels in the rows that are used. An absent row may hold any other.
    """
    codes = problem.y.nan_to_num(len(labels)).long()
    in_use = codes.where(usable_rows(problem, codes)[..., None], len(labels)).flatten()
    used = to_numpy(codes.new_zeros(len(labels) + 1, dtype=torch.bool).index_fill_(0, in_use, True))[:-1]
    if classes is None:
        classes, positions = _checked("y", labels[used]), used.cumsum() - 1
    elif ((positions := look_up(labels, classes))[used] < 0).any():
        raise ValueError(
            f"y holds the label {labels[used & (positions < 0)][:1].tolist()[0]!r}, which is not among the classes "
            f"{np.array2string(classes, separator=', ', threshold=10)}; fit with classes that include it, or give "
            "its rows weight 0"
        )
    table = torch.from_numpy(np.append(positions.clip(min=0), math.nan)).to(codes.device, non_blocking=True)
    return replace(problem, y=table[codes]), classes


def _checked(name: str, classes: np.ndarray) -> np.ndarray:
    """Numbers and text lose the dtype `object`, which pandas gives them."""
    if classes.dtype.kind == "O" and len({type(label) for label in classes}) == 1 and np.isscalar(classes[0]):
        classes = np.array(classes.tolist())
    if classes.dtype.kind == "f" and len(odd := classes[~np.isfinite(classes) | (classes != classes.round())]):
        raise ValueError(
            f"{name} holds the label {odd[0]:g}, but classes are whole numbers, text or categories; "
            "for a quantity use fit, or cut it into classes first"
        )
    return classes
