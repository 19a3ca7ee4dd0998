"""What an `Accumulator` holds: the statistic of its rows, with their shapes, labels and precision."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...inputs.axes import UNLABELLED, Axes, Axis, Role, batch_roles, match_labels
from ...problem import Omit, Problem
from ...problem.triangle import Triangle, reduced
from .. import triangles
from . import gaps
from .anchor import Anchor
from .precision import Precision
from .stream import Stream

# The fields of a `Triangle` that older stored states lack. They load as NaN, which stands for unknown.
SINCE_FORMAT_3 = "residual", "log_weight"
# What comes before those fields' names in a stored state, for each of `Stream.totals`.
PREFIXES = "", "even_"


class Layout(NamedTuple):
    """What all the pieces must have in common."""

    batch: tuple[int, ...]
    features: int
    targets: int | None  # None if y has no axis of targets

    def __str__(self) -> str:
        y = "no axis of targets" if self.targets is None else f"{self.targets} targets"
        return f"batch {self.batch}, {self.features} features and {y}"


class Contents(NamedTuple):
    """It never changes, so it can be read while another thread updates the accumulator."""

    layout: Layout
    axes: Axes
    device: torch.device
    precision: Precision
    has_rows: bool  # until it has a usable row, its precision says nothing
    stream: Stream | gaps.FewGaps
    has_decayed: bool = False
    last_rows: int = 0  # of the last piece
    anchor: Anchor | None = None  # which only makes the next fit quicker

    @staticmethod
    def of_piece(piece: Problem, precision: Precision, layout: Layout, axes: Axes, nan_policy: str) -> "Contents":
        stream = Stream(piece.features, False)
        return Contents(layout, axes, piece.device, precision, _has_usable_row(piece), stream)._with_rows(
            piece, nan_policy
        )

    def with_piece(self, piece: Problem, precision: Precision, axes: Axes, nan_policy: str) -> "Contents":
        """A piece without a usable row is checked, but its dtype does not count."""
        if not self.has_rows:
            return Contents.of_piece(piece, precision, self.layout, axes, nan_policy)
        if axes is self.axes and precision == self.precision:
            return self._with_rows(piece, nan_policy)
        precision = self.precision.joined(precision)
        counts = precision == self.precision or _has_usable_row(piece)
        added = self._with_rows(piece, nan_policy)
        return added._replace(axes=axes, precision=precision) if counts else self._replace(axes=axes)

    def decayed(self, factor: float) -> "Contents":
        if factor == 1 or not self.has_rows:
            return self
        anchor = self.anchor and self.anchor.decayed(factor)
        return self._replace(stream=self.stream.decayed(factor), has_decayed=True, anchor=anchor)

    def merged(self, other: "Contents") -> "Contents":
        if self.layout != other.layout:
            raise ValueError(f"other has {other.layout}, but this has {self.layout}; give both the same shapes")
        other = other._in_order_of(self.axes).to(self.device)
        if not (self.has_rows and other.has_rows):
            return self._replace(axes=other.axes) if self.has_rows else other
        mine = self._holding(self.totals(True), True) if other.stream.apart and not self.stream.apart else self
        return mine._replace(
            axes=other.axes,
            precision=mine.precision.joined(other.precision),
            stream=mine.stream.with_totals(*other.totals(mine.stream.apart)),
            has_decayed=mine.has_decayed or other.has_decayed,
            anchor=None,
        )

    def to(self, device: torch.device) -> "Contents":
        moved = [triangles.each(lambda field: field.to(device), rows) for rows in self.stream.totals()]
        return self._holding(moved, self.stream.apart)

    def to_state(self) -> dict[str, Any]:
        totals = {
            prefix + name: field.clone(memory_format=torch.contiguous_format)
            for prefix, rows in zip(PREFIXES, self.stream.totals(), strict=False)
            for name, field in rows._asdict().items()
        }
        precision = self.precision._asdict() | dict(apart=self.stream.apart, has_decayed=self.has_decayed)
        return self.layout._asdict() | totals | self.axes.to_state() | precision

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Contents":
        stored = [name for name in Triangle._fields if state["format_version"] >= 3 or name not in SINCE_FORMAT_3]
        prefixes = PREFIXES[: 1 + any(PREFIXES[1] + name in state for name in stored)]
        keys = (
            *Layout._fields,
            *(prefix + name for prefix in prefixes for name in stored),
            "feature_names",
            "double",
            "cutoff",
            "apart",
        )
        if missing := [key for key in keys if key not in state]:
            raise ValueError(f"state lacks {missing}; pass all that Accumulator.state_dict() returned")
        layout = Layout(tuple(state["batch"]), state["features"], state["targets"])
        targets = 1 if layout.targets is None else layout.targets
        count, own = (math.prod(layout.batch) * targets, 1) if state["apart"] else (math.prod(layout.batch), targets)
        like = triangles.empty((count,), layout.features, own, torch.device("meta"))
        totals = [_stored_triangle(state, prefix, stored, like) for prefix in prefixes]
        rows, stream = totals[0], Stream(layout.features, state["apart"]).with_totals(*totals)
        precision = Precision.from_state(state, targets), bool(rows.rows.any())
        return Contents(
            layout, Axes.from_state(state), rows.weight.device, *precision, stream, state.get("has_decayed", False)
        )

    def _with_rows(self, piece: Problem, nan_policy: str) -> "Contents":
        """Targets that omit different rows get a statistic each."""
        stream = self.stream
        if piece.omit and piece.targets > 1 and isinstance(stream, Stream) and not stream.apart:
            if not gaps.of_targets(piece).any():
                piece.omit = Omit.IN_X
            else:
                stream = gaps.FewGaps(stream)
        stream = stream.with_rows(piece, nan_policy)
        anchor = self.anchor.with_rows(piece) if self.anchor and not stream.apart else None
        return self._replace(stream=stream, last_rows=piece.rows, anchor=anchor)

    def totals(self, apart: bool) -> list[Triangle]:
        """`Stream.totals`, and with `apart` a triangle for each target."""
        totals = self.stream.totals()
        if apart == self.stream.apart:
            return totals
        return [gaps.apart(rows, self.layout.features) for rows in totals]

    def _holding(self, totals: list[Triangle], apart: bool) -> "Contents":
        """With these in place of its own."""
        stream = Stream(self.layout.features, apart).with_totals(*totals)
        return self._replace(stream=stream, device=totals[0].weight.device, anchor=None)

    def _in_order_of(self, axes: Axes) -> "Contents":
        """With its problems, features and targets in the order of these labels, and with all that both know."""
        (batch, features, targets), apart = self.layout, self.stream.apart
        wanted, own = axes.by_role(), self.axes.by_role()
        known: dict[Role, Axis] = {"row": axes.row if axes.row.dim else self.axes.row}
        orders = {}
        for role in (*batch_roles(len(batch)), "feature", "target"):
            known[role], order = _matched(role, own.get(role, UNLABELLED), wanted.get(role, UNLABELLED))
            if order is not None:
                orders[role] = torch.tensor(order, device=self.device)
        if not orders:
            return self._replace(axes=Axes.of_roles(known))

        def arranged(role: Role, size: int) -> Tensor:
            return orders.get(role, torch.arange(size, device=self.device))

        problems = torch.zeros(1, dtype=torch.int64, device=self.device)
        sizes = [*zip(batch_roles(len(batch)), batch, strict=True), *[("target", targets or 1)] * apart]
        for role, size in sizes:
            problems = (problems[:, None] * size + arranged(role, size)).flatten()
        order_of_y = arranged("target", 1 if targets is None else targets)
        y_columns = problems.new_zeros(1) if apart else order_of_y
        columns = torch.cat([arranged("feature", features), features + y_columns])

        def in_order(rows: Triangle) -> Triangle:
            rows = triangles.pick(rows, problems)
            rows = rows._replace(
                factor=rows.factor[..., columns],
                origin=rows.origin[:, columns],
                drift=rows.drift[:, columns],
                residual=rows.residual[:, y_columns],
            )
            is_short = rows.factor.shape[1] < features  # then it need not be triangular
            return rows if is_short else reduced(rows, features, triangles.factorise)

        precision = self.precision.in_order(columns[:features].tolist(), order_of_y.tolist())
        held = self._holding([in_order(rows) for rows in self.stream.totals()], apart)
        return held._replace(axes=Axes.of_roles(known), precision=precision)


def _stored_triangle(state: dict[str, Any], prefix: str, stored: list[str], like: Triangle) -> Triangle:
    """The `stored` fields must have the shapes and dtypes of those of `like`. The others are NaN."""
    like = like._replace(factor=like.factor[:, : state[prefix + "factor"].shape[-2]])  # few rows make a short factor
    for name in stored:
        found, wanted = state[prefix + name], getattr(like, name)
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            raise ValueError(
                f"state[{prefix + name!r}] is {found.dtype} {tuple(found.shape)}, "
                f"not {wanted.dtype} {tuple(wanted.shape)}; pass the state as Accumulator.state_dict() returned it"
            )
    return Triangle._make(
        state[prefix + name].detach().clone() if name in stored else state["weight"].new_full(wanted.shape, math.nan)
        for name, wanted in like._asdict().items()
    )


def _matched(role: Role, own: Axis, wanted: Axis) -> tuple[Axis, list[int] | None]:
    """What is known of an axis of two accumulators, and where the other has each of the `wanted` labels."""
    if isinstance(role, int) and len({own.dim, wanted.dim} - {None}) > 1:
        raise ValueError(f"other has the dim {own.dim!r} where this has {wanted.dim!r}; give both the same dims")
    labels, positions = match_labels("other", role, own.labels, wanted.labels)
    return Axis(wanted.dim or own.dim, labels), positions


def _has_usable_row(piece: Problem) -> bool:
    if not piece.is_weighted or not piece.count * piece.rows:
        return piece.count * piece.rows > 0
    for _, part in piece.chunks(piece.rows * (piece.features + piece.targets)):
        for run in part.row_chunks():
            _, y, weights = replace(run, omit=min(run.omit, Omit.IN_X)).fetch()  # one target's gap spares the others
            assert weights is not None
            if ((weights != 0) & ~y.isnan() if run.omit else weights != 0).any():
                return True
    return False
