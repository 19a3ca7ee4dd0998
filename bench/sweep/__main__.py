"""python -m bench.sweep SEED prints each ratio, the worst last, and then a summary for each call."""

import argparse
import importlib
import random
from itertools import groupby
from statistics import geometric_mean

import torch

FAMILIES = ["fit", "training", "summary", "classifiers", "estimators", "descent"]
FAMILIES += ["groups", "rolling", "streams", "ridge_cv"]

parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
parser.add_argument("seed", type=int)
parser.add_argument("families", nargs="*", default=FAMILIES, help=f"any of {', '.join(FAMILIES)}")
parser.add_argument("--cases", type=int, default=60, help="for each family")
parser.add_argument("--megabytes", type=int, default=100, help="of float32 data in the largest case")
settings = parser.parse_args()

rows = []
for family in settings.families:
    measure = importlib.import_module(f"bench.sweep.{family}").measure
    for number in range(settings.cases):
        rng = random.Random(f"{settings.seed} {family} {number}")
        torch.manual_seed(rng.getrandbits(32))
        rows += measure(rng, settings.megabytes * 250_000)
print(*sorted(rows, key=lambda row: -row.ratio), sep="\n")
for call, same in groupby(sorted(rows), key=lambda row: row.call):
    ratios = [row.ratio for row in same]
    slower = sum(ratio < 1 for ratio in ratios)
    print(f"{call}: {geometric_mean(ratios):.2f}× in the geometric mean; slower in {slower} of {len(ratios)} cases")
