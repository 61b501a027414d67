// The PTX instructions that are more than a C expression.
#include <fenv.h>
#include <math.h>

#include "kernel.h"

void sim_set_rounding(enum Rounding rounding) {
    static const int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    fesetround(modes[rounding]);
}

float sim_f16_of(u16 bits) {
    u32 sign = (u32)(bits >> 15) << 31, magnitude = bits & 0x7fff;
    if (magnitude >= 0x7c00) return f32_of(sign | 0x7f800000 | magnitude << 13);
    return f32_of(sign | magnitude << 13) * 0x1p112f;
}

// Rounds once, in the current mode, to a 16-bit float. A long double holds every 64-bit integer exactly.
static u16 narrow(long double value, int fraction_bits, int bias) {
    u16 sign = signbit(value) ? 0x8000 : 0, infinity = (2 * bias + 1) << fraction_bits;
    if (value != value) return 0x7fff;
    if (isinf(value)) return sign | infinity;
    int exponent = value ? ilogbl(value) : -bias;
    if (exponent < 1 - bias) exponent = 1 - bias;
    u32 digits = fabsl(rintl(scalbnl(value, fraction_bits - exponent)));
    u32 magnitude = ((exponent + bias - 1) << fraction_bits) + digits;
    if (magnitude < infinity) return sign | magnitude;
    int mode = fegetround();
    return sign | (mode == FE_TONEAREST || mode == (sign ? FE_DOWNWARD : FE_UPWARD) ? infinity : infinity - 1);
}

u16 sim_f16_bits(long double value) { return narrow(value, 10, 15); }
u16 sim_bf16_bits(long double value) { return narrow(value, 7, 127); }

s128 sim_saturate(s128 value, u32 bits, int is_signed) {
    s128 high = ((s128)1 << (bits - is_signed)) - 1, low = is_signed ? -high - 1 : 0;
    return value < low ? low : value > high ? high : value;
}

s128 sim_to_integer(double value, u32 bits, int is_signed, int nan_is_zero) {
    if (value != value) return nan_is_zero ? 0 : (s128)1 << (bits - 1);
    return sim_saturate(fabs(value) < 0x1p63 ? (s64)value : (s128)fmax(fmin(value, 0x1p65), -0x1p65), bits, is_signed);
}

u64 sim_brev(u64 value, u32 bits) {
    value = __builtin_bswap64(value);
    value = (value >> 4 & 0x0f0f0f0f0f0f0f0f) | (value & 0x0f0f0f0f0f0f0f0f) << 4;
    value = (value >> 2 & 0x3333333333333333) | (value & 0x3333333333333333) << 2;
    value = (value >> 1 & 0x5555555555555555) | (value & 0x5555555555555555) << 1;
    return value >> (64 - bits);
}

static u64 low_bits(u32 count) { return count >= 64 ? ~0ULL : (1ULL << count) - 1; }

u64 sim_bfe(u64 value, u32 start, u32 length, u32 bits, int is_signed) {
    start &= 255, length &= 255;
    if (!length) return 0;
    u32 end = start + length > bits ? bits : start + length, kept = start < end ? end - start : 0;
    u64 field = kept ? value >> start & low_bits(kept) : 0;
    return is_signed && value >> (end - 1) & 1 ? field | ~low_bits(kept) : field;
}

u64 sim_bfi(u64 field, u64 value, u32 start, u32 length, u32 bits) {
    start &= 255, length &= 255;
    if (start >= bits) return value;
    u64 mask = low_bits(length) << start;
    return (value & ~mask) | (field << start & mask);
}

u32 sim_fns(u32 mask, u32 base, s32 offset) {
    if (!offset) return base < 32 && mask >> base & 1 ? base : ~0u;
    s32 step = offset > 0 ? 1 : -1;
    for (u32 at = base; at < 32; at += step)
        if (mask >> at & 1 && !(offset -= step)) return at;
    return ~0u;
}

u32 sim_lop3(u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    for (u32 row = 0; row < 8; row++)
        if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}

u32 sim_prmt(u32 a, u32 b, u32 selectors) {
    u64 bytes = (u64)b << 32 | a;
    u32 result = 0;
    for (u32 i = 0; i < 4; i++, selectors >>= 4) {
        u8 byte = bytes >> (selectors & 7) * 8;
        result |= (u32)(selectors & 8 ? (u8)((s8)byte >> 7) : byte) << i * 8;
    }
    return result;
}
