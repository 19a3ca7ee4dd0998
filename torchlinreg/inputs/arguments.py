"""The caller's arguments, checked and lined up as a `Problem`. The data itself is not read."""

import inspect
import math
import numbers
import traceback
import warnings

import numpy as np
import torch
from torch import Tensor

from ..problem import Omit, Problem
from ..problem.penalty import Penalty
from ..problem.tolerances import DOUBLE_CUTOFF, EPS64, SINGLE_CUTOFF
from ..runtime.devices import CPU, is_gpu
from ..runtime.host import lacks_float64
from ..runtime.transforms import can_read, refuse_tracing
from . import columns
from .alignment import match_ridge
from .axes import NO_AXES, Axes
from .containers import HALF_OR_SINGLE, ArrayLike, to_tensor

NAN_POLICIES = ("raise", "omit", "propagate")


def to_problem(
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike = None,
    ridge: ArrayLike = 0.0,
    intercept: bool = True,
    nan_policy: str = "raise",
    rcond: float | None = None,
    device: torch.device | str | None = None,
    many_targets: bool | None = None,
    axes: Axes = NO_AXES,
    home: torch.device | None = None,
) -> tuple[Problem, bool]:
    """The problem, and whether `y` has an axis of targets (a model knows that beforehand).

    Labelled data has been through `alignment.align`, which found the `axes` that a labelled ridge is matched with.
    If X is no tensor, it goes to `home`, or without one joins the tensors among the others.
    """
    check_choice("nan_policy", nan_policy, NAN_POLICIES)
    if not isinstance(intercept, (bool, np.bool_)):
        raise TypeError(f"intercept must be True or False, got {intercept!r}")
    given = X, y
    X, y, weights = to_tensors(X, y, weights, None if isinstance(X, Tensor) else home)
    home = _home(X, y, weights)
    X, y = to_design(X, home), to_tensor("y", y, home)
    x_shape, y_shape = X.shape, y.shape
    rows, features = x_shape[-2], x_shape[-1]
    if many_targets is None:
        many_targets = len(y_shape) >= len(x_shape)
    if len(y_shape) <= many_targets or y_shape[-1 - many_targets] != rows:
        raise ValueError(
            f"y has shape {tuple(y_shape)}, but X {tuple(x_shape)} has {rows} rows; pass y as "
            "(..., N), with fewer dimensions than X, or as (..., N, K), with at least as many"
        )
    if not many_targets:
        y = y.unsqueeze(-1)
    targets = y_shape[-1] if many_targets else 1
    batch: tuple[int, ...] = tuple(x_shape)[:-2]
    if weights is not None:
        weights = _to_weights(weights, rows, home)
    if weights is not None or tuple(y_shape)[: -1 - many_targets] != batch:
        batch = broadcast_batches(X=X, y=y, weights=weights)
        X, y = with_batch_dims(X, batch), with_batch_dims(y, batch)
        weights = None if weights is None else with_batch_dims(weights, batch)
    if type(ridge) is not float or not 0 <= ridge < math.inf:
        ridge = to_strength("ridge", ridge, batch, targets if many_targets else None, home, axes)
        if isinstance(ridge, Tensor):
            batch = broadcast_batches(X=X, y=y, weights=weights, ridge=ridge)

    single = X.dtype in HALF_OR_SINGLE
    dtype = torch.float32 if single and y.dtype is not torch.float64 else torch.float64
    cutoff = (SINGLE_CUTOFF if single else DOUBLE_CUTOFF) if rcond is None else _to_cutoff(rcond)
    omit = Omit.IN_X_OR_Y if nan_policy == "omit" else Omit.NOWHERE
    problem = Problem(
        X, y, weights, Penalty(ridge), batch, rows, features, targets,
        bool(intercept), omit, cutoff, dtype, home if device is None else _to_device(device),
        dtype is torch.float64,
    )  # fmt: skip
    if given[0] is not X or not isinstance(given[1], Tensor):
        describe_columns(problem, *given, keeps_cutoff=rcond is not None)
    return problem, many_targets


def describe_columns(problem: Problem, X: ArrayLike, y: ArrayLike, keeps_cutoff: bool) -> None:
    """Tell `problem` what the dtypes of its frames say."""
    coarse, in_x = columns.describe("X", X, problem.X)
    problem.integers = in_x, columns.describe("y", y, problem.y)[1]
    if coarse and not keeps_cutoff:
        problem.coarse, problem.cutoff = coarse, SINGLE_CUTOFF


