"""Compile, with no GPU, what the real launcher launches, and print each kernel's resources as JSON.

python -m tests.kernels.cuda.compile_triton 80 89 90          each block shape once, with the options in turn
python -m tests.kernels.cuda.compile_triton --all 80 89 90    each block shape with each set of options
python -m tests.kernels.cuda.compile_triton --sample 80       a share of the block shapes, and the widest tile
"""

import argparse
import importlib
import itertools
import json
import pkgutil
import re
import subprocess
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.kernels.cuda import variants
from torchlinreg.inputs.arguments import to_problem
from torchlinreg.kernels.cuda import guard
from torchlinreg.runtime import devices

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
ARCHITECTURES = 80, 89, 90, 100, 120
MODULES = [info.name for info in pkgutil.iter_modules(variants.__path__)]


def jobs(module, everything):
    """(module, (count, rows, features, targets), options)"""
    pairs = itertools.product(module.SIZES, OPTIONS) if everything else zip(module.SIZES, itertools.cycle(OPTIONS))
    return [(module, *pair) for pair in pairs]


def sample(module, arch):
    """The architectures share out the block shapes."""
    shared = [job for job in jobs(module, False) if job[1] in getattr(module, "SAMPLED", module.SIZES)]
    widest = [(module, module.widest(arch), OPTIONS[0])] if hasattr(module, "widest") else []
    return widest + (shared[ARCHITECTURES.index(arch) :: len(ARCHITECTURES)] or shared[:1])


def run(module, size, options):
    """Meta tensors have sizes and strides, but take no memory."""
    (count, rows, features, targets), (dtype, weights, keywords) = size, options
    X, y = (torch.empty(count, rows, width, dtype=dtype, device="meta") for width in (features, targets))
    problem, _ = to_problem(X, y, weights and torch.empty(count, rows, dtype=weights, device="meta"), **keywords)
    if "nan_policy" in keywords:  # these also stand for other strides, and for a part of a batch
        problem = replace(problem, X=X.mT.contiguous().mT).select(torch.arange(count, device="meta"))
    module.launch(problem)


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
                facts = dict(
                    arch=arch, kernel=kernel.__name__, programs=programs, constants=constants, job=str(job[1:])
                )
                print(json.dumps(facts | resources(compiled)), flush=True)
            assert hashes.setdefault(variant, compiled.hash) == compiled.hash, "the guard takes two kernels for one"

        guard.launch = launch
        run(*job)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", type=int, nargs="+")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--sample", action="store_true")
    parser.add_argument("--only", choices=MODULES, help="one module of `variants`")
    given = parser.parse_args()
    modules = [importlib.import_module(f"{variants.__name__}.{name}") for name in MODULES if given.only in (None, name)]
    for arch in given.architectures:
        compile_for(arch, [job for m in modules for job in (sample(m, arch) if given.sample else jobs(m, given.all))])
