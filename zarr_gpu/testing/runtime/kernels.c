// Runs a kernel, one block at a time. Each thread of the block has a stack of its own.
//
// The next thread to run is drawn at random: whenever one has to wait, and now and then before a load or a store. A
// GPU promises no more, so a race gives wrong values here.
#include "runtime.h"

#include <stdarg.h>
#include <sys/mman.h>

// CUDA allows a thread 512 KiB of local memory.
enum { STACK_BYTES = 640 << 10, STACK_GUARD_BYTES = 16 << 10, BARRIER_COUNT = 16 };

typedef struct {
    Thread thread;
    void* stack_pointer;  // null until it first runs
    u8* stack;
    int barrier;          // that it waits at, or -1
    enum Collective kind;
    u32 mask, lane, clamp;
    u64 value, result;
} Fiber;

typedef struct { u32 alive, waiting; } Warp;  // a bit for each lane
typedef struct { u32 arrived, expected, votes; } Barrier;  // with `expected` at 0, it waits for the whole block

Block sim_block;
_Alignas(1024) u8 sim_shared[SHARED_WINDOW_BYTES];
static bool is_declared[SHARED_WINDOW_BYTES];
static _Alignas(64) u8 parameters[MAX_PARAMETER_BYTES];

static const Launch* launch;
static int status;
static Fiber fibers[MAX_THREADS], *ready[MAX_THREADS], *current;
static u32 thread_count, ready_count, alive_count;
static u64 accesses_until_switch;
static Warp warps[MAX_THREADS / WARP_SIZE];
static Barrier barriers[BARRIER_COUNT];
static u8 *stacks, *free_stacks[MAX_THREADS];
static u32 free_stack_count;
static void* host_stack_pointer;

// Present if the process runs under AddressSanitizer, which then guards the kernels' local arrays.
__attribute__((weak)) void __asan_unpoison_memory_region(void* address, size_t size);

// Switching threads

static u32 random_below(u32 limit) {
    sim_state.random_state = sim_state.random_state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (sim_state.random_state >> 32) * limit >> 32;
}

