"""Tiles of codes as operand A of a tensor-core multiply, with their zero points and scales applied in registers.

Tensors are `[pairs of outputs, words]` in `pairs_layout`, where each thread has the words that hold its own part of the
operand. A *register* is such a tensor of int32, each with two 16-bit or four 8-bit weights of one side of the pair.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from qcompile.kernels.fragments import stack
from qcompile.kernels.portable import affine


@gluon.constexpr_function
def pairs_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1], [8, 4], [warps, 1], [1, 0])


@gluon.constexpr_function
def outputs_layout(warps: int) -> gl.DistributedLinearLayout:
    """For one value to each output. A thread has those of its own pair."""
    by_warp = [[16 << bit] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout([[1]], [[0], [0], [2], [4], [8]], by_warp, [], [16 * warps])


@gluon.jit
def by_side(values: gl.tensor) -> gl.tuple:
    """From `outputs_layout` to two columns `[pairs, 1]`, of the even and the odd outputs."""
    PAIRS: gl.constexpr = values.shape[0] // 2
    L: gl.constexpr = gl.SliceLayout(1, pairs_layout(PAIRS // 8))
    even, odd = gl.split(gl.reshape(values, (PAIRS, 2)))
    return gl.convert_layout(even, L, True)[:, None], gl.convert_layout(odd, L, True)[:, None]


@gluon.constexpr_function
def _packed_affine(name: str, mask: int, magic: int) -> str:
    one = {"bf16": 0x3F803F80, "f16": 0x3C003C00}[name]
    return (
        f"{{ .reg .b32 one, nothing; mov.b32 one, {one}; mov.b32 nothing, 0x80008000;"
        f" lop3.b32 $0, $1, {mask}, {magic}, 0xEA; fma.rn.{name}x2 $0, $0, one, $2;"
        f" fma.rn.{name}x2 $0, $0, $3, nothing; }}"
    )


@gluon.jit
def _two_floats(codes: gl.tensor, scale: gl.tensor, zero: gl.tensor, F: gl.constexpr,
                DTYPE: gl.constexpr) -> gl.tensor:  # fmt: skip
    """The values of the codes at the bottom of each half of a word."""
    MASK: gl.constexpr = (1 << F.bits) - 1
    HALF: gl.constexpr = gl.float16 == DTYPE
    NAME: gl.constexpr = "f16" if HALF else "bf16"
    if zero.dtype.is_int() and (scale.dtype != gl.float32 if HALF else F.bits == 4 and scale.dtype == gl.bfloat16):
        # In the mantissa of a bfloat16 128 a code counts as itself. In a float16 4 it counts 1/256, which keeps small
        # scales clear of the subnormals. The difference from the zero point is exact, so the product rounds once.
        MAGIC: gl.constexpr = 0x44004400 if HALF else 0x43004300
        if HALF:
            scale = (scale.to(gl.float32) * 256).to(gl.float16)
        scales = scale.to(gl.uint16, bitcast=True).to(gl.int32) * 0x10001
        minus_zero = zero.to(gl.int32) * 0x10001 + (MAGIC - 0x7FFF8000)  # with both sign bits set
        code: gl.constexpr = _packed_affine(NAME, MASK * 0x10001, MAGIC)
        return gl.inline_asm_elementwise(code, "=&r,r,r,r", [codes, minus_zero, scales], gl.int32, True, 1)
    else:
        both = affine(codes & MASK, scale, zero, F.e4m3), affine(codes >> 16 & MASK, scale, zero, F.e4m3)
        code: gl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if HALF else "cvt.rn.bf16x2.f32 $0, $2, $1;"
        return gl.inline_asm_elementwise(code, "=r,r,r", both, gl.int32, True, 1)


@gluon.jit
def floats(words: gl.tensor, scales: gl.tuple, zeros: gl.tuple, F: gl.constexpr, DTYPE: gl.constexpr) -> gl.tuple:
    """Registers of 16-bit weights, for each eight columns of a cell and each side."""
    registers = ()
    for i in gl.static_range(16 // F.bits):
        registers += (_two_floats(words >> i * F.bits, scales[i % 2], zeros[i % 2], F, DTYPE),)
    return registers


@gluon.jit
def widened(words: gl.tensor, scales: gl.tuple, zeros: gl.tuple, per_unit: gl.tuple) -> gl.tuple:
    """Registers of int8 weights from 4-bit codes, whose scales are whole numbers of their row's unit."""
    registers = ()
    for side in gl.static_range(2):
        step = (scales[side].to(gl.float32) * per_unit[side] + 2.0**23).to(gl.int32, bitcast=True) & 255
        offset = (128 - zeros[side].to(gl.int32) * step) * 0x01010101  # no byte of the sum carries
        registers += (((words >> 4 * side & 0x0F0F0F0F) * step + offset) ^ -0x7F7F7F80,)
    return registers


@gluon.jit
def bytes_of(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tuple:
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
def operand(registers: gl.tuple, DTYPE: gl.constexpr, PRODUCT: gl.constexpr) -> gl.tensor:
    """`[outputs, columns]`, each strip's even outputs before its odd ones. It costs no instruction."""
    PACK: gl.constexpr = 32 // DTYPE.primitive_bitwidth
    WARPS: gl.constexpr = registers[0].shape[0] // 8
    CELLS: gl.constexpr = registers[0].shape[1] // 4
    EIGHTS: gl.constexpr = len(registers) // 2
    repeated = stack((stack(registers, 0, 1),) * PACK, 0, 1)
    ordered = gl.permute(gl.reshape(repeated, (WARPS, 8, CELLS, 4, EIGHTS, 2, PACK)), (0, 5, 1, 2, 4, 3, 6))
    matrix = gl.reshape(ordered, (16 * WARPS, CELLS * EIGHTS * 4 * PACK))
    matrix = gl.convert_layout(matrix, gl.DotOperandLayout(0, PRODUCT, PACK), assert_trivial=True)
    constraints: gl.constexpr = "=r,r,r" if PACK == 2 else "=r,r,r,r,r"
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", constraints, [matrix], DTYPE.value, True, PACK)
