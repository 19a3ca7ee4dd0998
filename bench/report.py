"""Derive the tables and the plots in `docs` from `bench/results`, or print one suite's ratios and times."""

import math
import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

from . import crossover, results
from .suites import SUITES

DOCS = Path(__file__).parents[1] / "docs"
# Peers whose names start alike share a column, which shows the fastest of them.
FAMILIES = ("torch lstsq", "normal equations")


def by_case(suite):
    cases = defaultdict(dict)
    for row in results.read(suite):
        cases[row["case"]][row["contender"]] = row
    return cases


def fastest(rows, names):
    timed = [row for name, row in rows.items() if name.startswith(names) and row["best_ms"]]
    return min(timed, key=lambda row: float(row["best_ms"]), default=None)


def table(header, lines):
    return "\n".join("| " + " | ".join(line) + " |" for line in (header, ["---"] * len(header), *lines))


def digits(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def span(numbers):
    low, high = digits(min(numbers)), digits(max(numbers))
    return low if low == high else f"{low} to {high}"


def worst_error(rows):
    errors = [float(row["error"]) for row in rows]
    return "NaN" if any(map(math.isnan, errors)) else f"{max(errors):.0e}".replace("0e+00", "0")


def floors_table(suite):
    """A line for each floor, over the cases that have it."""
    cases, races = by_case(suite), defaultdict(list)
    for case in SUITES[suite].CASES:
        for floor in case.floors:
            if floor.ours in cases[case.name] and (peer := fastest(cases[case.name], floor.peers)):
                races[floor].append((cases[case.name][floor.ours], peer))
    lines = []
    for floor, pairs in races.items():
        ratios = [float(peer["best_ms"]) / float(ours["best_ms"]) for ours, peer in pairs]
        speed = f"**{digits(geometric_mean(ratios))}×**" + f" ({span(ratios)})" * (len(ratios) > 1)
        times, errors = span([float(ours["best_ms"]) for ours, _ in pairs]), map(worst_error, zip(*pairs, strict=True))
        lines.append([floor.label, " or ".join(floor.peers), speed, f"{digits(floor.ratio)}×", times, *errors])
    return table(["Job", "Peer", "Speed", "Floor", "Our ms", "Our error", "Its error"], lines) if lines else ""


def times_table(suite):
    cases = by_case(suite)
    names = dict.fromkeys(name for rows in cases.values() for name in rows)
    columns = list(dict.fromkeys(next((f for f in FAMILIES if name.startswith(f)), name) for name in names))

    def cell(rows, column):
        # A peer that is wrong stands aside for one of its family that is right.
        right = {name: row for name, row in rows.items() if row["best_ms"] and float(row["error"]) < 0.01}
        row = fastest(right, column) or fastest(rows, column)
        return f"{digits(float(row['best_ms']))} ({float(row['error']):.0e})" if row else ""

    lines = [
        [case, digits(float(next(iter(rows.values()))["read_ms"])), *(cell(rows, column) for column in columns)]
        for case, rows in cases.items()
    ]
    return table(["Case", "Read once", *columns], lines) if lines else ""


def machine(suite):
    return "\n".join(sorted({f"Measured on {row['hardware']}, with {row['software']}." for row in results.read(suite)}))


def resources_table(_):
    lines = [[r["case"], f"{r['value']} {r['unit']}", f"{r['limit']} {r['unit']}"] for r in results.read("resources")]
    return table(["What", "Measured", "Limit"], lines)


def sweep_table(_):
    def mean(ratio, count):
        return f"**{ratio}×** ({count})" if ratio else ""

    lines = [
        [r["case"], mean(r["long_mean"], r["long_count"]), mean(r["mean"], r["count"]), f"{r['worst']} to {r['best']}"]
        for r in results.read("sweep")
    ]
    return table(["Call", "Jobs of 10 ms or more", "All jobs", "Range"], lines)


def digits_table(_):
    rows = [{k: v for k, v in row.items() if k not in ("hardware", "software")} for row in results.read("digits")]
    return table(["Problem", *list(rows[0])[1:]], [list(row.values()) for row in rows])


def plot():
    cases = {
        name.removesuffix(", float32"): rows
        for name, rows in by_case("fit").items()
        if name.endswith("float32") and fastest(rows, "numpy lstsq") and fastest(rows, "normal")
    }
    figure, axes = plt.subplots(figsize=(8, 4.4), layout="constrained")
    for peer, marker in ("tlr auto", "o"), ("normal equations", "s"), ("torch lstsq", "^"), ("numpy lstsq", "x"):
        times = [float(fastest(rows, peer)["best_ms"]) for rows in cases.values()]
        axes.plot(times, list(cases), marker, label=peer.replace("tlr auto", "torchlinreg"))
    axes.set(xscale="log", xlabel="milliseconds (less is better)", title="One call, float32, on the CPU")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(DOCS / "benchmarks.png", dpi=110)


def main():
    """Fill in each `<!-- floors: suite -->` ... `<!-- end -->`, and likewise the other kinds."""
    makers = dict(floors=floors_table, times=times_table, machine=machine)
    makers |= dict(resources=resources_table, sweep=sweep_table, digits=digits_table)
    pattern = re.compile(r"(<!-- (\w+): (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in DOCS.glob("*.md"):
        page.write_text(pattern.sub(lambda m: f"{m[1]}{makers[m[2]](m[3])}\n{m[4]}", page.read_text()))
    plot()
    crossover.plot()


if __name__ == "__main__":
    print(floors_table(sys.argv[1]), times_table(sys.argv[1]), sep="\n\n") if sys.argv[1:] else main()
