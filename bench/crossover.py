"""Draw `docs/descent.png`: at which sizes and condition numbers descent, the closed form and NumPy each win."""

from pathlib import Path

import matplotlib.pyplot as plt

from . import results
from .suites.descent import CONDITIONS, SHAPES, name_of

PICTURE = Path(__file__).parents[1] / "docs" / "descent.png"
LINES = {
    "tlr gd": ("gradient descent", "o-"),
    "tlr auto": ("closed form", "s-"),
    "normal equations numpy": ("NumPy's normal equations", "x--"),
}


def plot():
    times = {(row["case"], row["contender"]): float(row["best_ms"] or "nan") for row in results.read("descent")}
    if not times:
        return
    figure, panels = plt.subplots(1, len(SHAPES), figsize=(9, 3.6), sharey=True, layout="constrained")
    for axes, shape in zip(panels, SHAPES, strict=True):
        for contender, (label, style) in LINES.items():
            found = [times.get((name_of(shape, kappa), contender), float("nan")) for kappa in CONDITIONS]
            axes.loglog(CONDITIONS, found, style, label=label)
        axes.set(title=f"{shape[0]:,} × {shape[1]:,}", xlabel="condition number")
        axes.set_xticks(CONDITIONS, map(str, CONDITIONS))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("milliseconds (less is better)")
    figure.suptitle("One float32 fit on the CPU")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(PICTURE, dpi=110)
    plt.close(figure)
