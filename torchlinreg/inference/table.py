"""A summary as text."""

from ..inputs.axes import Names

# A batch prints this many of its fits, and a fit this many of its parameters.
MAX_FITS = 3
MAX_PARAMETERS = 100


def of_fit(title: list[str], facts: list[float], names: Names, columns: dict[str, list[float]]) -> str:
    rows, df_resid, residual_std, r2, adj_r2, fvalue, f_pvalue = facts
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
    lines.append(f"{rows:,} rows, {df_resid:,} residual degrees of freedom, residual std {residual_std:.5g}")
    lines.append(f"R² {r2:.4f}, adjusted {adj_r2:.4f}, F {fvalue:.4g} (p {f_pvalue:.3g})")
    return "\n".join(lines)


def of_batch(cov: str, total: int, blocks: list[str]) -> str:
    heading = f"Least squares{f', {total:,} fits' * (total != 1)}: {cov} standard errors, 95% intervals"
    rest = [f"... and {total - len(blocks):,} more fits; index the summary, or see to_frame()"] * (total > len(blocks))
    return "\n\n".join([heading, *blocks, *rest])
