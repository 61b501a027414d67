// What a translated kernel needs from the runtime. It includes no header, so that each kernel compiles quickly.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef __int128 s128;

// The tables that a translated module exports.

typedef struct { u32 tid[3], lane, warp, carry; } Thread;
typedef struct { const char* name; u32 offset, size; } Variable;  // a list ends with a null name

typedef struct {
    const char* name;  // null at the end of the list
    void (*run)(Thread* thread, u8* parameters);
    u32 max_threads;
    const Variable *parameters, *shared;
} Kernel;

typedef struct {
    const Kernel* kernels;
    const Variable* globals;  // in one allocation of device memory
    void (*initialize)(u8* bytes, u64 address);
} Program;

// The block that is running.

typedef struct { u32 ntid[3], ctaid[3], nctaid[3], dynamic_shared_bytes, smid, nsmid; u64 globals, clock; } Block;
extern Block sim_block;

// Offsets in shared memory. Static variables lie below the dynamic part.
enum { DYNAMIC_SHARED_OFFSET = 8 << 20, SHARED_WINDOW_BYTES = 9 << 20 };
extern u8 sim_shared[SHARED_WINDOW_BYTES];

// Each of these may let other threads run, then checks the access, and returns where the bytes are on the host.
enum Access { LOAD, STORE, ATOMIC };
void* sim_generic_at(u64 address, u32 size, enum Access access);
void* sim_global_at(u64 address, u32 size, enum Access access);
void* sim_shared_at(u32 offset, u32 size, enum Access access);
void* sim_local_at(u64 address, u32 size, enum Access access);

enum Space { GLOBAL, SHARED, LOCAL };
enum Space sim_space_of(u64 address);

// Threads wait for each other here.
enum Collective {
    SYNC, BALLOT, MATCH,
    SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BFLY, SHUFFLE_IDX,
    REDUCE_ADD, REDUCE_AND, REDUCE_OR, REDUCE_XOR, REDUCE_MIN, REDUCE_MAX,
};
u64 sim_warp(enum Collective kind, u32 mask, u64 value, u32 lane, u32 clamp);  // bit 32 is a shuffle's predicate
u32 sim_barrier(u32 number, u32 thread_count, int waits, u32 vote);            // gives the sum of the votes
void sim_yield(void);

// These do not return.
void sim_exit(void);
void sim_trap(void);
void sim_unknown_instruction(const char* text);

// The functions that CUDA gives to device code. Each takes the address of its result, if any, and of each argument.
void sim_vprintf(Thread* thread, u8* result, u8* format, u8* arguments);
void sim_assertfail(Thread* thread, u8* message, u8* file, u8* line, u8* function, u8* character_size);

// Floats. A register holds bits; `X_of` gives their value, and `X_bits` rounds a value to type X.

enum Rounding { NEAREST, TOWARD_ZERO, DOWNWARD, UPWARD };
void sim_set_rounding(enum Rounding rounding);
float sim_f16_of(u16 bits);
u16 sim_f16_bits(long double value);
u16 sim_bf16_bits(long double value);
s128 sim_to_integer(double value, u32 bits, int is_signed, int nan_is_zero);

#define INLINE static inline __attribute__((always_inline))
#define SAME_BITS(From, To, value) ((union { From from; To to; }){value}.to)
#define f16_of sim_f16_of
#define f16_bits sim_f16_bits
#define bf16_bits sim_bf16_bits
INLINE float f32_of(u32 bits) { return SAME_BITS(u32, float, bits); }
INLINE double f64_of(u64 bits) { return SAME_BITS(u64, double, bits); }
INLINE float bf16_of(u16 bits) { return f32_of((u32)bits << 16); }
INLINE u32 f32_bits(float value) { return value != value ? 0x7fffffff : SAME_BITS(float, u32, value); }
INLINE u64 f64_bits(double value) { return SAME_BITS(double, u64, value); }
INLINE u32 f32_flush(u32 bits) { return bits & 0x7f800000 ? bits : bits & 0x80000000; }
INLINE u16 f16_flush(u16 bits) { return bits & 0x7c00 ? bits : bits & 0x8000; }
INLINE double saturate(double value) { return value > 1 ? 1 : value > 0 ? value : 0; }
// A NaN loses to a number, and -0 is less than +0.
INLINE double minimum(double a, double b) { return a < b || b != b || (a == b && __builtin_signbit(a)) ? a : b; }
INLINE double maximum(double a, double b) { return a > b || b != b || (a == b && !__builtin_signbit(a)) ? a : b; }

// Integer instructions that are more than a C expression, by their names in PTX.

s128 sim_saturate(s128 value, u32 bits, int is_signed);
u64 sim_brev(u64 value, u32 bits);
u64 sim_bfe(u64 value, u32 start, u32 length, u32 bits, int is_signed);
u64 sim_bfi(u64 field, u64 value, u32 start, u32 length, u32 bits);
u32 sim_fns(u32 mask, u32 base, s32 offset);
u32 sim_lop3(u32 a, u32 b, u32 c, u32 table);
u32 sim_prmt(u32 a, u32 b, u32 selectors);
