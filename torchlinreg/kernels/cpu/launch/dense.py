"""Lay out a dense kernel: how its work is cut and shared, its work space, and its phases."""

import ctypes

import torch

from ....problem import CHUNK, Problem
from ....runtime import threads
from ... import routing
from ..dense.record import FLAGS, PANEL, SCALARS, DenseRecord
from ..simd.copying import copy_for
from ..simd.job import LayoutRecord, round_up
from ..simd.matmul import WIDTH
from ..simd.vector import LANES
from .describe import describe
from .prepared import Prepared
from .schedule import MAX_WORK, Launch, address_of_stage, task_size
from .sizes import place, vectors

# A band of fewer lines would spend more on reading the rows than on multiplying them.
BAND_LINES = 64
# A step reads at most this many targets beside X, which keeps the tile in the cache.
MAX_RUN = 10 * PANEL

Phase = tuple[str, int, int]  # a stage of `dense` as "module.name", its steps, and its refinement


class Dense:
    """A dense kernel's record while it is being laid out. `cost` is that of one problem."""

    def __init__(self, problem: Problem, cost: int, at: LayoutRecord | None = None) -> None:
        self.problem, self.cost, team = problem, cost, threads.available()
        self.job = describe(problem, at or LayoutRecord(size=4), dense=True)  # room for `bases` alone
        self.record = record = DenseRecord(features=problem.features, targets=problem.targets, segments=1, bands=1)
        record.x_width, record.y_width = vectors(problem.features), vectors(problem.targets)
        record.coef_step = record.x_width | 1
        record.copy_out = copy_for(torch.float64, problem.dtype, turns=False).address
        self.work_size, self.state_size = self.job.at.size, vectors(FLAGS)
        by_target = dict(offsets=record.y_width, ranks=record.y_width, coef=record.targets * record.coef_step)
        self.allot({}, dict(scalars=vectors(SCALARS), **by_target))
        # Threads share a problem if there are too few to go round, if one would keep Ctrl-C waiting, or if
        # there is no room for a state each.
        idle = -problem.count % team / (problem.count + -problem.count % team)
        worthwhile = min(team, cost // (routing.SHARING_COST * (1 if problem.count == 1 else 4)))
        large = cost > routing.SLICE_COST or 3 * team * min(problem.rows, problem.features) ** 2 > MAX_WORK
        self.shares = (idle > 0.2 and worthwhile > problem.count % team) or large
        self.team = max(1, worthwhile) if self.shares else 1

    def split(self, length: int, longest: int, shortest: int, doubles_each: int) -> None:
        """Cut `length` rows or columns into segments of whole vectors, whose sums take `doubles_each`."""
        record, team = self.record, self.team
        rounds = max(1, min(4, self.cost // (team * routing.TASK_COST))) if team > 1 else 1
        segments = max(min(team * rounds, length // shortest), -(-length // longest), 1)
        if segments > 1:  # whole rounds of the team
            most = max(1, 2 * CHUNK // doubles_each)
            segments = min(round_up(segments, team), most - most % team if most > team else most)
        record.segment_length = round_up(-(-max(length, 1) // segments), LANES)
        record.segments = -(-max(length, 1) // record.segment_length)

    def band(self) -> None:
        """Where segments are too few or too long, the lines and the targets are cut as well."""
        record = self.record
        wanted = max(-(-self.team // record.segments), 4 * self.cost // (record.segments * routing.SLICE_COST))
        most = max(record.order, record.targets) // BAND_LINES
        record.bands = max(1, min(wanted, most), -(-record.targets // MAX_RUN))
        record.run = round_up(-(-record.targets // record.bands), LANES)

    def factor_sizes(self) -> dict[str, int]:
        order = self.record.order
        width = vectors(order)
        return dict(reciprocals=width, inverse=width, left=width, factor=-(-order // PANEL) * order * WIDTH)

    def factor_phases(self) -> list[Phase]:
        panels = -(-self.record.order // PANEL)
        return [("triangular.factor_panel", panels, 0), ("triangular.invert_factor", panels, 0)]

    def adding(self, refinement: int) -> Phase:
        return "gram.add_segments", self.record.bands * (self.record.segments > 1), refinement

    def allot(self, work: dict[str, int], state: dict[str, int]) -> None:
        """Place more parts, whose sizes are in vectors."""
        self.work_size = place(self.record, self.work_size, {f"at_{name}": size for name, size in work.items()})
        self.state_size = place(self.record, self.state_size, state)

    def prepared(self, phases: list[Phase]) -> Prepared:
        record, job, count = self.record, self.job, self.problem.count
        table = [(address_of_stage(f"dense.{name}"), steps, gate) for name, steps, gate in phases if steps]
        record.kept_phases = (ctypes.c_int64 * (3 * len(table)))(*(number for row in table for number in row))
        record.phases, record.phase_count = ctypes.addressof(record.kept_phases), len(table)
        record.steps, record.at_state = sum(row[1] for row in table), self.work_size
        if self.shares:
            tasks, size = count * record.steps, self.work_size
            cost = self.cost / max(row[1] for row in table)
        else:
            job.task_size = task_size(count, self.cost) if count * self.cost > 2 * routing.THREAD_COST else count
            tasks, cost, size = -(-count // job.task_size), self.cost * job.task_size, self.work_size + self.state_size
        record.job = job
        launch = Launch("dense.steps.run_steps", tasks, cost, size * LANES, self.team if self.shares else None)
        return Prepared(self.problem, job, record, launch, self.shares * self.state_size * LANES)
