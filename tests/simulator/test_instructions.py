"""CUDA's intrinsics against NumPy. These run on a real GPU too, which checks the expectations themselves."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest

COUNT = 256
EDGES = [0, 1, 2, 31, 32, 33, 0x7F, 0x80, 0xFFFF, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF]
_rng = np.random.default_rng(0)
A, B, C = _rng.integers(0, 1 << 32, (3, COUNT), "u4")
A[:144], B[:144] = np.repeat(EDGES, 12), np.tile(EDGES, 12)
X, Y = (_rng.normal(size=(2, COUNT)) * 2.0 ** _rng.integers(-12, 16, (2, COUNT))).astype("f4")
X[:8] = 0.5, 1.5, 2.5, -0.5, 65519, 65520, -1e9, 2.0**-25
LANE = np.arange(COUNT) % 32
# Python's integers, which never overflow.
a, b, c, signed_a, signed_b = (values.astype(object) for values in (A, B, C, A.view("i4"), B.view("i4")))
wide_a, wide_b = a << 32 | c, b << 32 | a
x, y = X.astype("f8"), Y.astype("f8")


def each(function, *columns):
    return [function(*row) for row in zip(*columns, strict=True)]


def by_warp(function, values):
    """`function` reduces a warp's values to one, which every lane gets."""
    return np.repeat(function(values.reshape(-1, 32), axis=1), 32)


def from_lane(lanes):
    return A[np.arange(COUNT) - LANE + lanes]


def packed(function, dtype):
    """Applies a function to each byte or half of A and B."""
    return function(A.view(dtype).astype("i8"), B.view(dtype).astype("i8")).astype(dtype).view("u4")


def directed(exact, dtype, upward):
    """The bits of float64 values, rounded up or down."""
    with np.errstate(over="ignore"):
        nearest = exact.astype(dtype)
        beyond = np.nextafter(nearest, np.array(np.inf if upward else -np.inf, dtype))
    return np.where(nearest < exact if upward else nearest > exact, beyond, nearest).view(f"u{nearest.itemsize}")


def half_bits(values):
    with np.errstate(over="ignore"):
        return values.astype("f2").view("u2")


def permuted(first, second, selectors):
    pool = (second << 32 | first).to_bytes(8, "little")
    return int.from_bytes(bytes(pool[selectors >> 4 * i & 7] for i in range(4)), "little")


def nth_set_bit(mask, count):
    return [*(bit for bit in range(32) if mask >> bit & 1), *[-1] * 4][count - 1]


def ptx(instruction, *sources):
    operands = ", ".join(f"%{i}" for i in range(len(sources) + 1))
    inputs = ", ".join(f'"r"({source})' for source in sources)
    return f'[&] {{ unsigned d; asm("{instruction} {operands};" : "=r"(d) : {inputs}); return d; }}()'


def in_shared(call):
    """The value that a block's threads leave in a word that starts as 5."""
    steps = f"__syncthreads(); if (!threadIdx.x) word = 5; __syncthreads(); {call}; __syncthreads();"
    return f"[&] {{ {steps} return word; }}()"


