// Runs a kernel's grid on the host. Thread blocks run one after another; their threads are fibers that switch
// only at barriers and warp collectives. That finds logic errors, deadlocks, misaligned and (with sanitizers)
// stray addresses. It does not model the GPU's memory ordering. One launch at a time.
#undef _FORTIFY_SOURCE

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define EMULATE_UNCHECKED __attribute__((noipa, no_sanitize("address", "undefined")))

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

namespace emulate {

constexpr unsigned LANES = 32, MAX_THREADS = 1024, STACK_BYTES = 128 << 10, POISON = 0xA5;

struct Barrier { unsigned members, waiting, generation; };
struct Warp { Barrier barrier; unsigned alive; uint64_t values[2][LANES]; };
struct Fiber { void* resume[5]; bool started; };
struct Thread {
    Fiber* fiber;  // none until it first runs
    bool finished;
    const Barrier* barrier;  // which it waits at, for the end of `generation`
    unsigned generation;
};

static Fiber fibers[MAX_THREADS], launcher, *spare[MAX_THREADS];
static unsigned spare_count;
static Thread threads[MAX_THREADS];
static Warp warps[MAX_THREADS / LANES];
static Barrier block_barrier;
static void (*body)(const void*);
static const void* argument;
static void* dynamic_shared;
static bool reversed;  // blocks and threads run from last to first, to expose reliance on their order
static const char* failure;

// ucontext starts a fiber; after that the builtin jumps switch without a system call.
EMULATE_UNCHECKED static void jump(Fiber& to) { __builtin_longjmp(to.resume, 1); }
static void fiber_main();

EMULATE_UNCHECKED static void start(Fiber& fiber) {
    static ucontext_t context;
    fiber.started = true;
    getcontext(&context);
    context.uc_stack.ss_sp = malloc(STACK_BYTES);
    context.uc_stack.ss_size = STACK_BYTES - (&fiber - fibers) % 32 * 320;  // spreads the stacks over the cache
    makecontext(&context, fiber_main, 0);
    setcontext(&context);
}

EMULATE_UNCHECKED static void switch_fiber(Fiber& from, Fiber& to) {
    if (__builtin_setjmp(from.resume)) return;
    if (&to != &launcher && !to.started) start(to);
    jump(to);
}

[[noreturn]] static void fail(const char* why) {
    failure = why;
    for (Fiber& fiber : fibers) fiber.started = false;
    jump(launcher);
    abort();
}

static inline bool can_run(const Thread& thread) {
    return !thread.finished && !(thread.barrier && thread.barrier->generation == thread.generation);
}

// The warp's next lane that can run, so that a warp gets as far ahead of the others as it can; or another warp's.
static inline unsigned next_thread() {
    unsigned at = threadIdx.x, first = at & ~(LANES - 1), step = reversed ? -1 : 1;
    for (unsigned i = 0; i < LANES; i++) {
        at = first + (at + step) % LANES;
        if (at < blockDim.x && can_run(threads[at])) return at;
    }
    at = reversed ? first : first + LANES - 1;
    for (unsigned i = 0; i < blockDim.x; i++) {
        at += step;
        if (at >= blockDim.x) at = reversed ? blockDim.x - 1 : 0;
        if (can_run(threads[at])) return at;
    }
    fail("deadlock: threads wait at different barriers");
}

static inline void run_thread(Fiber& from, unsigned number) {
    Thread& thread = threads[threadIdx.x = number];
    if (!thread.fiber) thread.fiber = spare[--spare_count];
    if (thread.fiber != &from) switch_fiber(from, *thread.fiber);
}

static inline void release_if_full(Barrier& barrier) {
    if (barrier.waiting < barrier.members) return;
    barrier.waiting = 0;
    barrier.generation++;
}

// A finished thread's fiber goes straight on to the next, so a kernel without barriers never switches.
static void fiber_main() {
    for (;;) {
        body(argument);
        Thread& thread = threads[threadIdx.x];
        Warp& warp = warps[threadIdx.x / LANES];
        thread.finished = true;
        warp.alive &= ~(1u << threadIdx.x % LANES);
        warp.barrier.members--, release_if_full(warp.barrier);
        block_barrier.members--, release_if_full(block_barrier);
        Fiber& fiber = *(spare[spare_count++] = thread.fiber);
        if (block_barrier.members) run_thread(fiber, next_thread());
        else switch_fiber(fiber, launcher);
    }
}

static void wait(Barrier& barrier) {
    Thread& thread = threads[threadIdx.x];
    thread.barrier = &barrier;
    thread.generation = barrier.generation;
    barrier.waiting++;
    release_if_full(barrier);
    run_thread(*thread.fiber, next_thread());
}

// Gives every lane's value to every lane.
static const uint64_t* exchange(unsigned mask, uint64_t value) {
    Warp& warp = warps[threadIdx.x / LANES];
    if (mask != warp.alive) fail("a collective's mask is not the warp's running lanes");
    uint64_t* values = warp.values[warp.barrier.generation % 2];
    values[threadIdx.x % LANES] = value;
    wait(warp.barrier);
    return values;
}

static void run_block() {
    block_barrier = {blockDim.x};
    for (unsigned first = 0; first < blockDim.x; first += LANES) {
        unsigned lanes = blockDim.x - first < LANES ? blockDim.x - first : LANES;
        warps[first / LANES].barrier = {lanes};
        warps[first / LANES].alive = ~0u >> (LANES - lanes);
    }
    memset(threads, 0, blockDim.x * sizeof(Thread));
    run_thread(launcher, reversed ? blockDim.x - 1 : 0);
}

template <class Argument>
static void call(void (*kernel)(Argument), const void* bytes) { kernel(*(const Argument*)bytes); }

template <class... Rest>
constexpr unsigned first_of(unsigned first, Rest...) { return first; }

}  // namespace emulate

// Returns why the launch failed, if it did.
extern "C" const char* emulate_launch(void (*entry)(const void*), const void* bytes, unsigned blocks,
                                      unsigned block_threads, unsigned shared_bytes, bool reverse) {
    using namespace emulate;
    body = entry, argument = bytes, gridDim.x = blocks, blockDim.x = block_threads, reversed = reverse;
    failure = nullptr;
    for (spare_count = 0; spare_count < block_threads; spare_count++)
        spare[spare_count] = fibers + block_threads - 1 - spare_count;
    dynamic_shared = malloc(shared_bytes);
    for (unsigned i = 0; i < blocks && !failure; i++) {
        blockIdx.x = reversed ? blocks - 1 - i : i;
        memset(dynamic_shared, POISON, shared_bytes);
        run_block();
    }
    free(dynamic_shared);
    return failure;
}

#define EMULATE_ENTRY(name, ...)                                                     \
    extern "C" void name##_entry(const void* bytes) { emulate::call(name, bytes); } \
    extern "C" const unsigned name##_max_threads = emulate::first_of(__VA_ARGS__);

#ifndef __SANITIZE_ADDRESS__
// A GPU faults on a misaligned address, so every build has -fsanitize=alignment, which calls this.
extern "C" __attribute__((visibility("hidden"))) void __ubsan_handle_type_mismatch_v1_abort(void* place, void*) {
    struct Place { const char* file; unsigned line; };
    static char message[256];
    snprintf(message, sizeof message, "misaligned address at %s:%u", ((Place*)place)->file, ((Place*)place)->line);
    emulate::fail(message);
}
#endif
