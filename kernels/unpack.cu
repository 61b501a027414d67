// CF's masking and scaling of contiguous values. STORED and RESULT are codes of `Number`; the result may be in place.

typedef Number<STORED> Stored;
typedef Number<RESULT> Result;

struct Unpacking {
    const Stored* stored;
    Result* result;
    u64 count;
    // Each of these has a Result in its first bytes.
    u64 fills[MAX_FILLS];
    u64 masked, scale, offset;
    u32 fill_count, has_scale, has_offset;
};

DEVICE Result result_in(u64 word) {
    Result value;
    memcpy(&value, &word, sizeof(Result));
    return value;
}

// Floats are compared as doubles, which -ftz leaves alone.
template <class T>
DEVICE bool equal(T a, T b) {
    if constexpr (Alike<T, i64>::value) return a == b;
    else return convert<double>(a) == convert<double>(b);
}

template <class T>
DEVICE T scaled(T value, const Unpacking& job) {
    if constexpr (Alike<T, float>::value || Alike<T, double>::value) {
        if (job.has_scale) value = mul_rn(value, result_in(job.scale));
        if (job.has_offset) value = add_rn(value, result_in(job.offset));
    }
    return value;
}

KERNEL(THREADS) unpack(const Unpacking job) {
    u64 first = u64(blockIdx.x) * THREADS * ITEMS + threadIdx.x;
    // All loads come first: the compiler cannot move one past a store that may alias it.
    Stored items[ITEMS] = {};
#pragma unroll
    for (u32 item = 0; item < ITEMS; item++)
        if (first + item * THREADS < job.count) items[item] = job.stored[first + item * THREADS];
#pragma unroll
    for (u32 item = 0; item < ITEMS; item++) {
        Result value = convert<Result>(items[item]);
        bool is_masked = false;
#pragma unroll
        for (u32 fill = 0; fill < MAX_FILLS; fill++)
            if (fill < job.fill_count) is_masked |= equal(value, result_in(job.fills[fill]));
        if (is_masked) value = result_in(job.masked);
        if (first + item * THREADS < job.count) job.result[first + item * THREADS] = scaled(value, job);
    }
}
