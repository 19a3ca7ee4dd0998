"""`Accumulator.all_reduce` between real processes, which talk over the loopback interface only."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import torchlinreg as tlr
from tests.other_shapes import assert_same_fit
from tests.reference import NAN, conditioned

pytestmark = pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="no gloo")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
RANKS = 3


def run_rank(rank, folder):
    """Rank 0 holds no rows, and only rank 2 has a gap."""
    torch.set_num_threads(1 + rank % 2)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    X, y = torch.load(folder / "data.pt")
    rows, found = slice(100 * (rank - 1), 100 * rank), {}
    accumulator = tlr.Accumulator(nan_policy="omit")
    if rank:
        accumulator.update(X[rows], y[rows])
    found["state"], found["model"] = accumulator.all_reduce().state_dict(), accumulator.fit()
    found["empty"] = tlr.Accumulator().all_reduce().state_dict()
    group = dist.new_group([1, 2])
    if rank:
        found["pair"] = tlr.Accumulator().update(X[rows], y[rows, 0]).all_reduce(group).fit()
    mismatched = tlr.Accumulator().update(X[:9, : 1 + rank // 2], y[:9, 0])
    with pytest.raises(ValueError, match="rank 2 does not match"):
        mismatched.all_reduce()
    found["rows"] = mismatched.fit().n_rows
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()


def run_all(commands):
    processes = [
        subprocess.Popen(
            [sys.executable, *command], env=os.environ | LOOPBACK | more, stdout=subprocess.PIPE, text=True
        )
        for command, more in commands
    ]
    try:
        printed = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return printed


def test_every_rank_ends_with_the_same_bits(tmp_path):
    X, y = conditioned(200, 3, 1e4)
    y = torch.stack([y, -y], 1)
    y[150, 1] = NAN
    torch.save((X, y), tmp_path / "data.pt")
    run_all([(["-m", __name__, str(rank), str(tmp_path)], {}) for rank in range(RANKS)])
    found = [torch.load(tmp_path / f"{rank}.pt") for rank in range(RANKS)]
    assert_same_fit(found[0]["model"], tlr.fit(X, y, nan_policy="omit"))
    assert_same_fit(found[2]["pair"], tlr.fit(X, y[:, 0]))
    for each in found:
        assert all(torch.equal(each["state"][name], found[0]["state"][name]) for name in ("factor", "origin", "drift"))
        assert torch.equal(each["model"].coef, found[0]["model"].coef)
        assert each["empty"] == tlr.Accumulator().state_dict() and each["rows"] == 9


def test_the_example(tmp_path):
    """With the variables that torchrun sets, but a file in place of its server."""
    command = [str(Path(__file__).parents[1] / "examples" / "cluster.py"), f"file://{tmp_path}/store"]
    printed = run_all([(command, {"RANK": str(rank), "WORLD_SIZE": "2"}) for rank in range(2)])
    assert all("2,097,152 rows, coef [1.0, -2.0, 0.5], intercept 3.0" in text for text in printed)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
