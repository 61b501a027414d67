// CUDA's keywords, vector types and intrinsics for g++. It follows fibers.h. Add what a kernel needs.

#define __global__
#define __device__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)
#define __shared__ static
#define DYNAMIC_SHARED(type, name) type* name = (type*)emulate::dynamic_shared

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) ulonglong2 { unsigned long long x, y; };
static inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
static inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

namespace emulate {

template <class T> struct Same { typedef T Type; };

template <class To, class From>
static inline To same_bits(From value) {
    To result{};
    memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return result;
}

// Of the block's threads. Three counters take turns, so that one is cleared while none is using it.
static inline unsigned count_votes(bool vote) {
    static unsigned counts[3];
    unsigned turn = block_barrier.generation % 3;
    if (!block_barrier.waiting) counts[turn] = 0;
    counts[turn] += vote;
    wait(block_barrier);
    return counts[turn];
}

}  // namespace emulate

static inline void __syncthreads() { emulate::wait(emulate::block_barrier); }
static inline int __syncthreads_count(int vote) { return emulate::count_votes(vote); }
static inline int __syncthreads_or(int vote) { return emulate::count_votes(vote) != 0; }
static inline int __syncthreads_and(int vote) { return !__syncthreads_or(!vote); }
static inline void __syncwarp(unsigned = 0) { emulate::wait(emulate::warps[threadIdx.x / emulate::LANES].barrier); }
static inline void __threadfence() {}
static inline void __threadfence_block() {}

template <class T>
static inline T __shfl_sync(unsigned mask, T value, unsigned lane) {
    static_assert(sizeof(T) <= 8);
    return emulate::same_bits<T>(emulate::exchange(mask, emulate::same_bits<uint64_t>(value))[lane % emulate::LANES]);
}

template <class T>
static inline T __shfl_up_sync(unsigned mask, T value, unsigned delta) {
    unsigned lane = threadIdx.x % emulate::LANES;
    return __shfl_sync(mask, value, lane < delta ? lane : lane - delta);
}

template <class T>
static inline T __shfl_down_sync(unsigned mask, T value, unsigned delta) {
    unsigned lane = threadIdx.x % emulate::LANES;
    return __shfl_sync(mask, value, lane + delta < emulate::LANES ? lane + delta : lane);
}

template <class T>
static inline T __shfl_xor_sync(unsigned mask, T value, unsigned flip) {
    return __shfl_sync(mask, value, threadIdx.x ^ flip);
}

template <class T>
static inline unsigned __match_any_sync(unsigned mask, T value) {
    const uint64_t mine = emulate::same_bits<uint64_t>(value), *values = emulate::exchange(mask, mine);
    unsigned lanes = 0;
    for (unsigned lane = 0; lane < emulate::LANES; lane++) lanes |= unsigned(values[lane] == mine) << lane;
    return lanes & mask;
}

// The first lane to go on counts the votes for all.
static inline unsigned __ballot_sync(unsigned mask, bool vote) {
    constexpr uint64_t COUNTED = 1ull << 32;
    uint64_t* votes = const_cast<uint64_t*>(emulate::exchange(mask, vote));
    uint64_t& result = votes[__builtin_ctz(mask)];
    if (result < COUNTED) {
        unsigned lanes = 0;
        for (unsigned lane = 0; lane < emulate::LANES; lane++) lanes |= unsigned(votes[lane] & 1) << lane;
        result = COUNTED | (lanes & mask);
    }
    return unsigned(result);
}

static inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
static inline bool __all_sync(unsigned mask, bool vote) { return !__ballot_sync(mask, !vote); }

template <class T> static inline T min(T a, T b) { return a < b ? a : b; }
template <class T> static inline T max(T a, T b) { return a < b ? b : a; }

#define EMULATE_ATOMIC(name, result)                                       \
    template <class T>                                                     \
    static inline T name(T* at, typename emulate::Same<T>::Type value) { \
        T old = *at;                                                       \
        *at = result;                                                      \
        return old;                                                        \
    }
EMULATE_ATOMIC(atomicAdd, old + value)
EMULATE_ATOMIC(atomicSub, old - value)
EMULATE_ATOMIC(atomicMin, min(old, value))
EMULATE_ATOMIC(atomicMax, max(old, value))
EMULATE_ATOMIC(atomicAnd, old & value)
EMULATE_ATOMIC(atomicOr, old | value)
EMULATE_ATOMIC(atomicXor, old ^ value)
EMULATE_ATOMIC(atomicExch, value)

template <class T>
static inline T atomicCAS(T* at, typename emulate::Same<T>::Type expected, typename emulate::Same<T>::Type value) {
    T old = *at;
    if (old == expected) *at = value;
    return old;
}

template <class T> static inline T __ldg(const T* at) { return *at; }
template <class T> static inline T __ldcg(const T* at) { return *at; }

static inline int __clz(unsigned value) { return value ? __builtin_clz(value) : 32; }
static inline int __clzll(unsigned long long value) { return value ? __builtin_clzll(value) : 64; }
static inline int __ffs(unsigned value) { return __builtin_ffs(value); }
static inline int __ffsll(unsigned long long value) { return __builtin_ffsll(value); }
static inline int __popc(unsigned value) { return __builtin_popcount(value); }
static inline int __popcll(unsigned long long value) { return __builtin_popcountll(value); }
static inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
static inline float __fdividef(float a, float b) { return a / b; }

static inline unsigned __float_as_uint(float value) { return emulate::same_bits<unsigned>(value); }
static inline float __uint_as_float(unsigned bits) { return emulate::same_bits<float>(bits); }
static inline long long __double_as_longlong(double value) { return emulate::same_bits<long long>(value); }
static inline double __longlong_as_double(long long bits) { return emulate::same_bits<double>(bits); }

static inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return (uint64_t(high) << 32 | low) << (shift % 32) >> 32;
}

static inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return (uint64_t(high) << 32 | low) >> (shift % 32);
}

static inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    uint64_t bytes = uint64_t(high) << 32 | low;
    unsigned result = 0;
    for (unsigned i = 0; i < 4; i++) result |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}
