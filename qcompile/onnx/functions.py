"""The bodies of the `ai.qcompile` operators, in ONNX's text form. `docs/onnx.md` says what each means."""

from qcompile.onnx.weights import DOMAIN, Target

_LINEAR = "PackedLinear<K, N, bits, block_size, accuracy_level>(x, codes, scales, zero_points) => (y)"
_EMBEDDING = "PackedEmbedding<bits, block_size, gather_axis, quantize_axis>(codes, index, scales, zero_points) => (y)"
_SIZES = "K: int = @K, N: int = @N, block_size: int = @block_size"

_FAST = [
    _LINEAR
    + """{
    steps = Cast<to = FLOATS>(scales)
    y = com.microsoft.MatMulNBits<SIZES, bits: int = @bits, accuracy_level: int = @accuracy_level>
        (x, codes, steps, zero_points)
}""",
    _EMBEDDING
    + """{
    steps = Cast<to = FLOATS>(scales)
    y = com.microsoft.GatherBlockQuantized
        <bits: int = @bits, block_size: int = @block_size, gather_axis = 0, quantize_axis = 1>
        (codes, index, steps, zero_points)
}""",
    """TableLinear<K, N, block_size, quant_type>(x, codes, scales) => (y) {
    steps = Cast<to = FLOATS>(scales)
    y = com.microsoft.MatMulBnb4<SIZES, quant_type: int = @quant_type>(x, codes, steps)
}""",
]

_STANDARD = [
    """Nibbles(bytes) => (y) {
    four = Constant<value = uint8 {4}>()
    fifteen = Constant<value = uint8 {15}>()
    last = Constant<value_ints = [-1]>()
    rows = Constant<value_ints = [0, -1]>()
    column = Unsqueeze(bytes, last)
    low = BitwiseAnd(column, fifteen)
    high = BitShift<direction = "RIGHT">(column, four)
    both = Concat<axis = -1>(low, high)
    y = Reshape(both, rows)
}""",
    """ZeroPoints(bytes, scales) => (y) {
    padded = ai.qcompile.Nibbles(bytes)
    corner = Constant<value_ints = [0, 0]>()
    size = Shape(scales)
    y = Slice(padded, corner, size)
}""",
    _LINEAR
    + """{
    nibbles = ai.qcompile.Nibbles(codes)
    zeros = ai.qcompile.ZeroPoints(zero_points, scales)
    steps = Cast<to = FLOATS>(scales)
    q = Transpose(nibbles)
    s = Transpose(steps)
    z = Transpose(zeros)
    weight = DequantizeLinear<axis = 0, block_size: int = @block_size>(q, s, z)
    y = MatMul(x, weight)
}""",
    _EMBEDDING
    + """{
    last = Constant<value_ints = [-1]>()
    flat = Reshape(index, last)
    own_codes = Gather(codes, flat)
    own_zeros = Gather(zero_points, flat)
    steps = Cast<to = FLOATS>(scales)
    s = Gather(steps, flat)
    q = ai.qcompile.Nibbles(own_codes)
    z = ai.qcompile.ZeroPoints(own_zeros, s)
    rows = DequantizeLinear<axis = 1, block_size: int = @block_size>(q, s, z)
    leading = Shape(index)
    width = Shape<start = 1>(rows)
    shape = Concat<axis = 0>(leading, width)
    y = Reshape(rows, shape)
}""",
]


def bodies(target: Target, opset: int) -> list[str]:
    others = f'"{DOMAIN}": 1' if target.standard else '"com.microsoft": 1'
    head, floats = (
        f'<domain: "{DOMAIN}", opset_import: ["": {opset}, {others}]>\n',
        "1" if target.name == "cpu" else "10",
    )
    return [
        head + text.replace("SIZES", _SIZES).replace("FLOATS", floats)
        for text in (_STANDARD if target.standard else _FAST)
    ]
