"""On a device without float64, each call gives the CPU's answer and returns it to that device."""

import pytest
import torch
from torch import Tensor

import torchlinreg as tlr
from tests import calls

MPS = torch.device("mps", 0)


class OnMps(Tensor):
    """Host memory that claims to be Apple's, and like that has no float64 and cannot be read by a CPU kernel."""

    device, is_cpu = MPS, False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        assert function not in (Tensor.data_ptr, Tensor.numpy) and getattr(result, "dtype", None) is not torch.float64
        return result


@pytest.fixture
def mps(monkeypatch):
    if not torch.backends.mps.is_available():
        to, kinds = Tensor.to, {MPS: OnMps, torch.device("cpu"): Tensor}

        def move(tensor, *where, **options):
            if len(where) == 1 and isinstance(where[0], torch.device) and MPS in (where[0], tensor.device):
                with torch._C.DisableTorchFunctionSubclass():
                    return tensor.as_subclass(kinds[where[0]])
            return to(tensor, *where, **options)

        monkeypatch.setattr(Tensor, "to", move)
    return MPS


@pytest.fixture(scope="module")
def data():
    return [t.float() for t in calls.data(30)]


def assert_returned(result, expected):
    assert result.device.type == ("cpu" if expected.dtype is torch.float64 else "mps")
    torch.testing.assert_close(result.to(expected.device), expected, equal_nan=True)


# The two left out make and move tensors of their own.
@pytest.mark.parametrize("name", [name for name in calls.FITS | calls.METHODS if name not in ("pinv", "groups labels")])
def test_every_call(name, data, mps):
    moved = [t.to(mps) for t in data]
    expected, result = (calls.call(name, name in calls.METHODS and calls.models(*d), *d) for d in (data, moved))
    assert_returned(result, expected)


@pytest.mark.parametrize(
    "member",
    [
        lambda s, X: s.model.coef,
        lambda s, X: s.pvalues,
        lambda s, X: s.t_test("x0").stderr,
        lambda s, X: s.loc[1].conf_int(),
        lambda s, X: s[2].predict(X).stderr,
        lambda s, X: s.detach().r2,
    ],
)
def test_a_summary_keeps_its_float64_on_the_host(member, data, mps):
    expected, result = (
        member(tlr.summarize_groups(X, y, calls.labels(30)), X) for X, y in (data, [t.to(mps) for t in data])
    )
    assert_returned(result, expected)


def test_an_accumulator_remembers_the_device_of_its_pieces(data, mps):
    accumulator = tlr.Accumulator()
    assert accumulator.update(*(t.to(mps) for t in data)) is accumulator
    assert_returned(tlr.Accumulator().merge(accumulator).fit().coef, tlr.fit(*data).coef)


def test_the_model_of_a_failed_fit_returns_too(data, mps):
    with pytest.raises(tlr.ConvergenceError) as caught:
        tlr.fit_logistic(data[0].to(mps), data[0][:, 0].to(mps) > 0)
    assert caught.value.model.coef.device == mps
