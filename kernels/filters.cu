// Filters that decode each element by itself.

// `decode(bits, unsure)` maps a source element to a target element.
template <class Decode>
DEVICE void map_elements(const Filter& job, Decode decode) {
    const Step& step = job.step;
    const u32 row = step.row();
    if (!step.rows.is_valid(row)) return;
    const u8* source = step.rows.addresses[row];
    u8* target = step.target(row);
    bool unsure = false;
    for (u64 at = step.first_item(), count = job.elements(row); at < count; at += step.stride())
        job.target.store(target, at, decode(job.source.load(source, at), unsure));
    if (unsure) step.rows.reject(row);
}

DEVICE u64 unscale(const Filter& job, u64 value, bool& unsure) {
    const u64 quotient = operate<DIVIDE>(value, job.scale, job.working.code, unsure);
    return operate<ADD>(quotient, job.offset, job.working.code, unsure);
}

DEVICE bool is_finite(u64 bits, u32 code) {
    u64 exponent = code == FLOAT16 ? 0x7c00 : code == FLOAT32 ? 0x7f800000 : 0x7ffull << 52;
    return (bits & exponent) != exponent;
}

KERNEL(PART_THREADS) decode_astype(const Filter job) {
    map_elements(job, [&](u64 bits, bool& unsure) { return cast(bits, job.source, job.target, unsure); });
}

KERNEL(PART_THREADS) decode_fixed_scale_offset(const Filter job) {
    map_elements(job, [&](u64 bits, bool& unsure) {
        return cast(unscale(job, cast(bits, job.source, job.working, unsure), unsure), job.working, job.target, unsure);
    });
}

// In v3's scale_offset all three types are one, and a result that it cannot hold is an error.
KERNEL(PART_THREADS) decode_float_scale_offset(const Filter job) {
    map_elements(job, [&](u64 bits, bool& unsure) {
        u64 result = unscale(job, bits, unsure);
        unsure |= is_finite(bits, job.working.code) && !is_finite(result, job.working.code);
        return result;
    });
}

// Divides magnitudes and adds modulo 2^64, so that no input overflows a signed type.
KERNEL(PART_THREADS) decode_integer_scale_offset(const Filter job) {
    const ElementType type = job.working;
    const u64 scale = type.extended(job.scale), offset = type.extended(job.offset);
    const bool is_signed = type.is_signed(), negative_scale = is_signed && i64(scale) < 0;
    const u64 divisor = negative_scale ? -scale : scale;
    const u64 most = ~0ull >> (64 - 8 * type.bytes + is_signed), least = is_signed ? ~most : 0;
    map_elements(job, [&](u64 bits, bool& unsure) {
        u64 value = type.extended(bits);
        bool negative = is_signed && i64(value) < 0, falls = negative != negative_scale;
        u64 magnitude = negative ? -value : value, quotient = magnitude / divisor;
        unsure |= quotient * divisor != magnitude || quotient > (falls ? offset - least : most - offset);
        return falls ? offset - quotient : offset + quotient;
    });
}
