// Comes before every other file of a program. A kernel takes one struct, has a one-dimensional grid and
// includes no header, so that NVRTC needs no CUDA toolkit.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;

#define DEVICE static __device__ __forceinline__
#define METHOD __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define DYNAMIC_SHARED(type, name) extern __shared__ __align__(16) type name[]

// Lets the host assert that its mirror of a kernel's struct has the right size.
template <class Kernel> struct ArgumentOf;
template <class Argument> struct ArgumentOf<void(Argument)> { static constexpr u64 bytes = sizeof(Argument); };

constexpr u32 WARP = 32, ALL_LANES = 0xffffffffu;

DEVICE u32 high_bit(u32 value) { return 31 - __clz(value); }
DEVICE u32 little_endian_word(const u8* at) { return at[0] | at[1] << 8 | at[2] << 16 | u32(at[3]) << 24; }
DEVICE u64 grid_thread() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
DEVICE u32 lane_id() { return threadIdx.x % WARP; }
DEVICE u32 warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0); }  // so the compiler sees it is uniform
DEVICE u32 lanes_through_mine() { return ALL_LANES >> (WARP - 1 - lane_id()); }
DEVICE u32 lanes_below(u32 lane) { return lane < WARP ? (1u << lane) - 1 : ALL_LANES; }

DEVICE u32 warp_inclusive_sum(u32 value) {
    for (u32 step = 1; step < WARP; step *= 2) {
        u32 below = __shfl_up_sync(ALL_LANES, value, step);
        if (lane_id() >= step) value += below;
    }
    return value;
}

DEVICE u32 warp_sum(u32 value) { return __shfl_sync(ALL_LANES, warp_inclusive_sum(value), WARP - 1); }

// Any status from REJECTED up sends the chunk to the host decoder.
constexpr i32 VALID = 0, MISSING = 1, REJECTED = 2;

// The chunks of a wave at one stage. Only the bytes of VALID rows may be read.
struct DeviceBatch {
    const u8* const* addresses;
    const u64* sizes;
    i32* statuses;
    u64 count;

    METHOD bool is_valid(u64 row) const { return statuses[row] == VALID; }
    METHOD void reject(u64 row, i32 status = REJECTED) const { atomicCAS(statuses + row, VALID, status); }
};