# Each expression is cut to 32 bits.
CASES = {
    "__umulhi(a, b)": a * b >> 32,
    "__mulhi((int)a, (int)b)": signed_a * signed_b >> 32,
    "__umul64hi(wide_a, wide_b) >> 7": wide_a * wide_b >> 71,
    "__umul24(a, b)": (a & 0xFFFFFF) * (b & 0xFFFFFF),
    "(int)a / (int)(b >> 1 | 1)": each(lambda p, q: int(p / q), signed_a, b >> 1 | 1),
    "wide_a % (wide_b | 1) >> 9": wide_a % (wide_b | 1) >> 9,
    "__sad((int)a, (int)b, c)": abs(signed_a - signed_b) + c,
    "__popcll(wide_a)": each(int.bit_count, wide_a),
    "__clz(a)": each(lambda p: 32 - p.bit_length(), a),
    "__ffs(a)": each(lambda p: (p & -p).bit_length(), a),
    "__brev(a)": each(lambda p: int(f"{p:032b}"[::-1], 2), a),
    "__fns(a, 0, c % 4 + 1)": each(nth_set_bit, a, c % 4 + 1),
    "__funnelshift_l(a, c, b)": (c << 32 | a) << (b & 31) >> 32,
    "__funnelshift_rc(a, c, b)": (c << 32 | a) >> np.minimum(b, 32),
    "__byte_perm(a, b, c & 0x7777)": each(permuted, a, b, c),
    ptx("prmt.b32.f4e", "a", "b", "c"): (b << 32 | a) >> 8 * (c & 3),
    ptx("shl.b32", "a", "b"): a << np.minimum(b, 32),
    ptx("shr.s32", "a", "b"): signed_a >> np.minimum(b, 32),
    ptx("bfe.u32", "a", "c & 31", "c >> 27"): a >> (c & 31) & (1 << (c >> 27)) - 1,
    ptx("bfi.b32", "a", "b", "8", "12"): b & ~0xFFF00 | a << 8 & 0xFFF00,
    ptx("bfind.s32", "a"): each(lambda p: max(p, ~p).bit_length() - 1, signed_a),
    ptx("bmsk.wrap.b32", "a", "b"): (1 << (b & 31)) - 1 << (a & 31),
    ptx("szext.wrap.s32", "a", "8"): A.astype("i1"),
    ptx("add.sat.s32", "a", "b"): np.clip(signed_a + signed_b, -(1 << 31), (1 << 31) - 1),
    "add_with_carry(a, b, c)": c + c + (a + b >> 32),
    "__dp4a(a, b, c)": (A.view("u1").astype("i8") * B.view("u1")).reshape(-1, 4).sum(1) + C,
    "__vadd4(a, b)": packed(np.add, "u1"),
    "__vcmpeq4(a, b)": packed(lambda p, q: (p == q) * 255, "u1"),
    "__vabsdiffu4(a, b)": packed(lambda p, q: abs(p - q), "u1"),
    "__vmaxs2(a, b)": packed(np.maximum, "i2"),
    "__vsubus2(a, b)": packed(lambda p, q: np.maximum(p - q, 0), "u2"),
    ptx("vsub4.s32.s32.s32.sat", "a", "b", "c"): packed(lambda p, q: np.clip(p - q, -128, 127), "i1"),
    "__shfl_sync(~0u, a, b)": from_lane(B % 32),
    "__shfl_up_sync(~0u, a, 3, 8)": from_lane(np.where(LANE % 8 < 3, LANE, LANE - 3)),
    "__shfl_down_sync(~0u, a, 5)": from_lane(np.where(LANE > 26, LANE, LANE + 5)),
    "__shfl_xor_sync(~0u, a, 9)": from_lane(LANE ^ 9),
    "__ballot_sync(~0u, c & 1)": by_warp(np.sum, (C & 1) << LANE),
    "lane % 2 ? __ballot_sync(0xAAAAAAAA, c & 1) : 0": by_warp(np.sum, (C & LANE & 1) << LANE) * (LANE % 2),
    "__any_sync(~0u, a == 1) + 2 * __all_sync(~0u, a)": by_warp(np.any, A == 1) + 2 * by_warp(np.all, A),
    "__match_any_sync(~0u, c % 5)": sum((by_warp(np.sum, (k == C % 5) << LANE) * (k == C % 5)) for k in range(5)),
    "all_alike(a < 40)": by_warp(np.ptp, (A < 40) * 1) == 0,
    "__syncthreads_count(c & 1)": np.full(COUNT, (C & 1).sum()),
    in_shared("atomicAdd(&word, a)"): np.full(COUNT, 5 + a.sum()),
    in_shared("atomicXor(&word, c)"): np.full(COUNT, 5 ^ np.bitwise_xor.reduce(C)),
    in_shared("atomicMin((int*)&word, (int)c)"): np.full(COUNT, C.view("i4").min()),
    in_shared("atomicInc(&word, 9)"): np.full(COUNT, (5 + COUNT) % 10),
    in_shared("for (unsigned old = 0, seen; (seen = atomicCAS(&word, old, old + 2)) != old;) old = seen"): np.full(
        COUNT, 5 + 2 * COUNT
    ),
    "TABLE[c % 3]": np.array([7, 11, 13])[C % 3],
    "(c & 1 ? twice : negated)(a)": np.where(C & 1, 2 * a, -a),
    "__float2int_rn(x)": np.rint(x).astype("i8"),
    "__float2uint_rd(x * 1024)": np.clip(np.floor(x * 1024), 0, 0xFFFFFFFF).astype("i8"),
    "__float_as_uint(__fmul_ru(x, y))": directed(x * y, "f4", True),
    "__float_as_uint(__uint2float_rd(a))": directed(A.astype("f8"), "f4", False),
    "__float_as_uint(__saturatef(x))": np.clip(X, 0, 1).view("u4"),
    "__float_as_uint(fmaxf(x, __uint_as_float(0x7fc00000 | a)))": X.view("u4"),
    "__float_as_uint(__uint_as_float(a & 0xffff) + fabsf(x) * 0)": np.zeros(COUNT, int),  # CuPy flushes subnormals
    "__half_as_ushort(__float2half(x))": half_bits(X),
    "__half_as_ushort(__float2half_rd(x))": directed(x, "f2", False),
    "__half_as_ushort(__high2half(__hadd2(__floats2half2_rn(0, y), __floats2half2_rn(1, 3))))": half_bits(
        half_bits(Y).view("f2").astype("f8") + 3
    ),
    "__bfloat16_as_ushort(__float2bfloat16(x))": X.astype(ml_dtypes.bfloat16).view("u2"),
}
SOURCE = r"""
#include <cuda_bf16.h>
#include <cuda_fp16.h>
__constant__ unsigned TABLE[] = {7, 11, 13};
__device__ __noinline__ unsigned twice(unsigned a) { return 2 * a; }
__device__ __noinline__ unsigned negated(unsigned a) { return -a; }
__device__ int all_alike(int value) { int alike; __match_all_sync(~0u, value, &alike); return alike; }
__device__ unsigned add_with_carry(unsigned a, unsigned b, unsigned c) {
    asm("add.cc.u32 %0, %0, %2; addc.u32 %1, %1, %1;" : "+r"(a), "+r"(c) : "r"(b));
    return c;
}
extern "C" __global__ void evaluate(const unsigned* integers, const float* floats, unsigned* found) {
    __shared__ unsigned word;
    unsigned i = threadIdx.x, n = blockDim.x, lane = i % 32;
    unsigned a = integers[i], b = integers[n + i], c = integers[2 * n + i];
    unsigned long long wide_a = (unsigned long long)a << 32 | c, wide_b = (unsigned long long)b << 32 | a;
    float x = floats[i], y = floats[n + i];
    CASES
}
"""


