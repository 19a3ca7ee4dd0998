"""Forward plus backward, in float32. Errors are those of the gradients, against the peer in float64."""

from functools import partial

import torch

import torchlinreg as tlr

from ..cases import SHRINK, Case, Floor, Job


def with_ones(X):
    return torch.cat([X, torch.ones_like(X[..., :1])], -1)


def learned_weights():
    count = max(2, 4096 // SHRINK)
    return dict(X=torch.randn(count, 128, 6), y=torch.randn(count, 128), weights=torch.rand(count, 128))


def our_weighted(X, y, weights):
    model = tlr.fit(X, y, weights=weights)
    return model.coef.square().sum() + model.intercept.square().sum()


def weighted_normal(X, y, weights, solve):
    A = with_ones(X)
    left = (A * weights[..., None]).mT
    return solve(left @ A, left @ y[..., None]).square().sum()


def by_cholesky(gram, right):
    return torch.cholesky_solve(right, torch.linalg.cholesky_ex(gram).L)


def depth_maps():
    x = torch.rand(16, max(16, 307_200 // SHRINK))
    return dict(x=x, y=2 * x + 1 + 0.1 * torch.randn_like(x), mask=torch.rand_like(x) > 0.2)


def our_scale_and_shift(x, y, mask, aligned=False):
    model = tlr.fit(x[..., None], y, weights=mask)
    if aligned:
        return (model.predict(x[..., None]) - y).square().mul(mask).sum()
    return model.coef.square().sum() + model.intercept.square().sum()


def cramer(x, y, mask, aligned=False):
    masked = mask * x
    xx, sx, n, xy, sy = (t.sum(-1, keepdim=True) for t in (masked * x, masked, mask.to(x.dtype), masked * y, mask * y))
    determinant = xx * n - sx * sx
    scale, shift = (n * xy - sx * sy) / determinant, (xx * sy - sx * xy) / determinant
    return (scale * x + shift - y).square().mul(mask).sum() if aligned else scale.square().sum() + shift.square().sum()


def episodes():
    return dict(X=torch.randn(8, 75, 640), y=torch.eye(5)[torch.arange(75) % 5].repeat(8, 1, 1))


def our_ridge_head(X, y):
    return tlr.fit(X, y, ridge=50.0, intercept=False).coef.square().sum()


def dual_ridge(X, y, solve):
    return (X.mT @ solve(X @ X.mT + 50.0 * torch.eye(X.shape[-2], device=X.device), y)).square().sum()


def case(name, make, learned, losses, ratio, device):
    """`learned` names the inputs that get gradients. `losses` has ours first."""

    def step(loss, data):
        return torch.autograd.grad(loss(**data), [data[key] for key in learned])

    def leaves(data, dtype):
        data = {key: t.detach().to(device, dtype if t.is_floating_point() else None) for key, t in data.items()}
        return {key: t.requires_grad_(key in learned) for key, t in data.items()}

    def build():
        data = leaves(make(), torch.float32)
        truth = step([*losses.values()][1], leaves(data, torch.float64))

        def error(found):
            return max(((got - want).norm() / want.norm()).item() for got, want in zip(found, truth, strict=True))

        return Job(list(data.values()), error, data)

    contenders = {label: lambda data, loss=loss: partial(step, loss, data) for label, loss in losses.items()}
    floors = [Floor(f"{name}, {device}", "tlr auto", ("by hand",), ratio)] if ratio and device == "cpu" else []
    return Case(f"{name}, {device}", build, contenders, 2e-6, floors, device)


def cases(device):
    def solves(loss):
        return {
            "by hand, solve": partial(loss, solve=torch.linalg.solve),
            "by hand, Cholesky": partial(loss, solve=by_cholesky),
        }

    weighted = {"tlr auto": our_weighted, **solves(weighted_normal)}
    yield case("learned weights", learned_weights, ["weights"], weighted, 3, device)
    yield case("learned weights and X", learned_weights, ["X", "weights"], weighted, 3, device)
    losses = {"tlr auto": our_scale_and_shift, "by hand, Cramer's rule": cramer}
    yield case("masked scale and shift", depth_maps, ["x"], losses, 3, device)
    losses = {label: partial(loss, aligned=True) for label, loss in losses.items()}
    yield case("the same with the loss on every pixel", depth_maps, ["x"], losses, None, device)
    yield case("ridge head", episodes, ["X"], {"tlr auto": our_ridge_head, **solves(dual_ridge)}, 0.7, device)


def low_rank(rows, features, rank):
    """The backward pass alone, through a wide design of low rank and through a healthy one."""

    def build():
        y, low = torch.randn(rows), torch.randn(rows, rank) @ torch.randn(rank, features)
        designs = {"low rank": low, "full rank": torch.randn(rows, features)}

        def error(result):
            X = designs[result[0]].detach().double().requires_grad_()
            coef = torch.linalg.pinv(X - X.mean(0), rtol=1e-5) @ y.double()
            (wanted,) = torch.autograd.grad(coef.square().sum(), X)
            return ((result[1] - wanted).norm() / wanted.norm()).item()

        return Job([low, y], error, (designs, y))

    def backward(kind, data):
        X = data[0][kind].requires_grad_()
        loss = tlr.fit(X, data[1]).coef.square().sum()
        return lambda: (kind, *torch.autograd.grad(loss, X, retain_graph=True))

    contenders = {f"tlr, {kind}": partial(backward, kind) for kind in ("low rank", "full rank")}
    floor = Floor("backward through a wide problem of low rank", "tlr, low rank", ("tlr, full rank",), 1 / 5)
    return Case(f"backward through {rows}×{features:,} of rank {rank}, cpu", build, contenders, 2e-6, [floor])


CASES = [*cases("cpu"), low_rank(360, 5000, 140)]