def to_tensors(
    X: ArrayLike, y: ArrayLike, weights: ArrayLike, device: torch.device | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """What is not a tensor yet joins those that are, or goes to `device`. Tensors pass unchecked."""
    if isinstance(X, Tensor) and isinstance(y, Tensor) and (weights is None or isinstance(weights, Tensor)):
        return X, y, weights
    device = device or _home(X, y, weights)
    return (
        to_tensor("X", X, device),
        to_tensor("y", y, device),
        None if weights is None else to_tensor("weights", weights, device),
    )


def to_design(X: ArrayLike, device: torch.device) -> Tensor:
    X = to_tensor("X", X, device)
    if X.ndim < 2:
        raise ValueError(
            f"X has shape {tuple(X.shape)}, but must be (..., rows, features); "
            "for a single feature pass X[..., None], and for a single row X[None]"
        )
    return X


def check_choice(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}")


def check_ridge(ridge: Tensor, name: str = "ridge") -> None:
    valid = (ridge >= 0) & (ridge < math.inf)
    if not valid.all():
        raise ValueError(f"{name} must be finite and at least 0, got {ridge[~valid][0].item()}")


def warn_if_feature_axis_is_missing(problem: Problem) -> None:
    """Signals of shape (B, N) in both X and y read as one wide problem with N targets."""
    is_penalised = problem.penalty.has_ridge or problem.penalty.lasso is not None
    if problem.rows <= problem.features and problem.X.shape == problem.y.shape and not is_penalised:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
        own_frames = next(i for i, module in enumerate(modules) if not module.startswith("torchlinreg."))
        warnings.warn(
            f"X and y have the same shape {tuple(problem.X.shape)}, which means "
            f"{problem.features} features and targets, but only {problem.rows} rows. "
            "For one single-feature fit along each last axis, pass X[..., None].",
            stacklevel=1 + own_frames,
        )


def broadcast_batches(**matrices: Tensor | None) -> tuple[int, ...]:
    """The common batch shape of (B, m, n) tensors, which have no batch dimensions or all."""
    shapes = {name: tuple(t.shape)[:-2] for name, t in matrices.items() if t is not None}
    batch: tuple[int, ...] = ()
    for shape in shapes.values():
        if not batch or not shape or shape == batch:
            batch = batch or shape
            continue
        pairs = list(zip(batch, shape, strict=False))
        if len(shape) != len(batch) or any(a != b and 1 not in (a, b) for a, b in pairs):
            listed = ", ".join(f"{name} has {shape}" for name, shape in shapes.items())
            raise ValueError(
                f"the batch dimensions do not match: {listed}; give each argument none or all "
                "of them, with size 1 where it is shared, as in X[None]"
            )
        batch = tuple(b if a == 1 else a for a, b in pairs)
    return batch


def with_batch_dims(matrix: Tensor, batch: tuple[int, ...]) -> Tensor:
    return matrix[(None,) * len(batch)] if batch and matrix.ndim == 2 else matrix


def _home(X: ArrayLike, y: ArrayLike, weights: ArrayLike) -> torch.device:
    """The device of the tensors among the arguments."""
    home = None
    for name, value in ("X", X), ("y", y), ("weights", weights):
        if isinstance(value, Tensor):
            if home is None:
                home = value.device
            elif value.device != home:
                raise ValueError(f'{name} is on {value.device}, but the other data on {home}; pass {name}.to("{home}")')
    return CPU if home is None else home


def _to_weights(value: ArrayLike, rows: int, device: torch.device) -> Tensor:
    weights = to_tensor("weights", value, device)
    if weights.ndim == 0 or weights.shape[-1] != rows:
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, but X has {rows} rows; "
            f"pass one weight for each row, as (..., {rows})"
        )
    return weights.unsqueeze(-1)


def to_strength(
    name: str, value: ArrayLike, batch: tuple[int, ...], targets: int | None, device: torch.device, axes: Axes
) -> Tensor | float:
    """A ridge, or an argument that is shaped like one: a number, (B, 1, 1) or (B, 1, K)."""
    if isinstance(value, int | float) and 0 <= value < math.inf:
        return float(value)
    strength = to_float64(name, match_ridge(value, axes, len(batch)), device)
    # The operator checks a traced one. One on a GPU spoils its problem if it is bad, and the ladder then names it.
    if can_read(strength) and not (is_gpu(strength.device) and is_gpu(device)):
        check_ridge(strength, name)
    strength = strength.to(device, non_blocking=is_gpu(device))
    if strength.ndim == 0:
        return strength.reshape([1] * (len(batch) + 2))
    if strength.ndim == len(batch):
        return strength[..., None, None]
    if targets is not None and strength.ndim == len(batch) + 1 and strength.shape[-1] in (1, targets):
        return strength.unsqueeze(-2)
    allowed = ["a number"] + [f"one for each problem, {batch}"] * bool(batch)
    allowed += [f"one for each target, {(*batch, targets)}"] * (targets is not None)
    raise ValueError(
        f"{name} has shape {tuple(strength.shape)}; pass {', or '.join(allowed)}. "
        f"To try several {name}s on the same data, pass X[None] and y[None]"
    )


def to_float64(name: str, value: ArrayLike, device: torch.device) -> Tensor:
    """A term of a penalty for data on `device`, still on its own device."""
    if torch.compiler.is_dynamo_compiling() and type(value) is np.ndarray:  # so it sees a NumPy number too
        value = torch.as_tensor(value)
    tensor = to_tensor(name, value).double()
    if tensor.is_meta and device.type != "meta":
        refuse_tracing("a fit of real data", tensor)
    return tensor


def _to_cutoff(rcond: object) -> float:
    if not isinstance(rcond, numbers.Real) or not 0 <= float(rcond) < 1:
        raise ValueError(f"rcond must be None or a number in [0, 1), got {rcond!r}")
    return max(float(rcond), EPS64)  # float64 arithmetic resolves nothing finer


def _to_device(device: torch.device | str) -> torch.device:
    try:
        found = torch.empty(0, device=device).device
        return CPU if lacks_float64(found) else torch.empty(0, dtype=torch.float64, device=found).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(f"device {device!r} cannot compute in float64 here ({error}); pass None or 'cpu'") from error
