"""Compile, with no GPU, what the real launcher launches, and print each kernel's resources as JSON.

python tests/compile_triton.py 80 89 90          each block shape once, with the options in turn
python tests/compile_triton.py --all 80 89 90    each block shape with each set of options
python tests/compile_triton.py --sample 80       a share of the block shapes, and the widest tile
"""

import argparse
import itertools
import json
import re
import subprocess
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from torchlinreg import devices
from torchlinreg.arguments import to_problem
from torchlinreg.kernels.cuda import backend, guard, shapes
from torchlinreg.solution import Planes
from torchlinreg.summaries import Adjoint

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
# (dtype, dtype of the weights, options of `fit`)
OPTIONS = [
    (F32, None, {}),
    (F16, torch.bool, dict(ridge=1.0)),
    (F64, F64, dict(nan_policy="omit")),
    (BF16, F32, dict(intercept=False)),
    (F32, F32, dict(nan_policy="omit", ridge=1.0)),
    (torch.int8, None, {}),
]
# A batch whose problems are solved in one launch, and one of more than 2**31 rows that is split.
MANY, TALL = (100_000, 256), (2, 2**31 + 1)
ARCHITECTURES = 80, 89, 90, 100, 120


def jobs(everything):
    """(primitive, (count, rows, features, targets), options)"""
    narrow = [(d, k) for d in range(1, 17) for k in range(1, 17) if shapes.for_moments(1, d, k).in_lanes]
    sizes = [(100_000, min(most, 600)) for most, _ in shapes.LANE_GROUPS]
    found = []
    for number, columns in enumerate(narrow):  # the largest group also serves split problems
        chosen = [*sizes, TALL] if everything else [*sizes[:-1], TALL if number % 2 else sizes[-1]]
        found += [("fit", (*size, *columns)) for size in chosen]
    for width in shapes.TILES:
        found += [("fit", (*MANY, width, 1)), ("fit", (*TALL, width - 1, 2))]
        found += [("fit", (*TALL, width, 1)), ("fit", (*MANY, width - 2, 2))]
    for width in (2**p for p in range(2, 11)):
        found += [("gradients", (1, 2**34 // width, width, 2)), ("gradients", (100, 8, width, 2))]
    if everything:
        return [(*job, options) for job in found for options in OPTIONS]
    return [(*job, options) for job, options in zip(found, itertools.cycle(OPTIONS))]


def sample(arch):
    """The architectures share out the block shapes. Of the three groups of threads, each width in lanes gets one."""
    every = jobs(False)
    in_lanes = [job for job in every if job[0] == "fit" and shapes.for_moments(*job[1][1:]).in_lanes]
    thinned = [in_lanes[first + first // 6 % 3] for first in range(0, len(in_lanes), 3)] + every[len(in_lanes) :]
    widest = "fit", (*MANY, shapes.max_features(divmod(arch, 10)), 1), OPTIONS[0]
    return [widest, *thinned[ARCHITECTURES.index(arch) :: len(ARCHITECTURES)]]


def run(primitive, size, options):
    """Meta tensors have sizes and strides, but take no memory."""
    (count, rows, features, targets), (dtype, weights, keywords) = size, options
    X, y = (torch.empty(count, rows, width, dtype=dtype, device="meta") for width in (features, targets))
    problem, _ = to_problem(X, y, weights and torch.empty(count, rows, dtype=weights, device="meta"), **keywords)
    if "nan_policy" in keywords:  # these also stand for other strides, and for a part of a batch
        problem = replace(problem, X=X.mT.contiguous().mT).select(torch.arange(count, device="meta"))
    origin, coef = (X.new_empty(count, *shape, dtype=F64) for shape in ([features + targets], [targets, 1 + features]))
    if primitive == "gradients":
        out = [torch.empty_like(t, dtype=problem.dtype) for t in (X, y, y[..., :1])]
        backend.row_gradients(problem, Adjoint(origin, coef, coef), out)
        if features <= shapes.max_features(devices.capability(X.device)):
            backend.residual_products(problem, origin, coef)
        planes = Planes(coef[..., 1:], origin[:, None, :features], coef[..., :2])
        backend.fused_evaluate(problem if weights else problem.with_targets(y[..., :0]), planes, "residuals")
    else:
        backend.fused_cholesky(problem)


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    instructions = sorted(set(re.findall(r"\b(?:mma|atom|red|ld\.global)\.[\w.]+", compiled.asm["ptx"])))
    # Without a rounding mode, the assembler is free to fuse a product into a sum.
    fusable = len(re.findall(r"\bmul\.f64\b", compiled.asm["ptx"]))
    shared = compiled.metadata.shared
    return dict(registers=registers, stack=stack, shared=shared, instructions=instructions, fusable=fusable)


def compile_for(arch, work):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: arch,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
    )
    devices.capability, hashes = lambda device: divmod(arch, 10), {}
    for job in work:

        def launch(compare, kernel, programs, device, *arguments, job=job, **constants):
            compiled = kernel.warmup(*arguments, grid=(programs,), **constants, **guard.COMPILER_OPTIONS)
            variant = guard.variant_of(kernel, device, arguments, constants)
            if variant not in hashes:
                facts = dict(arch=arch, kernel=kernel.__name__, programs=programs, constants=constants, job=str(job))
                print(json.dumps(facts | resources(compiled)), flush=True)
            assert hashes.setdefault(variant, compiled.hash) == compiled.hash, "the guard takes two kernels for one"

        guard.launch = launch
        run(*job)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", type=int, nargs="+")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--sample", action="store_true")
    given = parser.parse_args()
    for arch in given.architectures:
        compile_for(arch, sample(arch) if given.sample else jobs(given.all))
