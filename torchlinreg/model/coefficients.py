"""The numbers of a model: the `coef` and `intercept` that it shows, and the hidden ones that keep their digits."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ..inputs.alignment import match_values
from ..inputs.axes import UNLABELLED, Axes, Names, batch_roles
from ..inputs.containers import ArrayLike, to_tensor
from ..problem import edits
from ..problem.solution import Predictor, Solution
from ..runtime.host import lacks_float64
from ..runtime.transforms import in_memory, is_lazy, is_transformed, needs_derivative, to_numpy
from .storage import Storable

_PLAIN_TYPES = Tensor, torch.nn.Parameter


class Coefficients(Storable):
    """All of a `LinearModel` that needs no data."""

    # See `Solution` for the three private ones.
    _TENSORS: ClassVar[tuple[str, ...]] = ("coef", "intercept", "_centre", "_level", "_counts")
    # The `coef` of a differentiable fit and a copy of its `intercept`, for `edits.as_shown`.
    _fitted: tuple[Tensor, Tensor] | None = None

    def __init__(self, solution: Solution, many_targets: bool, axes: Axes) -> None:
        coef, intercept, self._centre, self._level, self._counts = solution
        if many_targets:
            coef = coef.mT
        else:
            coef, intercept = coef.squeeze(-2), intercept.squeeze(-1)
        self._coef, self._intercept, self._axes = coef, intercept, axes
        if needs_derivative(self._level) or is_transformed():
            self._fitted = coef, intercept.clone()

    @property
    def coef(self) -> Tensor:
        """(B, D) or (B, D, K)."""
        return self._coef

    @coef.setter
    def coef(self, value: ArrayLike) -> None:
        self._coef = self._assigned("coef", value, "feature")

    @property
    def intercept(self) -> Tensor:
        """(B,) or (B, K); zeros for a fit without one."""
        return self._intercept

    @intercept.setter
    def intercept(self, value: ArrayLike) -> None:
        self._intercept = self._assigned("intercept", value)

    @property
    def feature_names(self) -> Names | None:
        """The names of the columns of `X`, if it had any."""
        return self._axes.feature.labels

    @property
    def target_names(self) -> Names | None:
        """The names of the K columns of `y`, if it had any."""
        return self._axes.target.labels

    @property
    def batch_shape(self) -> torch.Size:
        return self._level.shape[:-2]

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The model on another device or in another floating dtype, as `Tensor.to` takes them."""
        like = self.coef.new_empty(0).to(*args, **kwargs)
        if like.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"a model's dtype must be float32 or float64, got {like.dtype}")
        if like.dtype != self.coef.dtype and lacks_float64(self._device):
            return self.cpu().to(like)
        moved = self._map(lambda t: t.to(like.device, like.dtype if t.is_floating_point() else None))
        if like.dtype != self.coef.dtype:
            predictor, intercept = edits.in_dtype(self._predictor(), self._by_target(self.intercept), like.dtype)
            moved._centre, moved._level = predictor.centre.to(like), predictor.level.to(like)
            moved.intercept = self._like_y(intercept).to(like)
            moved._fitted = moved._fitted and (moved.coef, moved.intercept.clone())
        return moved

    def cpu(self) -> Self:
        """`to("cpu")`."""
        return self.to("cpu")

    def cuda(self, device: torch.device | str | int | None = None) -> Self:
        """The model on a GPU, by default the current one."""
        return self.to("cuda" if device is None else device)

    def to_frame(self) -> Any:
        """A DataFrame with a row for each fit, and columns for the intercept and the features.

        With K targets the columns are (target, term). The rows have the labels of the batch, or else its positions.
        """
        import pandas

        coef, count = self._stored_predictor().coef, self.batch_shape.numel()
        table = torch.cat([self._by_target(self.intercept)[..., None], coef], -1).flatten(-2)
        columns = pandas.Index(
            ["intercept", *(self.feature_names or (f"x{j}" for j in range(coef.shape[-1])))], tupleize_cols=False
        )
        if self._many_targets:
            targets = pandas.Index(self.target_names or range(coef.shape[-2]), tupleize_cols=False)
            columns = pandas.MultiIndex.from_product([targets, columns], names=["target", "term"])
        return pandas.DataFrame(to_numpy(table.reshape(count, len(columns))), self._frame_index(), columns)

    def _frame_index(self) -> Any:
        """A pandas index of the fits, with a level for each batch dimension."""
        import pandas

        labelled, levels = self._fit_axes().by_role(), []
        for role, size in zip(batch_roles(len(self.batch_shape)), self.batch_shape, strict=True):
            dim, labels = labelled.get(role, UNLABELLED)
            level = pandas.RangeIndex(size) if labels is None else labels
            level = level if isinstance(level, pandas.Index) else pandas.Index(level, tupleize_cols=False)
            levels.append(level if dim is None or level.nlevels > 1 else level.rename(dim))
        if len(levels) < 2:
            return levels[0] if levels else pandas.RangeIndex(1)
        return pandas.MultiIndex.from_product([level.to_flat_index() for level in levels])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if state["format_version"] == 1 and self.coef.dtype is torch.float64:
            # A model that `to` had widened from float32 kept its rounded intercept, which would now pass for an edit.
            wide = Coefficients._from_leaves(self._leaves()[: len(Coefficients._TENSORS)], (self._axes,))
            narrow = wide._map(lambda t: t.float() if t.is_floating_point() else t)
            if all(((a == b) | a.isnan()).all() for a, b in zip(wide._leaves(), narrow._leaves(), strict=True)):
                self.intercept = narrow.to(torch.float64).intercept

    @property
    def _device(self) -> torch.device:
        return self._coef.device

    def _on(self, device: torch.device) -> Self:
        return self if self._coef.dtype is torch.float64 else self._map(lambda t: t.to(device))

    @property
    def _many_targets(self) -> bool:
        return self.coef.ndim == self._level.ndim

    def _like_y(self, by_target: Tensor) -> Tensor:
        return by_target if self._many_targets else by_target.squeeze(-1)

    def _by_target(self, like_y: Tensor) -> Tensor:
        return like_y if self._many_targets else like_y.unsqueeze(-1)

    def _assigned(self, name: str, value: ArrayLike, *roles: str) -> Tensor:
        """A tensor is kept as it is. Anything else becomes one like the present value, if there is one yet."""
        if isinstance(value, Tensor) or (present := getattr(self, name, None)) is None:
            return value
        all_roles = *batch_roles(len(self.batch_shape)), *roles, *["target"] * self._many_targets
        tensor = to_tensor(name, match_values(name, value, self._fit_axes(), all_roles)).to(present)
        return (tensor if tensor.ndim else tensor.expand_as(present)).clone()

    def _fit_axes(self) -> Axes:
        """The labels of the fits in the batch, and of their features and targets."""
        return self._axes

    def _stored_predictor(self) -> Predictor:
        """It is right only if the model has not been edited; see `edits`."""
        coef, (*batch, targets, _) = self._coef, self._level.shape
        many_targets = coef.ndim == len(batch) + 2
        last = (targets,) if many_targets or targets != 1 else ()
        shapes = (
            ("coef", coef, (*batch, self._centre.shape[-1], *last)),
            ("intercept", self._intercept, (*batch, *last)),
        )
        for name, tensor, shape in shapes:
            if tensor.shape != shape:
                raise ValueError(
                    f"model.{name} has been given the shape {tuple(tensor.shape)}, which is not that of the fit; "
                    "to take some of a batch, index the model, as in model[0]"
                )
        return Predictor(coef.mT if many_targets else coef.unsqueeze(-2), self._centre, self._level)

    def _predictor(self) -> Predictor:
        fitted = self._by_target(self._fitted[1]) if self._fitted and self._fitted[0] is self.coef else None
        coef, centre, level = self._stored_predictor()
        stored = Predictor(in_memory(coef), centre, level)
        return edits.as_shown(stored, in_memory(self._by_target(self.intercept)), fitted)

    def _is_plain(self) -> bool:
        """Whether a kernel can read `coef` and `intercept` as they are, and so look for edits itself."""
        level = self._level
        for tensor in self._coef, self._intercept:
            readable = type(tensor) in _PLAIN_TYPES and tensor.layout is torch.strided and not is_lazy(tensor)
            if not (readable and tensor.dtype is level.dtype and tensor.device == level.device):
                return False
        return True

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        mapped = super()._map(function)
        if self._fitted and self._fitted[0] is self.coef:
            mapped._fitted = mapped.coef, function(self._fitted[1])
        return mapped
