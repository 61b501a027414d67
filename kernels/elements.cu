// Numbers whose type is known only at run time, so that one program serves every filter. An element is held
// as its bits in a u64. Where NumPy's result depends on the processor or the compiler, a function sets
// `unsure`, and the chunk is left to the host.

// Positions in `Number`.
enum TypeCode { BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT16, FLOAT32 = 11, FLOAT64 };

struct ElementType {
    u32 code, bytes, swapped;

    METHOD u64 load(const u8* row, u64 index) const {
        const u8* at = row + index * bytes;
        u64 bits = 0;
        if (u64(at) & (bytes - 1))
            for (u32 i = 0; i < bytes; i++) bits |= u64(at[i]) << 8 * i;
        else bits = bytes == 1 ? *at : bytes == 2 ? *(const u16*)at : bytes == 4 ? *(const u32*)at : *(const u64*)at;
        return reordered(bits);
    }

    // `row` is aligned.
    METHOD void store(u8* row, u64 index, u64 bits) const {
        bits = reordered(bits);
        if (bytes == 1) row[index] = bits;
        else if (bytes == 2) ((u16*)row)[index] = bits;
        else if (bytes == 4) ((u32*)row)[index] = bits;
        else ((u64*)row)[index] = bits;
    }

    METHOD u64 reordered(u64 bits) const { return swapped ? byte_swapped(bits) >> (64 - 8 * bytes) : bits; }
    METHOD bool is_signed() const { return code >= INT8 && code <= INT64; }

    // An integer with its sign extended.
    METHOD u64 extended(u64 bits) const {
        const u32 unused = 64 - 8 * bytes;
        return is_signed() ? i64(bits << unused) >> unused : bits;
    }
};

template <class T>
DEVICE u64 bits_of(T value) {
    if constexpr (sizeof(T) == 1) return same_bits<u8>(value);
    else if constexpr (sizeof(T) == 2) return same_bits<u16>(value);
    else if constexpr (sizeof(T) == 4) return same_bits<u32>(value);
    else return same_bits<u64>(value);
}

DEVICE float half_from(u64 bits) { return to_float(Half{u16(bits)}); }
DEVICE float float_from(u64 bits) { return same_bits<float>(u32(bits)); }
DEVICE double double_from(u64 bits) { return same_bits<double>(bits); }

template <class Real>
DEVICE bool is_signalling(Real value) { return value != value && bits_of(quieted(value)) != bits_of(value); }

template <u32 CODE, class From>
DEVICE u64 cast_to_integer(From value, bool& unsure) {
    typedef Number<CODE> Integer;
    if constexpr (Alike<From, float>::value || Alike<From, double>::value) {
        constexpr bool SIGNED = CODE <= INT64;
        constexpr From BEYOND = From(1ull << (8 * sizeof(Integer) - 1)) * (SIGNED ? 1 : 2);
        constexpr From LEAST = SIGNED ? -BEYOND : 0;
        unsure |= !(value < BEYOND && (value >= LEAST || value > LEAST - 1));
    }
    return bits_of(convert<Integer>(value));
}

template <class From>
DEVICE u64 cast_value(From value, u32 code, bool& unsure) {
    if constexpr (Alike<From, float>::value || Alike<From, double>::value) unsure |= is_signalling(value);
    switch (code) {
        case BOOL: return bits_of(convert<Bool>(value));
        case INT8: return cast_to_integer<INT8>(value, unsure);
        case INT16: return cast_to_integer<INT16>(value, unsure);
        case INT32: return cast_to_integer<INT32>(value, unsure);
        case INT64: return cast_to_integer<INT64>(value, unsure);
        case UINT8: return cast_to_integer<UINT8>(value, unsure);
        case UINT16: return cast_to_integer<UINT16>(value, unsure);
        case UINT32: return cast_to_integer<UINT32>(value, unsure);
        case UINT64: return cast_to_integer<UINT64>(value, unsure);
        case FLOAT16: return bits_of(convert<Half>(value));
        case FLOAT32: return bits_of(convert<float>(value));
        default: return bits_of(convert<double>(value));
    }
}

// NumPy's astype.
DEVICE u64 cast(u64 bits, ElementType from, ElementType to, bool& unsure) {
    if (from.code == to.code) return bits;
    if (from.code == FLOAT64) return cast_value(double_from(bits), to.code, unsure);
    if (from.code >= FLOAT16)
        return cast_value(from.code == FLOAT16 ? half_from(bits) : float_from(bits), to.code, unsure);
    if (from.code == UINT64) return cast_value(bits, to.code, unsure);
    return cast_value(i64(from.code == BOOL ? bits != 0 : from.extended(bits)), to.code, unsure);
}

enum Operation { ADD, DIVIDE };

// Processors agree on a NaN only if it is a quiet one that is passed on, and no other competes with it.
template <Operation OPERATION, class Real>
DEVICE Real operate_on(Real a, Real b, bool& unsure) {
    Real result = OPERATION == ADD ? add_rn(a, b) : div_rn(a, b);
    if (result != result) {
        u64 nan = bits_of(result);
        unsure |= (a == a && b == b) || (a != a && bits_of(a) != nan) || (b != b && bits_of(b) != nan);
    }
    return result;
}

// In a float type. NumPy takes float16 through float32.
template <Operation OPERATION>
DEVICE u64 operate(u64 a, u64 b, u32 code, bool& unsure) {
    if (code == FLOAT64) return bits_of(operate_on<OPERATION>(double_from(a), double_from(b), unsure));
    if (code == FLOAT32) return bits_of(operate_on<OPERATION>(float_from(a), float_from(b), unsure));
    return bits_of(to_half(operate_on<OPERATION>(half_from(a), half_from(b), unsure)));
}

// What every filter's kernel is given. device_decoding.py mirrors it.
struct Filter {
    Step step;  // with its target sizes set
    ElementType source, working, target;
    u64 scale, offset;  // elements of the working type
    u64* part_sums;     // for each thread block

    METHOD u64 elements(u32 row) const { return step.rows.sizes[row] / source.bytes; }
};
