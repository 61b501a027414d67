// CuPy's types, with casts and arithmetic that give the same bits as NumPy's on x86.
//
// CuPy compiles with -ftz=true, NVRTC fuses a product into a sum, and the GPU has its own idea of NaN.
// So float32 goes through PTX, which neither option reaches, and NaNs are passed on by their bits.

struct Bool { u8 byte; };
struct Half { u16 bits; };
struct BFloat16 { u16 bits; };
template <class Part> struct Complex { Part real, imag; };

template <class A, class B> struct Alike { static constexpr bool value = false; };
template <class A> struct Alike<A, A> { static constexpr bool value = true; };
template <class T> struct PartOf { typedef T Type; };
template <class Part> struct PartOf<Complex<Part>> { typedef Part Type; };

// In the order of `NUMBER_TYPES` on the host.
template <u32 CODE, class First, class... Rest> struct Nth { typedef typename Nth<CODE - 1, Rest...>::Type Type; };
template <class First, class... Rest> struct Nth<0, First, Rest...> { typedef First Type; };
template <u32 CODE>
using Number = typename Nth<CODE, Bool, i8, i16, i32, i64, u8, u16, u32, u64, Half, BFloat16, float, double,
                            Complex<float>, Complex<double>>::Type;

template <class To, class From>
DEVICE To same_bits(const From& value) {
    static_assert(sizeof(To) == sizeof(From), "");
    To result;
    memcpy(&result, &value, sizeof(To));
    return result;
}

template <class T>
DEVICE T byte_swapped(T value) {
    if constexpr (!Alike<T, typename PartOf<T>::Type>::value) {
        return {byte_swapped(value.real), byte_swapped(value.imag)};
    } else if constexpr (sizeof(T) == 8) {
        u64 bits = same_bits<u64>(value);
        return same_bits<T>(u64(byte_swapped(u32(bits))) << 32 | byte_swapped(u32(bits >> 32)));
    } else if constexpr (sizeof(T) == 4) {
        return same_bits<T>(u32(__byte_perm(same_bits<u32>(value), 0, 0x0123)));
    } else if constexpr (sizeof(T) == 2) {
        return same_bits<T>(u16(__byte_perm(same_bits<u16>(value), 0, 0x0001)));
    } else {
        return value;
    }
}

DEVICE float quieted(float nan) { return same_bits<float>(same_bits<u32>(nan) | 1u << 22); }
DEVICE double quieted(double nan) { return same_bits<double>(same_bits<u64>(nan) | 1ull << 51); }

template <class Real>
DEVICE Real passing_on_nan(Real result, Real a, Real b) {
    if (result == result) return result;
    if (a != a || b != b) return quieted(a != a ? a : b);
    if constexpr (sizeof(Real) == 4) return same_bits<float>(0xffc00000u);
    else return same_bits<double>(0xfff8ull << 48);
}

#define OPERATION(name, Real, ptx_type, kind)                                             \
    DEVICE Real name##_rn(Real a, Real b) {                                               \
        Real result;                                                                      \
        asm(#name ".rn." ptx_type " %0, %1, %2;" : "=" kind(result) : kind(a), kind(b));  \
        return passing_on_nan(result, a, b);                                              \
    }
#define OPERATIONS(name) OPERATION(name, float, "f32", "f") OPERATION(name, double, "f64", "d")
OPERATIONS(add)
OPERATIONS(sub)
OPERATIONS(mul)
OPERATIONS(div)

DEVICE double to_double(float value) {
    u64 bits = same_bits<u32>(value);
    if (value != value) return same_bits<double>(bits >> 31 << 63 | 0x7ff8ull << 48 | (bits & 0x7fffff) << 29);
    double result;
    asm("cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(value));
    return result;
}

DEVICE float to_float(double value) {
    u64 bits = same_bits<u64>(value);
    if (value != value) return same_bits<float>(u32(bits >> 63 << 31 | 0x7fc00000 | (bits >> 29 & 0x7fffff)));
    float result;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(result) : "d"(value));
    return result;
}

DEVICE float to_float(BFloat16 value) { return same_bits<float>(u32(value.bits) << 16); }

DEVICE float to_float(Half value) {
    u32 sign = u32(value.bits >> 15) << 31, magnitude = value.bits & 0x7fff;
    if (magnitude >= 0x7c00) return same_bits<float>(sign | 0x7f800000 | magnitude << 13);
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
    return result;
}

DEVICE Half half_nan(u32 sign, u32 payload) { return {u16(sign << 15 | 0x7c00 | max(payload & 0x3ff, 1u))}; }

