// The indices of a CSR or CSC matrix, which are stored in 32 or 64 bits.

struct Indices {
    const void* items;
    u64 item_bytes;

    // A negative index comes out larger than any bound.
    METHOD u64 operator[](u64 at) const { return item_bytes == 4 ? ((const i32*)items)[at] : ((const i64*)items)[at]; }
};
