"""What the peers of groups, windows and streams share: rows as a user would prepare them for normal equations."""

import torch

from .fit import RIGHT, tensor_of

# LU is the quicker for small matrices. On a batch of large ones MKL's fails after `torch.set_num_threads`.
MAX_LU_TERMS = 100


def design(case, X, y, weights, dtype=None):
    """A = [X 1] (B, N, D + 1), A times the weights, and y (B, N, K). Omitted rows get weight 0."""
    X, y = tensor_of(X).to(dtype), tensor_of(y).to(dtype)
    if case.option == "omit":
        weights, X = ~X.isnan().any(-1), X.nan_to_num()
    A = torch.nn.functional.pad(X, (0, 1), value=1.0)
    return A, A if weights is None else A * weights[..., None], y[..., None] if case.targets == 1 else y


def solve(case, gram, right):
    """The slopes (..., D, K), by the pseudo-inverse where the design has low rank."""
    if case.option == "ridge":
        gram.diagonal(0, -2, -1)[..., :-1] += 1
    elif case.design == "low rank":
        return (torch.linalg.pinv(gram, hermitian=True, rtol=1e-6 if gram.itemsize == 4 else 1e-13) @ right)[
            ..., :-1, :
        ]
    if gram.shape[-1] > MAX_LU_TERMS:
        return torch.cholesky_solve(right, torch.linalg.cholesky_ex(gram).L)[..., :-1, :]
    return torch.linalg.solve_ex(gram, right).result[..., :-1, :]


def in_each_dtype(name, case, peer):
    """`peer(dtype)` in the data's own dtype, and in float64 in case that is not enough."""
    own = {} if case.dtype is torch.float64 else {name: lambda: peer(torch.float32)}
    return own | {f"{name}, float64": lambda: peer(torch.float64)}


def has_same_slopes(model, slopes):
    """Wherever the model has an answer, and enough rows to determine it."""
    coef = model.coef.reshape(slopes.shape)
    asked = (model.n_rows.reshape(coef[..., 0, :].shape) > coef.shape[-2] + 2) & ~coef[..., 0, :].isnan()
    return ((slopes - coef).norm(dim=-2) <= RIGHT[coef.dtype] * (1 + coef.norm(dim=-2)))[asked].all()


def polars_frame(X, y, **more):
    """The frame, the expression that fits y, and those of the features."""
    import polars
    import polars_ols  # noqa: F401  (it adds `least_squares` to polars' expressions)

    columns = {f"x{j}": column.double().contiguous().numpy() for j, column in enumerate(X.T)}
    frame = polars.DataFrame(columns | {"y": y.double().contiguous().numpy()} | more)
    return frame, polars.col("y").least_squares, [polars.col(name) for name in columns]


def polars_slopes(frame):
    return torch.from_numpy(frame["coefficients"].struct.unnest().to_numpy(writable=True)[:, :-1, None])


def suits_polars(case):
    """It has one target and no batch, and its threads cannot be changed once it has started."""
    return case.batch == case.targets == 1 and case.option == "plain" and case.threads > 1 and case.dtype.itemsize > 2


def standard_errors(sums):
    """The slopes' (..., D, 1), from the sums (..., D + 2, D + 2) of the products of unweighted rows [X 1 y]."""
    gram, right = sums[..., :-1, :-1], sums[..., :-1, -1:]
    inverse = torch.linalg.inv_ex(gram).inverse
    variance = (sums[..., -1:, -1:] - right.mT @ inverse @ right) / (gram[..., -1:, -1:] - gram.shape[-1])
    return (variance * inverse.diagonal(0, -2, -1)[..., :-1, None]).sqrt()


def suits_errors(case):
    return case.targets == 1 and case.option == "plain" and case.features < MAX_LU_TERMS


def has_same_errors(ours, theirs):
    """Wherever we have one."""
    gaps = (theirs[..., 0] / ours[..., 1:] - 1).abs()
    return ((gaps <= RIGHT[ours.dtype]) | ours[..., 1:].isnan()).all()


def products(case, X, y, dtype):
    """(B, N, D + 2, D + 2): those of each row [X 1 y]."""
    A, _, y = design(case, X, y, None, dtype)
    rows = torch.cat([A, y], -1)
    return rows[..., None] * rows[..., None, :]
