"""A summary as text, and the index of its frame."""

from typing import Any

import numpy as np

from ..inputs.axes import Names
from .records import Kind

# A batch prints this many of its fits, and a fit this many of its parameters.
MAX_FITS = 3
MAX_PARAMETERS = 100

# The members that are printed below the parameters.
FACTS = "df_resid", "residual_std", "r2", "adj_r2", "fvalue", "f_pvalue"
HEADINGS = dict(gaussian="Least squares", logistic="Logistic regression", poisson="Poisson regression")
LEAST_SQUARES = (
    "{rows:,} rows, {df_resid:,} residual degrees of freedom, residual std {residual_std:.5g}\n"
    "R² {r2:.4f}, adjusted {adj_r2:.4f}, F {fvalue:.4g} (p {f_pvalue:.3g})"
)
LIKELIHOOD = (
    "{rows:,} rows, {df_resid:,} residual degrees of freedom\n"
    "log-likelihood {log_likelihood:.6g}, χ² {chi2:.4g} (p {f_pvalue:.3g})"
)


def of_fit(title: list[str], facts: dict[str, float], names: Names, columns: dict[str, list[float]], kind: Kind) -> str:
    cells = [["", *columns]]
    cells += [
        [str(name), *(f"{column[line]:.{3 if key in ('t', 'p') else 5}g}" for key, column in columns.items())]
        for line, name in enumerate(names[:MAX_PARAMETERS])
    ]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = [f"[{', '.join(title)}]"] if title else []
    lines += ["  ".join([name.ljust(first), *map(str.rjust, values, widths)]) for name, *values in cells]
    if len(names) > MAX_PARAMETERS:
        lines.append(f"... and {len(names) - MAX_PARAMETERS:,} more parameters; see to_frame()")
    facts = facts | dict(df_resid=round(facts["df_resid"], 2))
    return "\n".join([*lines, (LEAST_SQUARES if kind.family == "gaussian" else LIKELIHOOD).format(**facts)])


def of_batch(kind: Kind, total: int, blocks: list[str]) -> str:
    what = HEADINGS[kind.family] + " with a ridge" * kind.penalised
    heading = f"{what}{f', {total:,} fits' * (total != 1)}: {kind.cov} standard errors, 95% intervals"
    rest = [f"... and {total - len(blocks):,} more fits; index the summary, or see to_frame()"] * (total > len(blocks))
    return "\n\n".join([heading, *blocks, *rest])


def product(pandas: Any, indexes: list[Any]) -> Any:
    """A MultiIndex of all combinations, which keeps the levels of each index. Those without a name are the batch's."""
    levels, codes, names = [], [], []
    for index, places in zip(indexes, np.indices([len(index) for index in indexes]), strict=True):
        index = index if index.nlevels > 1 else pandas.MultiIndex.from_arrays([index])
        levels += index.levels
        codes += [own[places.ravel()] for own in index.codes]
        unnamed = ["problem"] if index.nlevels == 1 else [f"problem_{axis}" for axis in range(index.nlevels)]
        names += [default if name is None else name for name, default in zip(index.names, unnamed, strict=True)]
    return pandas.MultiIndex(levels, codes, names=names, verify_integrity=False)
