"""How a summary holds its fits: it is indexed, moved and stored like its model."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from ..groups import GroupModel, refuse_label
from ..inputs.axes import UNLABELLED, Axis
from ..inputs.labels import Locator
from ..model import LinearModel
from ..model.storage import FORMAT_VERSION, check_format
from ..problem import unravel
from ..rolling import RollingModel
from ..runtime.host import KeptOnHost, lacks_float64, needs_float64
from ..runtime.transforms import never_compiled
from .goodness import find_goodness
from .records import Estimates, Goodness, Kind, Variation, each

# The fields that a stored summary has under another name.
STORED_NAMES = {"meat": "filling"}


class Results(KeptOnHost):
    """All of a `Summary` but its statistics. The fit is float64, whatever the `dtype` of the results."""

    def __init__(
        self, fit: LinearModel, dtype: torch.dtype, kind: Kind, estimates: Estimates, variation: Variation | Goodness
    ) -> None:
        self._fit, self._dtype, self._kind, self._estimates, self._variation = fit, dtype, kind, estimates, variation

    @cached_property
    @never_compiled
    def model(self) -> LinearModel:
        """The fit."""
        return self._fit if self._fit.coef.dtype is self._dtype else self._fit.to(self._dtype)

    @property
    def labels(self) -> Any:
        """For `summarize_groups`, the label of each fit."""
        if not isinstance(self._fit, GroupModel):
            raise AttributeError("only a summary from summarize_groups has labels")
        return self._fit.labels

    @property
    def loc(self) -> Locator[Self]:
        """`summary.loc[label]` is that group's summary."""
        if not isinstance(self._fit, GroupModel | RollingModel):
            raise AttributeError("loc takes the label of a group, but this summary has none; index it by position")
        return Locator(lambda label: self._picked(lambda model: model.loc[label]))

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The summary on another device, or with its results in another dtype, as `Tensor.to` takes them."""
        device = self._device if lacks_float64(self._device) else self._fit.coef.device
        like = torch.empty(0, dtype=self._dtype, device=device).to(*args, **kwargs)
        if like.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"a summary's dtype must be float32 or float64, got {like.dtype}")
        if lacks_float64(like.device):
            return self.to("cpu", like.dtype)._on(like.device)
        records = each(lambda part: part.to(like.device), (self._estimates, self._variation))
        return type(self)(self._fit.to(like.device), like.dtype, self._kind, *records)

    def cpu(self) -> Self:
        """`to("cpu")`."""
        return self.to("cpu")

    def cuda(self, device: torch.device | str | int | None = None) -> Self:
        """The summary on a GPU, by default the current one."""
        return self.to("cuda" if device is None else device)

    @needs_float64
    def detach(self) -> Self:
        """The same numbers. A summary is never part of autograd's graph."""
        return type(self)(self._fit.detach(), self._dtype, self._kind, self._estimates, self._variation)

    @needs_float64
    @never_compiled
    def __getitem__(self, index: Any) -> Self:
        """Some of the batch, indexed as the model is. One more index, or a name in the last place, picks targets."""
        *items, last = (index if isinstance(index, tuple) else (index,)) or (...,)
        used = sum(item is not None and item is not ... for item in (*items, last))
        names, is_name = self._fit.target_names or (), isinstance(last, str)
        if self._fit._many_targets and (last in names if is_name else used > len(self._fit.batch_shape)):
            summary = self[tuple(items)] if used > 1 else self
            return summary._of_targets(names.index(last) if is_name else last)
        if isinstance(self._fit, GroupModel | RollingModel):
            refuse_label(index, "summary")
        if is_name:
            raise KeyError(f"{last!r} is not among this summary's targets, {list(names)}")
        return self._picked(lambda model: model[index])

    def __getstate__(self) -> dict[str, Any]:
        parts, kind = self._estimates._asdict() | self._goodness._asdict(), self._kind._asdict()
        if not kind.pop("has_likelihood"):
            del parts["log_likelihood"]
        estimates = {STORED_NAMES.get(name, name): part.clone() for name, part in parts.items()}
        return kind | dict(format_version=FORMAT_VERSION, model=self.model, estimates=estimates)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state, "this summary")
        self._fit, parts = state["model"], state["estimates"]
        if lacks_float64(self._fit._device):
            self._home, self._fit = self._fit._device, self._fit.cpu()
        self._dtype, settings = self._fit.coef.dtype, {name: state[name] for name in Kind._fields if name in state}
        self._kind = Kind(**settings, has_likelihood="log_likelihood" in parts)
        parts = dict(log_likelihood=torch.full_like(parts["scale"], torch.nan)) | parts
        if "floor" not in parts:  # before format 3
            params = parts["params"]
            parts |= dict(floor=torch.zeros_like(parts["scale"]), df_model=self._fit._counts[..., 0].double())
            parts |= dict(influence=params[..., None][..., :0], origin=params[..., :0])
        self._estimates = Estimates(*(parts[STORED_NAMES.get(name, name)] for name in Estimates._fields))
        self._variation = Goodness(*(parts[name] for name in Goodness._fields))
        if state["format_version"] == 1 and self._fit._many_targets:  # the summary had these names, not its model
            self._fit._axes = self._fit._axes._replace(target=Axis(None, state["target_names"]))

    @cached_property
    @never_compiled
    def _goodness(self) -> Goodness:
        if isinstance(self._variation, Goodness):
            return self._variation
        return find_goodness(self._estimates, self._variation, self._fit._counts, self._kind)

    @property
    def _has_fit_for_each_row(self) -> bool:
        return isinstance(self._fit, GroupModel | RollingModel) and bool(self._fit.batch_shape)

    @property
    def _planes(self) -> LinearModel:
        """The model whose `predict` gives `X @ coef + intercept`, whatever the family."""
        if isinstance(self._fit, GroupModel | RollingModel):
            return self._fit
        return LinearModel._from_leaves(self._fit._leaves()[: len(LinearModel._TENSORS)], (self._fit._axes,))

    @cached_property
    def _numbered(self) -> LinearModel:
        """The model with flat planes, each at the height of its position in the flattened batch.

        Whatever it is asked to pick or to predict, it tells which fits the model itself would take.
        """
        model, batch, features = self._planes._map(lambda t: t), self._fit.batch_shape, self._fit._centre.shape[-1]
        positions = torch.arange(batch.numel(), dtype=torch.float64, device=model.coef.device).view(batch)
        zero = positions.new_zeros(())
        model._coef, model._centre = zero.expand(*batch, features), zero.expand(*batch, 1, features)
        model._intercept, model._level = positions, torch.stack([positions, zero.expand(batch)], -1).unsqueeze(-2)
        model._counts, model._axes = zero.long().expand(*batch, 1, 2), model._axes._replace(target=UNLABELLED)
        return model

    @needs_float64
    def _picked(self, pick: Callable[[Any], LinearModel]) -> Self:
        """With the fits that `pick` takes from a model."""
        chosen = unravel(pick(self._numbered).intercept.long(), self._fit.batch_shape)
        records = each(lambda part: part[chosen], (self._estimates, self._variation))
        return type(self)(pick(self._fit), self._dtype, self._kind, *records)

    def _of_targets(self, index: Any) -> Self:
        model, axis, count = self._fit._map(lambda t: t), len(self._fit.batch_shape), self._fit.intercept.shape[-1]
        chosen = torch.arange(count, device=model.coef.device)[index]
        if chosen.ndim > 1:
            raise IndexError("the targets take a position, a name, a slice or a list of positions")

        def pick(part: Tensor) -> Tensor:
            return part.index_select(axis, chosen.reshape(-1)) if part.shape[axis] == count else part

        for name in {"coef", "intercept", "converged"}.intersection(model._TENSORS):
            setattr(model, name, getattr(model, name)[..., chosen])
        model._centre, model._level, model._counts = map(pick, (model._centre, model._level, model._counts))
        dim, names = model._axes.target
        kept = Axis(dim, names and tuple(names[k] for k in chosen.tolist())) if chosen.ndim else UNLABELLED
        model._axes = model._axes._replace(target=kept)
        return type(self)(model, self._dtype, self._kind, *each(pick, (self._estimates, self._variation)))
