"""How a model is taken apart and put together: as a pytree, and as a state that `pickle` and `torch.save` store."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..inputs.axes import Axes
from ..runtime.host import Placed

# Of models, summaries and accumulators. 2 added the labels of the targets and of the batch. 3 added an
# accumulator's residual norms, log weights, origins and precisions, and a summary's origin, influence and df_model.
FORMAT_VERSION = 3


def check_format(state: dict[str, Any], what: str) -> None:
    if state["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{what} was saved in format {state['format_version']}, and this torchlinreg "
            f"reads formats up to {FORMAT_VERSION}; upgrade torchlinreg"
        )


class Storable(Placed):
    """Each subclass is a pytree, and `torch.load` reads it with its default settings."""

    # In the order of the pytree's leaves.
    _TENSORS: ClassVar[tuple[str, ...]]
    # What else a copy must carry. It can be compared and hashed.
    _CONTEXT: ClassVar[tuple[str, ...]] = ("_axes",)
    _axes: Axes

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        pytree.register_pytree_node(
            cls,
            lambda model: (model._leaves(), model._context()),
            cls._from_leaves,
            serialized_type_name=f"torchlinreg.{cls.__name__}",
            flatten_with_keys_fn=lambda model: (
                [(pytree.GetAttrKey(name), getattr(model, name)) for name in cls._TENSORS],
                model._context(),
            ),
        )
        torch.serialization.add_safe_globals([cls])

    def detach(self) -> Self:
        """The same numbers, cut off from autograd."""
        return self._map(Tensor.detach)

    def __getstate__(self) -> dict[str, Any]:
        # Cloned, or one model of a batch would take the whole batch's storage along.
        tensors = {name.lstrip("_"): getattr(self, name).detach().clone() for name in self._TENSORS}
        return {"format_version": FORMAT_VERSION, **self._axes.to_state(), **tensors}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state, "this model")
        for name in self._TENSORS:
            setattr(self, name, state[name.lstrip("_")])
        self._axes = Axes.from_state(state)

    def _leaves(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._TENSORS]

    def _context(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self._CONTEXT)

    @classmethod
    def _from_leaves(cls, leaves: Any, context: tuple[Any, ...]) -> Self:
        model = cls.__new__(cls)
        for name, value in zip((*cls._TENSORS, *cls._CONTEXT), (*leaves, *context), strict=True):
            setattr(model, name, value)
        return model

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return self._from_leaves(map(function, self._leaves()), self._context())
