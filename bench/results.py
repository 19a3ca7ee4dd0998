"""The latest rows of each suite, as CSV."""

import csv
import os
import platform
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch
from cpuinfo import get_cpu_info
from threadpoolctl import threadpool_info

FOLDER = Path(os.environ.get("BENCH_RESULTS") or Path(__file__).parent / "results")


def read(name):
    path = FOLDER / f"{name}.csv"
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def update(name, rows):
    """Replace all the rows of the cases that have run, so that a ratio never spans two runs."""
    fresh, machine = {row["case"] for row in rows}, describe_machine(rows[0].get("device", "cpu"))
    rows = [row for row in read(name) if row["case"] not in fresh] + [row | machine for row in rows]
    with (FOLDER / f"{name}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[-1]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


@cache
def describe_machine(device):
    cpu = get_cpu_info()
    vectors = next((flag for flag in ("avx512f", "avx2", "asimd") if flag in cpu["flags"]), "no SIMD")
    hardware = f"{cpu.get('brand_raw', platform.machine())} ({vectors}), {torch.get_num_threads()} threads"
    blas = {pool["architecture"] for pool in threadpool_info() if pool["internal_api"] == "openblas"}
    software = [
        f"{package} {version(package)}" for package in ("torch", "numpy", "numba" if device == "cpu" else "triton")
    ]
    return {
        "hardware": hardware if device == "cpu" else f"{torch.cuda.get_device_name()}; {hardware}",
        "software": ", ".join(software + [f"OpenBLAS kernel {kernel}" for kernel in sorted(blas)]),
    }
