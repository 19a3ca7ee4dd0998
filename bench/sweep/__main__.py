"""python -m bench.sweep SEED prints each ratio, the worst last, and then a summary for each call."""

import argparse
import importlib
import random
from statistics import geometric_mean

import torch

from .. import results
from .timing import THREADS, use_threads

FAMILIES = "fit lstsq training penalties groups rolling streams ridge_cv summary classifiers losses estimators descent"
LONG_JOB = 0.01  # seconds that either side takes. Shorter calls mostly show their fixed costs.

parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
parser.add_argument("seed", type=int)
parser.add_argument("families", nargs="*", default=FAMILIES.split(), help=f"any of: {FAMILIES}")
parser.add_argument("--cases", type=int, default=60, help="for each family")
parser.add_argument("--megabytes", type=int, default=100, help="of float32 data in the largest case")
parser.add_argument("--record", action="store_true", help="write the summary to bench/results/sweep.csv")
settings = parser.parse_args()

rows = []
for family in settings.families:
    measure = importlib.import_module(f"bench.sweep.{family}").measure
    for number in range(settings.cases):
        rng = random.Random(f"{settings.seed} {family} {number}")
        torch.manual_seed(rng.getrandbits(32))
        rows += measure(rng, settings.megabytes * 250_000)
print(*sorted(rows, key=lambda row: -row.ratio), sep="\n")
summary = []
for call in dict.fromkeys(row.call for row in rows):
    ratios = [row.ratio for row in rows if row.call == call]
    long = [row.ratio for row in rows if row.call == call and max(row.ours, row.theirs) >= LONG_JOB]
    mean, slower = geometric_mean(ratios), sum(ratio < 1 for ratio in ratios)
    of_long = f"{geometric_mean(long):.3g}" if long else ""
    print(f"{call}: {mean:.2f}× in the geometric mean; slower in {slower} of {len(ratios)} cases", end="; ")
    print(f"{of_long}× in the {len(long)} long ones" if long else "none is long")
    summary.append(dict(case=call, seed=settings.seed, count=len(ratios), slower=slower, mean=f"{mean:.3g}"))
    summary[-1] |= dict(worst=f"{min(ratios):.3g}", best=f"{max(ratios):.3g}", long_count=len(long), long_mean=of_long)
if settings.record:
    use_threads(THREADS)
    results.update("sweep", summary)
