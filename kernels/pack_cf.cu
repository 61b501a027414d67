// CF's packing of contiguous values. SOURCE, WORKING and STORED are codes of `Number`, and so are OFFSET and SCALE,
// the types in which NumPy subtracts and divides.

typedef Number<SOURCE> Source;
typedef Number<WORKING> Working;
typedef Number<STORED> Stored;

struct Packing {
    const Source* source;
    Stored* stored;
    u64 count;
    u64 fill;  // has a Stored in its first bytes
    double offset, scale;
    u32 has_fill, has_offset, has_scale;
};

// NaN, or the bits of NaT in a count of days or seconds.
template <class T>
DEVICE bool is_missing(T value) {
    if constexpr (Alike<T, i64>::value) return u64(value) == 1ull << 63;
    else return convert<double>(value) != convert<double>(value);
}

// Each step is rounded to the working type, since xarray takes them in place.
DEVICE Working scaled(Working value, const Packing& job) {
    typedef Number<OFFSET> Offset;
    typedef Number<SCALE> Scale;
    if (job.has_offset) value = convert<Working>(sub_rn(convert<Offset>(value), convert<Offset>(job.offset)));
    if (job.has_scale) value = convert<Working>(div_rn(convert<Scale>(value), convert<Scale>(job.scale)));
    return value;
}

KERNEL(THREADS) pack_cf(const Packing job) {
    u64 first = u64(blockIdx.x) * THREADS * ITEMS + threadIdx.x;
    // All loads come first: the compiler cannot move one past a store that may alias it.
    Source items[ITEMS] = {};
#pragma unroll
    for (u32 item = 0; item < ITEMS; item++)
        if (first + item * THREADS < job.count) items[item] = job.source[first + item * THREADS];
#pragma unroll
    for (u32 item = 0; item < ITEMS; item++) {
        Working value = scaled(convert<Working>(items[item]), job);
        Stored stored = ROUNDS ? convert<Stored>(rint(convert<double>(value))) : convert<Stored>(value);
        if (job.has_fill && is_missing(items[item])) memcpy(&stored, &job.fill, sizeof(Stored));
        if (first + item * THREADS < job.count) job.stored[first + item * THREADS] = stored;
    }
}
