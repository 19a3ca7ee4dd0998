"""Check a GPU in stages, within a time limit. It installs nothing, and needs neither make nor a network.

    python -m bench.card                           all stages
    python -m bench.card fit --out results/h100    some of them

Each stage is a run of pytest that writes its rows as it goes. If it fails or runs out of time, the next
still runs. The exit status is 0 only if every stage has passed and finished.
"""

import argparse
import contextlib
import csv
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[1]
DESCRIBE_CARD = "import torch, triton; print(torch.cuda.get_device_name(), torch.__version__, triton.__version__)"
# Most of a test's time goes into compiling its kernels, which several processes share.
PARALLEL = ["-n", "auto", "--maxprocesses", "12", "--dist", "worksteal", "-p", "no:benchmark"]
ON_THE_GPU = ["-k", "(cuda or triton) and not test_compiles"]
AGREEMENT = "tests/kernels/cuda/test_agreement.py"
# These use torch's scatters and running sums, or ask for the same bits, where deterministic mode could hide a fault.
AS_USERS_RUN = [
    f"tests/{name}.py"
    for name in ("kernels/cuda/test_device", "test_groups", "test_rolling", "test_streaming", "inference/test_summary")
]


class Run(NamedTuple):
    stage: str
    share: int  # of the time
    arguments: list[str]
    suite: str = ""


def speed(suite):
    return ["bench/test_speed.py", "--benchmark-quiet", "--benchmark-columns=min,median,rounds"], suite


RUNS = [
    Run("agreement", 60, [AGREEMENT, "--no-deterministic", "-k", "cuda-triton", *PARALLEL]),
    Run("fit", 150, *speed("cuda")),
    Run("tests", 80, [*AS_USERS_RUN, "--no-deterministic", *ON_THE_GPU, *PARALLEL]),
    Run("tests", 170, ["tests", *(f"--ignore={path}" for path in AS_USERS_RUN), *ON_THE_GPU, *PARALLEL]),
    Run("others", 90, *speed("cuda_others")),
]
STAGES = list(dict.fromkeys(run.stage for run in RUNS))


def start(run, seconds, out, environment):
    """How the run ended. Its output goes to the log."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "bench.outcomes", "--continue-on-collection-errors"]
    command += ["--tb=short", "-W", "ignore::DeprecationWarning", f"--outcomes={out / 'outcomes.csv'}"]
    environment = environment | {"PYTHONUNBUFFERED": "1"} | ({} if run.suite else {"OMP_NUM_THREADS": "1"})
    with (out / "card.log").open("a") as log:
        process = psutil.Popen([*command, *run.arguments], cwd=ROOT, env=environment, stdout=log, stderr=log)
        try:
            return "passed" if process.wait(seconds) == 0 else "FAILED"
        except psutil.TimeoutExpired:
            return "OUT OF TIME"
        finally:  # pytest's workers too, or they would share the card with the next stage
            with contextlib.suppress(psutil.NoSuchProcess):
                for running in [*process.children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        running.kill()


def outcomes(out):
    with (out / "outcomes.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)}")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all the stages together")
    parser.add_argument("--out", type=Path, default=ROOT / "bench" / "results", help="the folder for the rows")
    parser.add_argument("--shrink", type=int, default=1, help="divide the benchmarks' data, for a small card")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"no stage is named {', '.join(unknown)}; choose from {', '.join(STAGES)}")
    deadline, out = time.monotonic() + 60 * options.minutes, options.out.resolve()

    if subprocess.run([sys.executable, "-c", DESCRIBE_CARD]).returncode:
        return "This check needs an NVIDIA GPU, torch's CUDA build and Triton."
    out.mkdir(parents=True, exist_ok=True)
    (out / "card.log").write_text("")
    (out / "outcomes.csv").write_text("test,outcome,seconds,note\n")
    runs, endings = [run for run in RUNS if run.stage in (options.stages or STAGES)], set()
    for number, run in enumerate(runs):  # the time that a run leaves goes to the later ones
        began, earlier = time.monotonic(), len(outcomes(out))
        seconds = max(0, deadline - began) * run.share / sum(later.share for later in runs[number:])
        environment = os.environ | dict(
            BENCH_RESULTS=str(out), BENCH_SUITES=run.suite, BENCH_SHRINK=str(options.shrink)
        )
        ending = start(run, seconds, out, environment)
        rows = outcomes(out)[earlier:]
        counts = ", ".join(f"{count} {name}" for name, count in Counter(row["outcome"] for row in rows).items())
        print(f"{run.stage}: {ending} after {time.monotonic() - began:.0f} s ({counts or 'no rows'})", flush=True)
        for row in [row for row in rows if row["outcome"] == "failed"][:5]:
            print(f"    {row['test']}: {row['note']}", flush=True)
        if run.suite:
            subprocess.run([sys.executable, "-m", "bench.report", run.suite], cwd=ROOT, env=environment)
        endings.add(ending)
    print(f"The rows and the log are in {out}")
    return int(endings != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