// Rounds once: going through float32 would round twice.
DEVICE Half to_half(double value) {
    u64 bits = same_bits<u64>(value);
    u32 sign = bits >> 63;
    if (value != value) return half_nan(sign, u32(bits >> 42));
    i32 exponent = i32(bits >> 52 & 0x7ff) - 1023;
    if (exponent > 15 || exponent < -25) return {u16(sign << 15 | (exponent > 15 ? 0x7c00 : 0))};
    u32 dropped = 42 + max(-14 - exponent, 0);
    u64 digits = (bits & ((1ull << 52) - 1)) | 1ull << 52;
    u32 rounded = (digits + (1ull << (dropped - 1)) - 1 + (digits >> dropped & 1)) >> dropped;
    return {u16(sign << 15 | ((max(exponent + 14, 0) << 10) + rounded))};
}

DEVICE Half to_half(float value) {
    u32 bits = same_bits<u32>(value);
    if (value != value) return half_nan(bits >> 31, bits >> 13);
    Half result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    return result;
}

DEVICE BFloat16 to_bfloat16(float value) {
    u32 bits = same_bits<u32>(value);
    return {u16(value != value ? bits >> 31 << 15 | 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

// Rounds towards zero and sets the last bit if that lost anything, so that rounding again is like rounding once.
DEVICE float to_odd_float(double value) {
    float nearest = to_float(value);
    double back = to_double(nearest);
    if (back == value || value != value) return nearest;
    return same_bits<float>((same_bits<u32>(nearest) - (value > 0 ? back > value : back < value)) | 1);
}

template <class Integer>
DEVICE float to_odd_float(Integer value) {
    if (sizeof(Integer) <= 2) return value;
    u64 magnitude = value < 0 ? -u64(value) : u64(value);
    if (magnitude >> 53 && magnitude & 0x7ff) magnitude = (magnitude & ~0x7ffull) | 0x800;  // now a double holds it
    return to_odd_float(value < 0 ? -double(magnitude) : double(magnitude));
}

DEVICE float to_odd_float(float value) { return value; }

// NumPy leaves a float outside the integer's range to the processor. Here it saturates, and NaN gives 0.
template <class Integer, class Real>
DEVICE Integer saturated(Real value) {
    constexpr bool SIGNED = Integer(-1) < Integer(0);
    constexpr u64 MOST = ~0ull >> (64 - 8 * sizeof(Integer) + SIGNED);
    constexpr Real BEYOND = Real(MOST / 2 + 1) * 2, LEAST = SIGNED ? -BEYOND : 0;
    if (value != value) return 0;
    return value >= BEYOND ? Integer(MOST) : value <= LEAST ? Integer(~MOST) : Integer(value);
}

template <class To, class From>
DEVICE To convert(From value) {
    typedef typename PartOf<To>::Type ToPart;
    constexpr bool FROM_FLOAT = Alike<From, float>::value, FROM_DOUBLE = Alike<From, double>::value;
    if constexpr (Alike<To, From>::value) return value;
    else if constexpr (!Alike<From, typename PartOf<From>::Type>::value) {
        if constexpr (Alike<To, Bool>::value) return {u8(convert<To>(value.real).byte | convert<To>(value.imag).byte)};
        else if constexpr (Alike<To, ToPart>::value) return convert<To>(value.real);
        else return {convert<ToPart>(value.real), convert<ToPart>(value.imag)};
    } else if constexpr (!Alike<To, ToPart>::value) return {convert<ToPart>(value), 0};
    else if constexpr (Alike<From, Bool>::value) return convert<To>(u8(value.byte != 0));
    else if constexpr (Alike<From, BFloat16>::value && Alike<To, Half>::value)
        return to_half(to_float(to_bfloat16(to_float(value))));  // ml_dtypes drops a NaN's payload here
    else if constexpr (Alike<From, Half>::value || Alike<From, BFloat16>::value) return convert<To>(to_float(value));
    else if constexpr (Alike<To, Bool>::value) {
        if constexpr (FROM_FLOAT) return {u8(same_bits<u32>(value) << 1 != 0)};
        else return {u8(value != 0)};
    } else if constexpr (Alike<To, Half>::value) {
        if constexpr (FROM_DOUBLE) return to_half(value);
        else return to_half(convert<float>(value));
    } else if constexpr (Alike<To, BFloat16>::value) return to_bfloat16(to_odd_float(value));
    else if constexpr (FROM_FLOAT && Alike<To, double>::value) return to_double(value);
    else if constexpr (FROM_DOUBLE && Alike<To, float>::value) return to_float(value);
    else if constexpr (FROM_FLOAT || FROM_DOUBLE) return saturated<To>(value);
    else return To(value);
}
