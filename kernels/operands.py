"""Tiles of codes as operand A of a tensor-core multiply, with their zero points and scales applied in registers.

Tensors are `[pairs of outputs, words]` in `PAIRS_LAYOUT`, where each thread has the words that hold its own part of the
operand. A *register* is such a tensor of int32, each with two 16-bit or four 8-bit weights of one side of the pair.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from qcompile.kernels import tables
from qcompile.kernels.fragments import axis, cell_terms, of_neighbour, stack, words_layout
from qcompile.kernels.portable import affine
from qcompile.kernels.staging import OUTPUTS, indices

NOTHING = gl.constexpr(-0x7FFF8000)  # two negative zeros
PAIRS_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 1], [8, 4], [8, 1], [1, 0]))
# For one value to each output. A thread has those of its own pair.
OUTPUTS_LAYOUT = gl.constexpr(
    gl.DistributedLinearLayout([[1]], [[0], [0], [2], [4], [8]], [[16], [32], [64]], [], [OUTPUTS.value])
)


@gluon.jit
def by_side(values: gl.tensor) -> gl.tuple:
    """From `OUTPUTS_LAYOUT` to two columns `[pairs, 1]`, of the even and the odd outputs."""
    L: gl.constexpr = gl.SliceLayout(1, PAIRS_LAYOUT)
    even, odd = gl.split(gl.reshape(values, (OUTPUTS // 2, 2)))
    return gl.convert_layout(even, L, True)[:, None], gl.convert_layout(odd, L, True)[:, None]


@gluon.constexpr_function
def _packed_affine(half: bool, bits: int) -> str:
    """PTX for `(codes + $2) * $3 + $4` on two 16-bit floats at once, where a code counts as `_two_floats` says."""
    kind, one, magic = ("f16", 0x3C00, 0x4400) if half else ("bf16", 0x3F80, 0x4300)
    mask = min(2**bits - 1, 255 if half else 127)
    code = f"mov.b32 one, {one * 0x10001}; lop3.b32 $0, $1, {mask * 0x10001}, {magic * 0x10001}, 0xEA;"
    if mask == 127:  # The eighth bit picks -128 or -256, in the exponent.
        code += "lop3.b32 other, $1, 0x00800080, 0xC380C380, 0x6A; fma.rn.bf16x2 $0, $0, one, other;"
    code += f"fma.rn.{kind}x2 $0, $0, one, $2; fma.rn.{kind}x2 $0, $0, $3, $4;"
    return f"{{ .reg .b32 one, other; {code} }}"


@gluon.jit
def _twice(value: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    return value.to(DTYPE).to(gl.uint16, bitcast=True).to(gl.int32) * 0x10001


@gluon.jit
def _two_fused(codes: gl.tensor, scale: gl.tensor, zero: gl.tensor, addend: gl.tensor, F: gl.constexpr,
               DTYPE: gl.constexpr) -> gl.tensor:  # fmt: skip
    """A code goes in the mantissa of a constant. The sum that takes off both that and the integer zero point is exact,
    so the result rounds once. In float16 a code counts 1/256, which keeps small scales clear of the subnormals.
    """
    HALF: gl.constexpr = gl.float16 == DTYPE
    if HALF:  # 4 + code / 256
        offset, scale = zero.to(gl.int32) * 0x10001 - 0x3BFF3C00, scale.to(gl.float32) * 256
    elif F.bits == 4:  # 128 + code
        offset = zero.to(gl.int32) * 0x10001 - 0x3CFF3D00
    else:  # code - 128
        offset = _twice(128 - zero.to(gl.float32), DTYPE)
    given = codes, offset, _twice(scale, DTYPE), addend
    return gl.inline_asm_elementwise(_packed_affine(HALF, F.bits), "=&r,r,r,r,r", given, gl.int32, True, 1)


@gluon.jit
def _two_floats(codes: gl.tensor, scale: gl.tensor, zero: gl.tensor, F: gl.constexpr,
                DTYPE: gl.constexpr) -> gl.tensor:  # fmt: skip
    """The values of the codes at the bottom of each half of a word."""
    HALF: gl.constexpr = gl.float16 == DTYPE
    if zero.dtype.is_int() and (scale.dtype != gl.float32 if HALF else scale.dtype == gl.bfloat16):
        return _two_fused(codes, scale, zero, NOTHING, F, DTYPE)
    else:
        MASK: gl.constexpr = (1 << F.bits) - 1
        both = affine(codes & MASK, scale, zero, F), affine(codes >> 16 & MASK, scale, zero, F)
        code: gl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if HALF else "cvt.rn.bf16x2.f32 $0, $2, $1;"
        return gl.inline_asm_elementwise(code, "=r,r,r", both, gl.int32, True, 1)


@gluon.jit
def _floats(terms: gl.tuple, scales: gl.tuple, zeros: gl.tuple, F: gl.constexpr, DTYPE: gl.constexpr) -> gl.tuple:
    """Registers of 16-bit weights, for each eight columns of a cell and each side."""
    FMA: gl.constexpr = "fma.rn.f16x2 $0, $1, $2, $3;" if gl.float16 == DTYPE else "fma.rn.bf16x2 $0, $1, $2, $3;"
    registers = ()
    for i in gl.static_range(16 // F.bits):
        scale = scales[i % 2]
        if F.family == "table":
            given = tables.lookup(terms[0], i // 2, F, DTYPE, 0)[i % 2], _twice(scale, DTYPE), NOTHING
            values = gl.inline_asm_elementwise(FMA, "=r,r,r,r", given, gl.int32, True, 1)
        elif F.family == "lattice":
            half, eight = scale.to(gl.float32) * 0.5, gl.to_tensor(8)
            values = _twice(half * (8 + 8 * F.residual - F.centre), DTYPE)
            if len(terms) == 2:
                values = _two_fused(terms[1] >> 4 * i, half * F.residual, eight, values, F, DTYPE)
            values = _two_fused(terms[0] >> 4 * i, half, eight, values, F, DTYPE)
        else:
            values = _two_floats(terms[0] >> i * F.bits, scale, zeros[i % 2], F, DTYPE)
            if F.family == "sparse":
                values &= (terms[1] >> 4 * i & 0x00010001) * 0xFFFF
        registers += (values,)
    return registers


@gluon.jit
def _widened(words: gl.tensor, scales: gl.tuple, zeros: gl.tuple, per_unit: gl.tuple) -> gl.tuple:
    """Registers of int8 weights from 4-bit codes, whose scales are whole numbers of their row's unit."""
    registers = ()
    for side in gl.static_range(2):
        step = (scales[side].to(gl.float32) * per_unit[side] + 2.0**23).to(gl.int32, bitcast=True) & 255
        offset = (128 - zeros[side].to(gl.int32) * step) * 0x01010101  # no byte of the sum carries
        registers += (((words >> 4 * side & 0x0F0F0F0F) * step + offset) ^ -0x7F7F7F80,)
    return registers