@cache
def results(cupy):
    """One kernel evaluates every case, since compiling takes most of the time."""
    statements = "\n".join(f"found[{row} * n + i] = {expression};" for row, expression in enumerate(CASES))
    found = cupy.empty((len(CASES), COUNT), "u4")
    arguments = cupy.asarray(np.stack([A, B, C])), cupy.asarray(np.stack([X, Y])), found
    cupy.RawKernel(SOURCE.replace("CASES", statements), "evaluate")((1,), (COUNT,), arguments)
    return dict(zip(CASES, found.tolist(), strict=True))


@pytest.mark.parametrize("expression", CASES)
def test_an_intrinsic_gives_what_cuda_defines(gpu, expression):
    assert results(gpu.xp)[expression] == [int(value) & 0xFFFFFFFF for value in CASES[expression]]


def test_a_warp_reduces(gpu):
    if int(gpu.xp.cuda.Device().compute_capability) < 80:
        pytest.skip("needs compute capability 8.0")
    code = """extern "C" __global__ void reduce(const unsigned* values, uint3* found) {
        unsigned a = values[threadIdx.x];
        unsigned least = __reduce_min_sync(~0u, int(a));
        found[threadIdx.x] = {__reduce_add_sync(~0u, a), __reduce_max_sync(~0u, a), least};
    }"""
    found = gpu.empty((COUNT, 3), "u4")
    gpu.xp.RawKernel(code, "reduce")((1,), (COUNT,), (gpu.upload(C), found))
    expected = by_warp(np.sum, C), by_warp(np.max, C), by_warp(np.min, C.view("i4"))
    assert found.get().T.tolist() == [column.astype("u4").tolist() for column in expected]
