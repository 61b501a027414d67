// Makes rows of a CSR matrix dense, a warp for each. Entries that share a column add up in their stored order.

typedef Number<ITEM> Item;

struct Span { u64 begin, end; };

struct Spread {
    const Item* data;
    Indices indices;
    const Span* spans;
    Item* target;  // zeroed
    u64 rows, width;
};

template <class T>
DEVICE T sum(T a, T b) {
    if constexpr (Alike<T, Bool>::value) return {u8(a.byte || b.byte)};
    else if constexpr (Alike<T, float>::value || Alike<T, double>::value) return add_rn(a, b);
    else if constexpr (Alike<T, Half>::value || Alike<T, BFloat16>::value)
        return convert<T>(add_rn(to_float(a), to_float(b)));
    else if constexpr (!Alike<T, typename PartOf<T>::Type>::value) return {sum(a.real, b.real), sum(a.imag, b.imag)};
    else return T(u64(a) + u64(b));
}

DEVICE void add_entries(const Spread& spread, Item* line, u64 begin, u64 end, u32 step) {
    for (u64 at = begin; at < end; at += step) {
        u64 column = spread.indices[at];
        if (column < spread.width) line[column] = sum(line[column], spread.data[at]);
    }
}

KERNEL(THREADS) spread_rows(const Spread spread) {
    u64 row = grid_thread() / WARP;
    if (row >= spread.rows) return;
    Span span = spread.spans[row];
    Item* line = spread.target + row * spread.width;
    bool rises = true, falls = true;
    for (u64 at = span.begin + 1 + lane_id(); at < span.end; at += WARP) {
        u64 before = spread.indices[at - 1], column = spread.indices[at];
        rises &= before < column, falls &= before > column;
    }
    // Only sorted columns are known to be distinct. Any other row is left to one lane.
    if (__all_sync(ALL_LANES, rises) || __all_sync(ALL_LANES, falls))
        add_entries(spread, line, span.begin + lane_id(), span.end, WARP);
    else if (lane_id() == 0)
        add_entries(spread, line, span.begin, span.end, 1);
}
