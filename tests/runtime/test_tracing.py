"""Under a tracer, or on tensors without numbers, each call is right or refuses."""

import pickle

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import torchlinreg as tlr
from tests.calls import FITS, METHODS, call, data, models
from torchlinreg import kernels, sklearn
from torchlinreg.inputs.arguments import to_problem

pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated"),
]
ROWS = 24
TRACEABLE = {
    "fit", "fit with options", "pinv", "backward", "linear predict", "linear residuals", "linear mse", "linear r2",
    "groups predict of one", "rolling predict", "rolling residuals", "logistic predict", "logistic predict_proba",
    "perceptron decision_function", "multinomial predict_proba", "poisson predict", "lstsq", "lasso",
}  # fmt: skip
REFUSED = [name for name in FITS | METHODS if name not in TRACEABLE]


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, X, y):
        return self.function(X, y)


TRACERS = {
    "make_fx": lambda function, *inputs: make_fx(function)(*inputs),
    "pre_dispatch": lambda function, *inputs: make_fx(function, pre_dispatch=True)(*inputs),
    "jit": lambda function, *inputs: torch.jit.trace(function, inputs, check_trace=False),
    "export": lambda function, *inputs: torch.export.export(Function(function), inputs).module(),
}


def refusal():
    return pytest.raises((ValueError, TypeError), match="tracing")


@pytest.fixture(scope="module")
def fitted():
    return models(*data(ROWS))


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_is_right_on_new_data(fitted, tracer):
    names = sorted(TRACEABLE if tracer == "make_fx" else TRACEABLE - {"backward"})  # only it follows autograd

    def everything(X, y):
        return tuple(call(name, fitted, X, y) for name in names)

    graph, new = TRACERS[tracer](everything, *data(ROWS)), data(ROWS, seed=1)
    assert_close(
        dict(zip(names, graph(*new), strict=True)), dict(zip(names, everything(*new), strict=True)), equal_nan=True
    )


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_call_that_reads_its_data_refuses_a_tracer(fitted, tracer, name):
    with refusal():
        TRACERS[tracer](lambda X, y: call(name, fitted, X, y), *data(ROWS))


@pytest.mark.parametrize("name", FITS | METHODS)
@pytest.mark.parametrize("kind", ["meta", "fake", "real in fake mode"])
def test_tensors_without_numbers_give_shapes_or_are_refused(fitted, kind, name):
    mode, real = FakeTensorMode(allow_non_fake_inputs=True), (fitted, *data(ROWS))
    converters = {"meta": lambda t: t.to("meta"), "fake": mode.from_tensor, "real in fake mode": lambda t: t}
    inputs, want = tree_map(converters[kind], real), call(name, *real)
    with torch.enable_grad() if kind == "meta" else mode:
        if name in TRACEABLE:
            got = call(name, *inputs)
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
        else:
            with refusal():
                call(name, *inputs)


@pytest.mark.parametrize("name", FITS | METHODS)
def test_fake_tensors_outside_their_mode_are_refused(fitted, name):
    with refusal():
        call(name, fitted, *map(FakeTensorMode(allow_non_fake_inputs=True).from_tensor, data(ROWS)))


def test_real_data_does_not_mix_with_what_has_no_numbers(fitted):
    X, y = data(ROWS)
    for model in tree_map(FakeTensorMode(allow_non_fake_inputs=True).from_tensor, fitted).values():
        with refusal():
            model.predict(X, *[[0] * ROWS] * isinstance(model, tlr.GroupModel))
    with refusal():
        tlr.fit(X, y, ridge=torch.ones((), device="meta"))
    with refusal():
        tlr.fit_groups(X, y, torch.ones(ROWS, dtype=torch.int64, device="meta"))
    state = tlr.Accumulator().update(X, y).state_dict()
    with refusal():
        tlr.Accumulator().load_state_dict(tree_map(lambda t: t.to("meta") if torch.is_tensor(t) else t, state))


def test_a_refusal_leaves_summaries_streams_and_estimators_as_they_were(fitted):
    X, y = data(ROWS)
    summary, stream = tlr.summarize(X[None], y[None])[0], tlr.Accumulator().update(X, y)
    ridge, arrays = sklearn.Ridge().fit(X.numpy(), y.numpy()), (X.numpy(), y.numpy())
    before = pickle.loads(pickle.dumps((summary, stream, ridge)))
    for method in [
        lambda: summary.stderr, lambda: summary.pvalues, lambda: summary.f_pvalue, summary.conf_int, summary.to_frame,
        lambda: summary.t_test(y[:4]), summary.model.to_module, lambda: stream.update(X, y),
        lambda: stream.merge(stream), stream.fit, stream.state_dict, stream.all_reduce, lambda: ridge.fit(*arrays),
        lambda: ridge.predict(arrays[0]), fitted["groups"].to_frame,
    ]:  # fmt: skip
        with FakeTensorMode(allow_non_fake_inputs=True), refusal():
            method()
    assert_close(summary.pvalues, before[0].pvalues)
    assert_close(stream.fit().n_rows, before[1].fit().n_rows)
    assert_close(ridge.predict(arrays[0]), before[2].predict(arrays[0]))


@pytest.mark.parametrize("name", ["fit_groups", "ridge_cv", "groups labels"])
def test_functionalize_is_refused(fitted, name):
    with refusal():
        torch.func.functionalize(lambda X, y: call(name, fitted, X, y))(*data(ROWS))


def test_no_kernel_runs_under_a_tracer():
    with refusal():
        make_fx(lambda X, y: kernels.load("cpu").moments(to_problem(X, y)[0]))(*data(ROWS))


def loss(X, y):
    return tlr.fit(X, y).predict(X).square().sum()


def squared_gradient(X, y):
    return torch.func.grad(loss)(X, y).square().sum()


@pytest.mark.parametrize("tracer, function", [("make_fx", loss), ("export", loss), ("make_fx", squared_gradient)])
def test_derivatives_of_a_traced_graph(tracer, function):
    graph, (X, y) = TRACERS[tracer](function, *data(ROWS)), data(ROWS, seed=1)
    with refusal():
        torch.func.grad(graph)(X, y)
    with refusal(), forward_ad.dual_level():
        graph(forward_ad.make_dual(X, X.sin()), y)
    X.requires_grad_()
    assert_close(torch.autograd.grad(graph(X, y), X), torch.autograd.grad(function(X, y), X))


@pytest.mark.parametrize("number", [float, int, np.float64])
def test_a_ridge_that_changes_is_not_compiled_again(number):
    def step(X, y, ridge):
        return tlr.fit(X, y, ridge=ridge).coef

    torch.compiler.reset()
    counter, (X, y) = CompileCounterWithBackend("aot_eager"), data(ROWS)
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for ridge in map(number, np.linspace(30, 2, 12)):
        assert_close(compiled(X, y, ridge), step(X, y, ridge), rtol=1e-12, atol=0)
    assert counter.frame_count <= 2


def test_calls_that_break_the_graph_do_not_share_a_recompile_limit(fitted):
    def everything(X, y):
        return [FITS[name](X, y) for name in REFUSED if name in FITS]

    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=3, fail_on_recompile_limit_hit=True):
        assert_close(torch.compile(everything, backend="eager")(*data(ROWS)), everything(*data(ROWS)), equal_nan=True)
