"""The product of two matrices in the work space, with vectors along the lines of the result."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .loads import prefetch
from .stage import stage
from .vector import I32, I64, LANES, Doubles, Vectors, lowered, shuffle

# LANES * WIDTH sums and WIDTH + 1 operands fill the 32 or 16 registers.
WIDTH = 3
# A single line takes more, or each sum would wait for its last term.
LINE_WIDTH = 8
_FUSE = ("contract",)
_KINDS = {types.float64: ir.VectorType(ir.DoubleType(), LANES), types.float32: ir.VectorType(ir.FloatType(), 2 * LANES)}


def _emit_block(b: Any, kind: Any, height: int, width: int, arguments: Any) -> None:
    def broadcast(scalar: Any) -> Any:
        one = b.insert_element(kind(None), b.fptrunc(scalar, kind.element), I32(0))
        return shuffle(b, one, one, [0] * kind.count)

    left, line_step, depth_step, right, right_step, depth, out, out_step, sign, keep = arguments
    right, out = b.bitcast(right, kind.as_pointer()), b.bitcast(out, kind.as_pointer())
    sums = {(i, v): cgutils.alloca_once_value(b, kind(None)) for i in range(height) for v in range(width)}
    with b.if_then(b.icmp_signed(">", depth, I64(2 * LANES))):  # `out` may be far away, and there is time to fetch it
        for i, v in sums if height == LANES else ():
            prefetch(b, b.ptrtoint(b.gep(out, [b.add(b.mul(out_step, I64(i)), I64(v))]), I64))
    lines = [b.gep(left, [b.mul(line_step, I64(i))]) for i in range(height)]
    with cgutils.for_range(b, depth) as loop:
        line, along = b.gep(right, [b.mul(loop.index, right_step)]), b.mul(loop.index, depth_step)
        factors = [b.load(b.gep(line, [I64(v)])) for v in range(width)]
        for (i, v), total in sums.items():
            if v == 0:
                value = broadcast(b.load(b.gep(lines[i], [along])))
            b.store(b.fadd(b.load(total), b.fmul(value, factors[v], flags=_FUSE), flags=_FUSE), total)
    with b.if_else(keep) as branches:
        for branch, adding in zip(branches, (True, False), strict=True):
            with branch:
                for (i, v), total in sums.items():
                    place = b.gep(out, [b.add(b.mul(out_step, I64(i)), I64(v))])
                    term = b.fmul(b.load(total), broadcast(sign), flags=_FUSE)
                    b.store(b.fadd(b.load(place), term, flags=_FUSE) if adding else term, place)


@intrinsic
def multiply_block(_: Any, height: Any, width: Any, arguments: Any) -> Any:
    """`multiply` for a block that fits into the registers. If `left` is float32, so are the vectors' numbers."""
    kind = _KINDS[arguments[0].dtype]

    def emit(b: Any, height: Any, width: Any, arguments: Any) -> None:
        values, done = cgutils.unpack_tuple(b, arguments), b.append_basic_block()
        switch = b.switch(b.add(b.mul(height, I64(LINE_WIDTH)), width), done)
        for lines, most in (LANES, WIDTH), (LANES // 2, WIDTH), (1, LINE_WIDTH):
            for vectors in range(1, most + 1):
                switch.add_case(I64(lines * LINE_WIDTH + vectors), block := b.append_basic_block())
                b.position_at_end(block)
                _emit_block(b, kind, lines, vectors, values)
                b.branch(done)
        b.position_at_end(done)

    return lowered(types.void(types.int64, types.int64, arguments), emit)


@stage
def multiply(
    left: Doubles, line_step: int, depth_step: int, right: Vectors, right_step: int, out: Vectors, out_step: int,
    height: int, depth: int, width: int, sign: float, keep: bool,
) -> None:  # fmt: skip
    """out[i, v] = (out[i, v] if keep) + sign * sum(left[i, p] * right[p, v]), for `width` vectors v.

    `left` has any strides. Steps count each array's own elements.
    """
    v, i, blocked = 0, 0, height - height % (LANES // 2)
    while width and i < height:
        if i < blocked:  # strip by strip, and then the lines that are left
            lines = LANES if blocked - i >= LANES else LANES // 2
            vectors = 2 if width - v == WIDTH + 1 else min(WIDTH, width - v)
        else:
            lines, vectors = 1, min(LINE_WIDTH, width - v)
        a, c = left + i * line_step, out + (i * out_step + v)
        block = a, line_step, depth_step, right + v, right_step, depth, c, out_step, sign, keep
        multiply_block(lines, vectors, block)
        if i + lines < blocked:
            i += lines
        elif v + vectors < width:
            i, v = 0 if i < blocked else i, v + vectors
        else:
            i, v = i + lines, 0
