"""What the launcher picks compiles for each architecture, and fits into it. No GPU is needed."""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from tests.kernels.cuda import variants

compile_triton = pytest.importorskip("tests.kernels.cuda.compile_triton")

# The most shared memory that a program may have, in bytes.
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
WIDEST_TILE = dict.fromkeys(SHARED_MEMORY, 128) | {100: 32}
MAX_SPILL = 1024  # bytes of a thread's stack; a solve that has lost its layout takes several times that


def compile_for(arch):
    here = Path(__file__).parent
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(here.parents[2]), os.environ.get("PYTHONPATH")]))
    command = [
        sys.executable,
        "-m",
        compile_triton.__name__,
        str(arch),
        "--all" if "COMPILE_ALL" in os.environ else "--sample",
    ]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_triton_kernels_compile_within_each_architecture(arch):
    launches = compile_for(arch)
    assert {launch["kernel"] for launch in launches} == {
        kernel for name in compile_triton.MODULES for kernel in import_module(f"{variants.__name__}.{name}").KERNELS
    }
    assert max(launch["constants"]["P"] for launch in launches if launch["kernel"] == "fit_tiles") == WIDEST_TILE[arch]
    for launch in launches:
        instructions = " ".join(launch["instructions"])
        assert launch["shared"] <= SHARED_MEMORY[arch] and launch["programs"] < 2**31, launch
        assert "atom." not in instructions and "red." not in instructions, launch
        assert "tf32" not in instructions or launch["kernel"] == "sum_rough_products", launch
        assert not launch["fusable"], launch  # or the threads' copies of a sum could differ
        if arch not in (89, 120):  # they have no float64 tensor cores to speak of
            assert launch["stack"] <= MAX_SPILL, launch
            assert "mma." in instructions or launch["kernel"] != "fit_tiles", launch
