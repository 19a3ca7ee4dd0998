"""Write lanes out to the result tensors, one problem after another."""

from ..simd.job import DOUBLE, SINGLE
from ..simd.stage import stage
from ..simd.vector import LANES, Vectors, doubles, integers, singles, splat


@stage
def write(address: int, kind: int, start: int, step: int, lanes: int, values: Vectors, count: int) -> None:
    """out[start + lane * step + i] = values[i][lane], for lane < lanes and i < count."""
    for i in range(count):
        value = doubles(values + i)
        if kind == SINGLE:
            for lane in range(LANES):
                if lane < lanes:
                    singles(address)[start + lane * step + i] = value[lane]
        elif kind == DOUBLE:
            for lane in range(LANES):
                if lane < lanes:
                    doubles(address)[start + lane * step + i] = value[lane]
        else:
            for lane in range(LANES):
                if lane < lanes:
                    integers(address)[start + lane * step + i] = value[lane]


@stage
def read(address: int, start: int, step: int, lanes: int, values: Vectors, count: int) -> None:
    """The reverse of `write`, from doubles. Lanes past the last repeat it."""
    for i in range(count):
        values[i] = splat(doubles(address)[start + i])
        for lane in range(LANES if lanes > 1 else 0):
            doubles(values + i)[lane] = doubles(address)[start + min(lane, lanes - 1) * step + i]