@gluon.jit
def _bytes_of(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tuple:
    """Registers of 8-bit weights from 8-bit codes. Two cells make one."""
    PAIRS: gl.constexpr = words.shape[0]
    WORDS: gl.constexpr = words.shape[1] // 2
    cells = gl.split(
        gl.reshape(gl.permute(gl.reshape(words, (PAIRS, WORDS // 4, 2, 4)), (0, 1, 3, 2)), (PAIRS, WORDS, 2))
    )
    even = gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x6240;", "=r,r,r", cells, gl.int32, True, 1)
    odd = gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x7351;", "=r,r,r", cells, gl.int32, True, 1)
    SIGNS: gl.constexpr = -0x7F7F7F80 if gl.int8 == DTYPE else 0  # takes off the zero point, 128
    return even ^ SIGNS, odd ^ SIGNS


@gluon.jit
def _by_word(runs: gl.tuple, stage: gl.tensor, words: gl.tensor, s: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """The scales or zero points of slice `s`, for the even and the odd outputs."""
    FIRST: gl.constexpr = s * T.runs // T.slices
    WITHIN: gl.constexpr = max(T.runs // T.slices, 1)
    even, odd = by_side(runs[FIRST].index(stage).load(OUTPUTS_LAYOUT))
    for r in gl.static_range(1, WITHIN):
        later = indices(words)[1] // (words.shape[1] // WITHIN) == r
        sides = by_side(runs[FIRST + r].index(stage).load(OUTPUTS_LAYOUT))
        even, odd = gl.where(later, sides[0], even), gl.where(later, sides[1], odd)
    return even, odd


@gluon.jit
def _dealt_out(words: gl.tuple) -> gl.tensor:
    """From each thread's own cell to its word of every cell: four threads swap as in a transpose."""
    cell = axis(4, 2, words_layout(8, 1))
    for distance in gl.static_range(1, 3):
        upper, swapped = cell & distance != 0, ()
        for t in gl.static_range(4):
            got = of_neighbour(gl.where(upper, words[t & ~distance], words[t | distance]), distance)
            swapped += (gl.where(upper == (t & distance != 0), words[t], got),)
        words = swapped
    by_cell = gl.permute(gl.reshape(stack(words, 0, 1), (OUTPUTS // 2, 4, 4)), (0, 2, 1))
    return gl.convert_layout(gl.reshape(by_cell, (OUTPUTS // 2, 16)), PAIRS_LAYOUT, assert_trivial=True)


@gluon.jit
def _terms(ring: gl.tuple, stage: gl.tensor, s: gl.constexpr, F: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    if F.decodes:
        planes, terms = (), ()
        for i in gl.static_range(s, len(ring[0]), T.slices):
            cells = (
                ring[0][i].index(stage).load(gl.BlockedLayout([1, ring[0][i].shape[2] // 4], [8, 4], [8, 1], [1, 0]))
            )
            planes += (gl.reshape(cells, (8, 8, cells.shape[1])),)
        own = cell_terms(planes, ring[4], F)
        for t in gl.static_range(len(own)):
            terms += (_dealt_out(own[t]),)
        return terms
    else:
        return (ring[0][s].index(stage).load(PAIRS_LAYOUT),)


@gluon.jit
def decode(ring: gl.tuple, stage: gl.tensor, s: gl.constexpr, per_unit: gl.tuple, DTYPE: gl.constexpr, F: gl.constexpr,
           T: gl.constexpr) -> gl.tuple:  # fmt: skip
    """The registers of slice `s` of a stage."""
    terms = _terms(ring, stage, s, F, T)
    if T.runs == 0:
        return _bytes_of(terms[0], DTYPE)
    else:
        scales = _by_word(ring[1], stage, terms[0], s, T)
        zeros = () if F.has_table else _by_word(ring[2], stage, terms[0], s, T)
        if gl.int8 == DTYPE:
            return _widened(terms[0], scales, zeros, per_unit)
        else:
            return _floats(terms, scales, zeros, F, DTYPE)


@gluon.jit
def operand(registers: gl.tuple, DTYPE: gl.constexpr, total: gl.tensor) -> gl.tensor:
    """`[outputs, columns]`, each strip's even outputs before its odd ones. It costs no instruction."""
    PACK: gl.constexpr = 32 // DTYPE.primitive_bitwidth
    WARPS: gl.constexpr = registers[0].shape[0] // 8
    CELLS: gl.constexpr = registers[0].shape[1] // 4
    EIGHTS: gl.constexpr = len(registers) // 2
    repeated = stack((stack(registers, 0, 1),) * PACK, 0, 1)
    ordered = gl.permute(gl.reshape(repeated, (WARPS, 8, CELLS, 4, EIGHTS, 2, PACK)), (0, 5, 1, 2, 4, 3, 6))
    matrix = gl.reshape(ordered, (16 * WARPS, CELLS * EIGHTS * 4 * PACK))
    matrix = gl.convert_layout(matrix, gl.DotOperandLayout(0, total.type.layout, PACK), assert_trivial=True)
    constraints: gl.constexpr = "=r,r,r" if PACK == 2 else "=r,r,r,r,r"
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", constraints, [matrix], DTYPE.value, True, PACK)
