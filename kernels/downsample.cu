// One level of a pyramid from the one below it: a thread for each new item. Needs numbers.cu.
// Constants: CODE of the type, LABELS (0: the mean; 1: the most frequent value), THREADS.

constexpr u32 AXES = 5, SPACE_AXES = 3, CORNERS = 1 << SPACE_AXES;

struct Downsampling {
    const u8* source;
    u8* target;
    u64 count;
    u64 source_shape[AXES], target_shape[AXES];
    i64 source_strides[AXES], target_strides[AXES];  // in bytes
    u64 factors[AXES];                               // 2 or 1; 1 but for the last SPACE_AXES
};

typedef Number<CODE> Item;

// The sum might not fit the type, so whole eighths and their remainders are summed apart. Halves go to even.
template <class Integer>
DEVICE Integer integer_mean(const Integer (&items)[CORNERS]) {
    Integer mean = 0;
    u32 rest = 0;
    for (u32 i = 0; i < CORNERS; i++) {
        mean += items[i] >> SPACE_AXES;
        rest += items[i] & (CORNERS - 1);
    }
    mean += rest / CORNERS;
    return mean + (rest % CORNERS + (mean & 1) > CORNERS / 2);
}

DEVICE double halfway(double a, double b) {
    double sum = add_rn(a, b);
    bool is_infinite = same_bits<u64>(sum) << 1 == 0x7ffull << 53;
    return is_infinite ? add_rn(mul_rn(a, 0.5), mul_rn(b, 0.5)) : mul_rn(sum, 0.5);
}

// Axis by axis in float64, the slowest first. Every NaN becomes the same one.
template <class Real>
DEVICE Real real_mean(const Real (&items)[CORNERS]) {
    double means[CORNERS];
    for (u32 i = 0; i < CORNERS; i++) means[i] = convert<double>(items[i]);
    for (u32 half = CORNERS / 2; half; half /= 2)
        for (u32 i = 0; i < half; i++) means[i] = halfway(means[i], means[i + half]);
    return convert<Real>(means[0] == means[0] ? means[0] : same_bits<double>(0x7ff8ull << 48));
}

// Of equally frequent ones the largest, so that a label wins against the background.
template <class Integer>
DEVICE Integer most_frequent(const Integer (&items)[CORNERS]) {
    Integer best = items[0];
    u32 best_count = 0;
    for (u32 i = 0; i < CORNERS; i++) {
        u32 count = 0;
        for (u32 j = 0; j < CORNERS; j++) count += items[j] == items[i];
        if (count > best_count || (count == best_count && items[i] > best)) {
            best = items[i];
            best_count = count;
        }
    }
    return best;
}

template <class T>
DEVICE T combined(const T (&items)[CORNERS]) {
    if constexpr (Alike<T, Half>::value || Alike<T, float>::value || Alike<T, double>::value) return real_mean(items);
    else if constexpr (LABELS != 0) return most_frequent(items);
    else return integer_mean(items);
}

// At an odd edge, and along an axis that is not halved, an item is taken twice, which changes no result.
KERNEL(THREADS) downsample(const Downsampling job) {
    u64 rest = grid_thread();
    if (rest >= job.count) return;
    const u8* source = job.source;
    u8* target = job.target;
    i64 to_neighbour[AXES];
#pragma unroll
    for (i32 axis = AXES - 1; axis >= 0; axis--) {
        u64 place = rest % job.target_shape[axis], first = place * job.factors[axis];
        rest /= job.target_shape[axis];
        source += i64(first) * job.source_strides[axis];
        target += i64(place) * job.target_strides[axis];
        to_neighbour[axis] = job.factors[axis] == 2 && first + 1 < job.source_shape[axis] ? job.source_strides[axis] : 0;
    }
    Item items[CORNERS];
#pragma unroll
    for (u32 i = 0; i < CORNERS; i++) {
        i64 offset = (i & 4 ? to_neighbour[2] : 0) + (i & 2 ? to_neighbour[3] : 0) + (i & 1 ? to_neighbour[4] : 0);
        items[i] = *reinterpret_cast<const Item*>(source + offset);
    }
    *reinterpret_cast<Item*>(target) = combined(items);
}
