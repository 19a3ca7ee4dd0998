"""The pocket algorithm: take perceptron steps, and keep the plane with the fewest errors so far."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# A row counts as misclassified up to this margin, so that rounding the model does not undo a success.
MIN_MARGIN = 1e-6
# How often the host looks whether problems have finished.
LOOK_EVERY = 16


class TrainingSet(Protocol):
    def find_errors(self, plane: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """The weighted errors (b,) of planes (b, size), and the vector (b, size) of the row that is to correct each."""

    def select(self, positions: Tensor) -> "TrainingSet":
        """Some of the problems."""


class Examples(NamedTuple):
    """A training set that is held in memory, in float64."""

    vectors: Tensor  # (b, size, N); the rows' margins are plane @ vectors
    weights: Tensor | None  # (b, N)
    keys: Tensor  # (b or 1, N), see `choose_row`

    def find_errors(self, plane: Tensor, step: int) -> tuple[Tensor, Tensor]:
        errors, _, row = choose_row(plane[:, None].bmm(self.vectors)[:, 0], self.weights, self.keys, step)
        return errors, self.vectors.gather(2, row[:, None, None].expand(*plane.shape, 1))[..., 0]

    def select(self, positions: Tensor) -> "Examples":
        weights = None if self.weights is None else self.weights[positions]
        return Examples(self.vectors[positions], weights, self.keys if len(self.keys) == 1 else self.keys[positions])


def choose_row(margins: Tensor, weights: Tensor | None, keys: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted errors, and the priority and position of the misclassified row that has the highest. Each is (b,).

    A priority is the fractional part of (step + 1) * key. Keys lie between 0 and 1, and that of an absent row is 0.
    """
    wrong = margins <= MIN_MARGIN
    errors = wrong.count_nonzero(1) if weights is None else (weights * wrong).sum(1)
    return errors, *((keys * (step + 1)).frac_() * wrong).max(1)


def pocket_steps(examples: Examples, max_steps: int, rate: float) -> tuple[Tensor, Tensor]:
    return train(examples, examples.vectors.new_zeros(examples.vectors.shape[:2]), max_steps, rate, LOOK_EVERY)


def train(rows: TrainingSet, zeros: Tensor, max_steps: int, rate: float, look_every: int) -> tuple[Tensor, Tensor]:
    """`Backend.pocket_steps` on any training set. `zeros` has the shape of the planes, whose first entry stays 1."""
    plane, positions = zeros.clone(), torch.arange(len(zeros), device=zeros.device)
    plane[:, 0] = 1.0
    pocket, fewest = plane.clone(), torch.full_like(plane[:, 0], math.inf)
    all_pockets, all_fewest = torch.empty_like(pocket), torch.empty_like(fewest)
    for step in range(max_steps + 1):
        errors, vector = rows.find_errors(plane, step)
        pocket, fewest = plane.where((errors < fewest)[:, None], pocket), fewest.minimum(errors)
        plane[:, 1:].add_(vector[:, 1:], alpha=rate)
        if step % look_every == 0 and len(running := fewest.nonzero()[:, 0]) < len(positions):
            if not len(running):
                break
            all_pockets[positions], all_fewest[positions] = pocket, fewest
            positions, plane, pocket, fewest = (part[running] for part in (positions, plane, pocket, fewest))
            rows = rows.select(running)
    all_pockets[positions], all_fewest[positions] = pocket, fewest
    return all_pockets, all_fewest
