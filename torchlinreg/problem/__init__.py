"""A batch of least-squares problems, and views of it. Only `take`, `fetch`, `load`, `uploaded` and `evened` copy."""

import enum
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import devices
from ..runtime.pages import on_huge_pages
from .penalty import NO_PENALTY, Penalty

# How many float64 numbers (16 MB) one piece of work may load. A few such arrays are alive at once.
CHUNK = 2**21
# A GPU gets this many times as much, so that an operation takes longer than its launch.
GPU_CHUNKS = 8


class Omit(enum.IntEnum):
    """Where a NaN makes its row absent."""

    NOWHERE = 0
    IN_X = 1
    IN_X_OR_Y = 2  # target by target; a back end only ever sees this with one target


class Integers(NamedTuple):
    """The 64-bit integer columns of X or y, which float64 may be unable to hold."""

    columns: tuple[bool, ...]
    remainders: Tensor  # shaped like the data: each number less the nearest float64


@dataclass(slots=True)
class Problem:
    """Every tensor has all the batch dimensions, each of full size or of size 1."""

    X: Tensor  # (B, N, D)
    y: Tensor  # (B, N, K)
    weights: Tensor | None  # (B, N, 1)
    penalty: Penalty
    batch: tuple[int, ...]
    rows: int
    features: int
    targets: int
    intercept: bool
    omit: Omit
    cutoff: float  # of the rank rule
    dtype: torch.dtype  # of the results
    device: torch.device  # that computes; the data may be elsewhere
    compensated: bool = False  # whether float64 results are refined until they have all their digits
    # In a frame of mixed dtypes, the features that `cutoff` is for. The others have that of float64.
    coarse: tuple[bool, ...] | None = None
    # Of X and y, where a frame had large ones. Only `inputs.origins` reads them, before any view is taken.
    integers: tuple[Integers | None, Integers | None] = None, None
    index: range | Tensor | None = None  # the problems meant, as positions in the flattened batch

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch dimensions of the results."""
        return self.batch if self.index is None else (len(self.index),)

    @property
    def count(self) -> int:
        return math.prod(self.batch) if self.index is None else len(self.index)

    @property
    def is_wide(self) -> bool:
        """Whether the rows are too few to determine the coefficients."""
        return self.rows - self.intercept < self.features

    @property
    def is_weighted(self) -> bool:
        """Whether any row may have another weight than 1."""
        return self.weights is not None or bool(self.omit)

    @property
    def on_gpu(self) -> bool:
        """Whether a GPU computes."""
        return self.device.type in devices.GPU_TYPES

    @property
    def needs_upload(self) -> bool:
        """Whether a GPU computes on host data."""
        return self.X.device != self.device and self.X.is_cpu and self.on_gpu

    @property
    def work_space(self) -> int:
        return work_space_of(self.device)

    def select(self, positions: range | Tensor) -> "Problem":
        """Some of the problems meant, by their position among those."""
        if self.index is None:
            return replace(self, index=positions)
        if isinstance(positions, range):
            return replace(self, index=self.index[positions.start : positions.stop])
        if isinstance(self.index, range):
            return replace(self, index=positions + self.index.start)
        return replace(self, index=self.index[positions.to(self.index.device)])

    def chunks(self, numbers_each: int) -> Iterator[tuple[slice, "Problem"]]:
        """Runs of problems that fit into the work space, with their place in the results."""
        for part in spans(self.count, numbers_each, self.work_space):
            yield part, self.select(range(part.start, part.stop))

    def row_range(self, rows: slice) -> "Problem":
        return self._map_rows(lambda t: t[..., rows, :])

    def row_chunks(self) -> Iterator["Problem"]:
        """Runs of rows, of all the problems meant, that fit into the work space."""
        return map(self.row_range, spans(self.rows, self.count * (self.features + self.targets), self.work_space))

    def segments(self, length: int) -> "Problem":
        """Each run of `length` rows as a problem of its own, on a new last batch dimension."""
        count = self.rows // length
        split = self._map_rows(lambda t: t[..., : count * length, :].unflatten(-2, (count, length)))
        split.penalty, split.batch = NO_PENALTY, (*self.batch, count)
        if isinstance(self.index, range):
            split.index = range(self.index.start * count, self.index.stop * count)
        elif self.index is not None:
            offsets = torch.arange(count, device=self.index.device)
            split.index = (self.index[:, None] * count + offsets).flatten()
        return split

    def with_targets(self, y: Tensor) -> "Problem":
        return replace(self, y=y, targets=y.shape[-1])

    def some_targets(self, which: slice | Tensor) -> "Problem":
        """With their own penalties. Positions, unlike a slice, copy them."""
        part = self.with_targets(self.y[..., which] if isinstance(which, slice) else self.y.index_select(-1, which))
        if self.penalty.per_target:
            part.penalty = self.penalty.some_targets(which)
        return part

    def target_by_target(self) -> "Problem":
        """Each target as a problem of its own, on a new last batch dimension."""
        return replace(
            self,
            X=self.X.unsqueeze(-3),
            y=self.y.mT.unsqueeze(-1),
            weights=None if self.weights is None else self.weights.unsqueeze(-3),
            penalty=self.penalty.map(lambda t: t.mT.unsqueeze(-1)),
            batch=(*self.batch, self.targets),
            targets=1,
        )

    def runs_of_targets(self, runs: int) -> "Problem":
        """The same for equally long runs of the targets, which share their penalty."""
        return replace(
            self.with_targets(self.y.unflatten(-1, (runs, -1)).transpose(-2, -3)),
            X=self.X.unsqueeze(-3),
            weights=None if self.weights is None else self.weights.unsqueeze(-3),
            penalty=self.penalty.map(lambda t: t.unsqueeze(-3)),
            batch=(*self.batch, runs),
        )

    def take(self, tensor: Tensor) -> Tensor:
        """The entries of a (B, m, n) tensor for the problems meant, as float64 on `device`.

        The result is (count, m, n), or (1, m, n) if all problems share it. It may be a view.
        """
        return self._gather(tensor).to(self.device).double()

    def uploaded(self) -> "Problem":
        """The problems meant as a flat batch on the GPU, in the data's own dtypes."""
        given = [t for t in (self.X, self.y, self.weights, *self.penalty.tensors) if t is not None]
        moved = iter(devices.upload([self._gather(t) for t in given], self.device))
        X, y, weights = next(moved), next(moved), None if self.weights is None else next(moved)
        penalty = self.penalty.map(lambda _: next(moved))
        return replace(self, X=X, y=y, weights=weights, penalty=penalty, batch=(self.count,), index=None)

    def evened(self) -> "Problem":
        """The problems meant as a flat batch, with the weight 1 for each row that has any. Several may be copied."""
        own = self.only if self.count == 1 else self._gather
        weights = None if self.weights is None else own(self.weights) != 0
        X, y, penalty = own(self.X), own(self.y), self.penalty.map(own)
        return replace(self, X=X, y=y, weights=weights, penalty=penalty, batch=(self.count,), index=None)

    def _gather(self, tensor: Tensor) -> Tensor:
        matrix = tensor.shape[-2:]
        index = range(self.count) if self.index is None else self.index
        if math.prod(tensor.shape[:-2]) == 1:
            taken = tensor.reshape(1, *matrix)
        elif isinstance(index, range) and len(self.batch) == 1:
            taken = tensor[index.start : index.stop]
        else:
            if isinstance(index, range):
                index = torch.arange(index.start, index.stop, device=tensor.device)
            coordinates = unravel(index.to(tensor.device), self.batch)
            taken = tensor.expand(*self.batch, *matrix)[coordinates]
        return taken

    def only(self, tensor: Tensor) -> Tensor:
        """The same where one problem is meant, as a (1, m, n) view in the tensor's own dtype."""
        position = torch.as_tensor(0 if self.index is None else self.index[0])
        return tensor.expand(*self.batch, -1, -1)[tuple(map(int, unravel(position, self.batch)))][None]

    def fetch(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """X (count, N, D) and y (count, N, K) on `device` in their own dtypes, and float64 weights (count, N, 1).

        The weights are None unless `is_weighted`. An absent row has weight 0. A weight that is negative
        or not finite becomes NaN, which spoils its problem.
        """
        here = self.uploaded() if self.needs_upload else self
        X, y = (here._gather(t).to(self.device) for t in (here.X, here.y))
        weights = None
        if here.weights is not None:
            weights = here.take(here.weights)
            weights = weights.where((weights >= 0) & (weights < math.inf), math.nan)
        for looked_at in (X, y)[: self.omit]:
            complete = ~looked_at.isnan().any(-1, keepdim=True)
            weights = complete.double() if weights is None else weights * complete
        X, y = X.expand(self.count, -1, -1), y.expand(self.count, -1, -1)
        return X, y, None if weights is None else weights.expand(self.count, -1, -1)

    def load(self, by_columns: bool = False) -> tuple[Tensor, Tensor]:
        """A new float64 array [X y] (count, N, D + K) with absent rows zeroed, and the weights of `fetch` or ones.

        `by_columns` makes each column contiguous.
        """
        X, y, weights = self.fetch()
        shape = (self.features + self.targets, self.rows)[:: 1 if by_columns else -1]
        data = on_huge_pages(X.new_empty(self.count, *shape, dtype=torch.float64))
        data = data.mT if by_columns else data
        data[..., : self.features], data[..., self.features :] = X, y
        if weights is None:
            return data, data.new_ones(()).expand(self.count, self.rows, 1)
        return data.masked_fill_(weights == 0, 0.0), weights

    def ridges(self) -> Tensor:
        """The ridge of each problem meant, (count,). One on a GPU is unchecked; a bad one becomes NaN."""
        if isinstance(self.penalty.ridge, Tensor):
            ridge = self.take(self.penalty.ridge)[:, 0, 0]
            if self.on_gpu:
                ridge = ridge.where((ridge >= 0) & (ridge < math.inf), math.nan)
            return ridge.expand(self.count)
        return torch.full((self.count,), self.penalty.ridge, dtype=torch.float64, device=self.device)

    def _map_rows(self, view: Callable[[Tensor], Tensor]) -> "Problem":
        X = view(self.X)
        weights = None if self.weights is None else view(self.weights)
        return replace(self, X=X, y=view(self.y), weights=weights, rows=X.shape[-2])


def work_space_of(device: torch.device) -> int:
    """How many float64 numbers one piece of work may load there."""
    return CHUNK * GPU_CHUNKS if devices.is_gpu(device) else CHUNK


def spans(length: int, numbers_each: int, work_space: int) -> Iterator[slice]:
    """Cut `length` items into runs that fit into the work space, with at least one item each."""
    step = max(1, work_space // max(1, numbers_each))
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def unravel(index: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    # torch.unravel_index does the same, but imports SymPy on its first call.
    return tuple(index // math.prod(shape[axis + 1 :]) % shape[axis] for axis in range(len(shape)))