// Saves the registers that a function must keep, and restores those of another stack.
enum { SAVED_REGISTERS = 6 };
__attribute__((visibility("hidden"))) void switch_stack(void** from, void* to);
asm(".pushsection .text; switch_stack:"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
    "mov %rsp, (%rdi); mov %rsi, %rsp;"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret; .popsection");

static void run_thread(void) {
    // Keeps live frames off the top of the stack, where `give_stack` writes.
    volatile u8 gap[128] __attribute__((unused));
    launch->kernel->run(&current->thread, parameters);
    sim_exit();
    gap[0] = 0;
}

static void give_stack(Fiber* fiber) {
    fiber->stack = free_stacks[--free_stack_count];
    // Stacks that all start at one offset in a page would share a few lines of the cache.
    void** top = (void**)(fiber->stack + STACK_BYTES - (fiber->stack - stacks) / STACK_BYTES % 64 * 64);
    top[-2] = run_thread;
    fiber->stack_pointer = top - 2 - SAVED_REGISTERS;
}

static void switch_to_ready(void** from) {
    u32 index = random_below(ready_count);
    current = ready[index], ready[index] = ready[--ready_count];
    accesses_until_switch = sim_state.switch_interval ? 1 + random_below(2 * sim_state.switch_interval - 1) : ~0ULL;
    if (!current->stack_pointer) give_stack(current);
    if (from != &current->stack_pointer) switch_stack(from, current->stack_pointer);
}

static void leave_block(void) { switch_stack(&current->stack_pointer, host_stack_pointer); }

PRINTF_LIKE static void stop_kernel(int error, const char* format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    const u32 *thread = current->thread.tid, *block = sim_block.ctaid;
    status = fault(error, "%s: %s, in thread (%u, %u, %u) of block (%u, %u, %u)", launch->kernel->name, text, thread[0],
                   thread[1], thread[2], block[0], block[1], block[2]);
    leave_block();
}

// Returns once the thread has been made ready, and is drawn.
static void pause_thread(void) {
    if (!ready_count) stop_kernel(cudaErrorLaunchTimeout, "deadlock: every thread waits for another");
    switch_to_ready(&current->stack_pointer);
}

void sim_yield(void) {
    ready[ready_count++] = current;
    pause_thread();
}

// Warp collectives

static u64 reduce(enum Collective kind, s64 a, s64 b) {
    switch (kind) {
    case REDUCE_ADD: return a + b;
    case REDUCE_AND: return a & b;
    case REDUCE_OR: return a | b;
    case REDUCE_XOR: return a ^ b;
    case REDUCE_MIN: return a < b ? a : b;
    default: return a > b ? a : b;
    }
}

static u64 shuffle(const Fiber* lanes, u32 group, int lane) {
    const Fiber* own = lanes + lane;
    int step = own->lane % WARP_SIZE, segment = own->clamp >> 8 & 31;
    int last = (lane & segment) | (own->clamp & 31 & ~segment);
    int source = own->kind == SHUFFLE_UP ? lane - step : own->kind == SHUFFLE_DOWN ? lane + step
               : own->kind == SHUFFLE_BFLY ? lane ^ step : (lane & segment) | (step & ~segment);
    if (own->kind == SHUFFLE_UP ? source < last : source > last) return (u32)own->value;
    return 1ULL << 32 | (group >> source & 1 ? (u32)lanes[source].value : POISON * 0x01010101u);
}

#define FOR_LANES(lane, group) \
    for (u32 rest = group, lane; rest && (lane = __builtin_ctz(rest), true); rest &= rest - 1)

static void match(Fiber* lanes, u32 group) {
    while (group) {
        u64 value = lanes[__builtin_ctz(group)].value;
        u32 alike = 0;
        FOR_LANES(lane, group) alike |= (u32)(lanes[lane].value == value) << lane;
        FOR_LANES(lane, alike) lanes[lane].result = alike;
        group &= ~alike;
    }
}

// Completes the collective if every lane of the mask that has not exited waits at one of this kind and mask.
static void complete_collective(u32 warp, enum Collective kind, u32 mask) {
    Fiber* lanes = fibers + warp * WARP_SIZE;
    u32 group = mask & warps[warp].alive;
    if (group & ~warps[warp].waiting) return;
    u64 total = 0;
    FOR_LANES(lane, group) {
        if (lanes[lane].mask != mask || lanes[lane].kind != kind) return;
        if (kind == BALLOT) total |= (u64)(lanes[lane].value != 0) << lane;
        else if (kind >= REDUCE_ADD) total = rest == group ? lanes[lane].value : reduce(kind, total, lanes[lane].value);
    }
    FOR_LANES(lane, group) {
        lanes[lane].result = kind >= SHUFFLE_UP && kind <= SHUFFLE_IDX ? shuffle(lanes, group, lane) : total;
        ready[ready_count++] = lanes + lane;
    }
    if (kind == MATCH) match(lanes, group);
    warps[warp].waiting &= ~group;
}

u64 sim_warp(enum Collective kind, u32 mask, u64 value, u32 lane, u32 clamp) {
    Fiber* own = current;
    if (!(mask >> own->thread.lane & 1))
        stop_kernel(cudaErrorIllegalInstruction, "the mask %#x lacks the lane that gives it", mask);
    own->kind = kind, own->mask = mask, own->value = value, own->lane = lane, own->clamp = clamp;
    warps[own->thread.warp].waiting |= 1u << own->thread.lane;
    complete_collective(own->thread.warp, kind, mask);
    pause_thread();
    return own->result;
}

// Barriers, and the end of a thread

static void complete_barrier(int number) {
    Barrier* barrier = barriers + number;
    if (!barrier->arrived || barrier->arrived < (barrier->expected ?: alive_count)) return;
    for (Fiber* fiber = fibers; fiber < fibers + thread_count; fiber++)
        if (fiber->barrier == number) fiber->barrier = -1, fiber->result = barrier->votes, ready[ready_count++] = fiber;
    *barrier = (Barrier){0};
}

u32 sim_barrier(u32 number, u32 expected, int waits, u32 vote) {
    Fiber* own = current;
    if (number >= BARRIER_COUNT) stop_kernel(cudaErrorIllegalInstruction, "there is no barrier %u", number);
    barriers[number].arrived++, barriers[number].expected = expected, barriers[number].votes += vote;
    if (waits) own->barrier = number;
    complete_barrier(number);
    if (waits) pause_thread();
    return own->result;
}

// Nothing waits for a thread that has exited.
void sim_exit(void) {
    u32 warp = current->thread.warp;
    Fiber* lanes = fibers + warp * WARP_SIZE;
    warps[warp].alive &= ~(1u << current->thread.lane), alive_count--;
    FOR_LANES(lane, warps[warp].waiting)
        if (warps[warp].waiting >> lane & 1) complete_collective(warp, lanes[lane].kind, lanes[lane].mask);
    for (int number = 0; number < BARRIER_COUNT; number++)
        if (barriers[number].arrived) complete_barrier(number);
    // The next thread may take this stack at once: it overwrites only frames that will never return.
    free_stacks[free_stack_count++] = current->stack;
    if (alive_count) pause_thread();
    else leave_block();
}

void sim_trap(void) { stop_kernel(cudaErrorLaunchFailure, "trap"); }

void sim_unknown_instruction(const char* text) {
    stop_kernel(cudaErrorIllegalInstruction, "`%s` is not simulated", text);
}

// Loads and stores

static void stop_at_access(int error, u64 address, u32 size, enum Access access, const char* why) {
    static const char* const names[] = {"load", "store", "atomic"};
    stop_kernel(error, "the %s of %u bytes at %#llx is %s", names[access], size, address, why);
}

static inline void check_alignment(u64 address, u32 size, enum Access access) {
    if (address & (size - 1)) stop_at_access(cudaErrorMisalignedAddress, address, size, access, "misaligned");
}

static inline void begin_access(u64 address, u32 size, enum Access access) {
    check_alignment(address, size, access);
    if (!--accesses_until_switch) sim_yield();
}

void* sim_global_at(u64 address, u32 size, enum Access access) {
    const char* why;
    begin_access(address, size, access);
    u8* bytes = device_bytes_at(address, size, access, &launch->work, &why);
    if (!bytes) stop_at_access(cudaErrorIllegalAddress, address, size, access, why);
    return bytes;
}

// The compiler may widen a load to a word that only starts within the variable.
void* sim_shared_at(u32 offset, u32 size, enum Access access) {
    begin_access(offset, size, access);
    if (offset >= SHARED_WINDOW_BYTES || !is_declared[offset + (access == STORE ? size - 1 : 0)])
        stop_at_access(cudaErrorIllegalAddress, offset, size, access, "outside the block's shared memory");
    return sim_shared + offset;
}

// A kernel's parameters count as local, since it may take their address.
enum Space sim_space_of(u64 address) {
    if (address - (u64)sim_shared < SHARED_WINDOW_BYTES) return SHARED;
    bool is_parameter = address - (u64)parameters < MAX_PARAMETER_BYTES;
    return is_parameter || address - (u64)current->stack < STACK_BYTES ? LOCAL : GLOBAL;
}

void* sim_local_at(u64 address, u32 size, enum Access access) {
    check_alignment(address, size, access);
    if (sim_space_of(address) != LOCAL)
        stop_at_access(cudaErrorIllegalAddress, address, size, access, "outside the thread's local memory");
    return (void*)address;
}

void* sim_generic_at(u64 address, u32 size, enum Access access) {
    switch (sim_space_of(address)) {
    case SHARED: return sim_shared_at(address - (u64)sim_shared, size, access);
    case LOCAL: return sim_local_at(address, size, access);
    default: return sim_global_at(address, size, access);
    }
}

// printf and assert

static char* copy_text(char* text, size_t size, u64 address) {
    size_t length = 0;
    while (length < size - 1 && (text[length] = *(char*)sim_generic_at(address + length, 1, LOAD))) length++;
    text[length] = 0;
    return text;
}

// The arguments lie in one buffer, each aligned to its size.
static u64 next_argument(u64* address, u32 size) {
    u64 value = 0;
    *address = (*address + size - 1) / size * size + size;
    memcpy(&value, sim_generic_at(*address - size, size, LOAD), size);
    return value;
}

void sim_vprintf(Thread* thread, u8* result, u8* format_pointer, u8* arguments_pointer) {
    char format[1024], text[1024], conversion[32], *line;
    size_t line_size;
    u64 arguments = *(u64*)arguments_pointer;
    FILE* output = open_memstream(&line, &line_size);  // so that other threads' lines do not cut into this one
    *(int*)result = 0;
    for (const char* at = copy_text(format, sizeof format, *(u64*)format_pointer); *at; at++) {
        if (*at != '%' || *++at == '%') {
            fputc(*at, output);
            continue;
        }
        int length = strspn(at, "-+ #0123456789.hlz");
        snprintf(conversion, sizeof conversion, "%%%.*s", length + 1, at);
        at += length, ++*(int*)result;
        if (!*at || !strchr("diouxXcpsaAeEfFgG", *at)) sim_unknown_instruction(conversion);
        if (*at == 's') fprintf(output, conversion, copy_text(text, sizeof text, next_argument(&arguments, 8)));
        else if (strchr("aAeEfFgG", *at)) fprintf(output, conversion, f64_of(next_argument(&arguments, 8)));
        else fprintf(output, conversion, next_argument(&arguments, strpbrk(conversion, "lzp") ? 8 : 4));
    }
    fclose(output);
    fwrite(line, 1, line_size, stdout), fflush(stdout), free(line);
}

void sim_assertfail(Thread* thread, u8* message, u8* file, u8* line, u8* function, u8* character_size) {
    char text[256];
    stop_kernel(cudaErrorAssert, "the assertion `%s` on line %u failed", copy_text(text, sizeof text, *(u64*)message),
                *(u32*)line);
}

// Blocks and grids

static int prepare_stacks(void) {
    if (!stacks) {
        u8* found = mmap(NULL, (size_t)MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (found == MAP_FAILED)
            return fault(cudaErrorMemoryAllocation, "the simulator cannot map its threads' stacks");
        stacks = found;
        for (u32 i = 0; i < MAX_THREADS; i++) mprotect(stacks + (size_t)i * STACK_BYTES, STACK_GUARD_BYTES, PROT_NONE);
    }
    for (free_stack_count = 0; free_stack_count < thread_count; free_stack_count++)
        free_stacks[free_stack_count] = stacks + (size_t)(thread_count - 1 - free_stack_count) * STACK_BYTES;
    return 0;
}

static void fill_shared(void* window, int value) {
    for (const Variable* each = launch->kernel->shared; each->name; each++)
        memset((u8*)window + each->offset, value, each->size);
    memset((u8*)window + DYNAMIC_SHARED_OFFSET, value, launch->dynamic_shared_bytes);
}

static void split_index(u64 index, const u32 shape[3], u32 coordinates[3]) {
    for (int axis = 0; axis < 3; axis++) coordinates[axis] = index % shape[axis], index /= shape[axis];
}

static void run_block(u64 index) {
    split_index(index, launch->grid, sim_block.ctaid);
    sim_block.smid = index % PROCESSOR_COUNT;
    fill_shared(sim_shared, POISON);
    memset(barriers, 0, sizeof barriers);
    for (u32 first = 0; first < thread_count; first += WARP_SIZE)
        warps[first / WARP_SIZE] = (Warp){thread_count - first >= WARP_SIZE ? ~0u : (1u << (thread_count - first)) - 1};
    for (u32 i = 0; i < thread_count; i++)
        fibers[i].stack_pointer = NULL, fibers[i].barrier = -1, ready[i] = fibers + i;
    ready_count = alive_count = thread_count;
    switch_to_ready(&host_stack_pointer);
}

int run_kernel(Work* work) {
    launch = (Launch*)work, status = 0;
    thread_count = launch->block[0] * launch->block[1] * launch->block[2];
    TRY(prepare_stacks());
    memcpy(parameters, launch->parameters, launch->parameter_bytes);
    memcpy(sim_block.ntid, launch->block, sizeof launch->block);
    memcpy(sim_block.nctaid, launch->grid, sizeof launch->grid);
    sim_block.dynamic_shared_bytes = launch->dynamic_shared_bytes, sim_block.globals = launch->globals;
    sim_block.nsmid = PROCESSOR_COUNT;
    for (u32 i = 0; i < thread_count; i++) {
        fibers[i].thread = (Thread){.lane = i % WARP_SIZE, .warp = i / WARP_SIZE};
        split_index(i, launch->block, fibers[i].thread.tid);
    }
    fill_shared(is_declared, true);
    u64 count = (u64)launch->grid[0] * launch->grid[1] * launch->grid[2], first = random_below(launch->grid[0]);
    bool is_reversed = random_below(2);
    for (u64 i = 0; i < count && !status; i++) run_block((first + (is_reversed ? count - i : i)) % count);
    fill_shared(is_declared, false);
    // Frames that never returned have left their red zones.
    if (status && __asan_unpoison_memory_region)
        __asan_unpoison_memory_region(stacks, (size_t)thread_count * STACK_BYTES);
    return status;
}
