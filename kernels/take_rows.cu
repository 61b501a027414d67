// The loader's kernels that serve every type.

struct Take {
    const u8* source;
    u8* target;
    const i64* rows;
    u64 row_words, words, word_bytes;
};

template <class Word>
DEVICE void copy_word(const Take& take, u64 from, u64 to) { ((Word*)take.target)[to] = ((const Word*)take.source)[from]; }

// target = source[rows]. A thread moves one word, so that short rows and long ones both fill their warps.
KERNEL(THREADS) take_rows(const Take take) {
    u64 to = grid_thread();
    if (to >= take.words) return;
    u64 row = to / take.row_words, from = take.rows[row] * take.row_words + (to - row * take.row_words);
    switch (take.word_bytes) {
        case 16: return copy_word<uint4>(take, from, to);
        case 8: return copy_word<u64>(take, from, to);
        case 4: return copy_word<u32>(take, from, to);
        case 2: return copy_word<u16>(take, from, to);
        default: return copy_word<u8>(take, from, to);
    }
}

struct Search {
    Indices indices;
    u64 count, bound;
    u64* first;
};

// Lowers `first` to the place of each index that is outside the bound.
KERNEL(THREADS) find_outside(const Search search) {
    u64 at = grid_thread();
    if (at < search.count && search.indices[at] >= search.bound) atomicMin(search.first, at);
}
