"""From a long frame of firms and years to a frame of rolling betas with their t-values.

The data is Grunfeld's yearly investment of 11 American firms from 1935 to 1954, as restored by Kleiber and Zeileis.
It is in the public domain, and ships with statsmodels.
"""

from statsmodels.datasets import grunfeld

import torchlinreg as tlr

panel = grunfeld.load_pandas().data.astype({"year": int}).set_index(["firm", "year"], drop=False)
X, y = panel[["value", "capital"]], panel["invest"]

# Each row gets the regression on its own firm's last ten years. The rows could come in any order.
summary = tlr.summarize_rolling(X, y, groups=panel["firm"], times=panel["year"], span=10, min_rows=10)

betas = summary.model.to_frame()[X.columns]
betas[[f"t({name})" for name in X.columns]] = summary.tvalues[:, 1:].numpy()  # column 0 is the intercept's
print("IBM, over the ten years up to each:", betas.loc["IBM"].dropna().to_string(float_format="%.3f"), sep="\n")

print("\nEach firm's last ten years:", summary.model.latest().to_frame().round(3), sep="\n")

# With lag=1, each year is predicted by the fit that ends the year before.
print(f"\nR² in sample {summary.model.r2(X, y):.3f}, one year ahead {summary.model.r2(X, y, lag=1):.3f}")
