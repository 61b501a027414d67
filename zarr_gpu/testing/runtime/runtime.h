// What the parts of the runtime share. NVIDIA's own headers declare the calls that they implement.
//
// There are two locks. `LOCKED` guards the tables, and is never held while a kernel or Python runs. The other, in
// streams.c, is held by the one thread that runs queued work. Names that start with `sim_` are used from Python or
// from kernels.
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

enum { DEVICE_COUNT = 2, PROCESSOR_COUNT = 2, WARP_SIZE = 32, MAX_THREADS = 1024, POISON = 0xA5 };
enum { DEFAULT_SHARED_BYTES = 48 << 10, MAX_SHARED_BYTES = 227 << 10, MAX_PARAMETER_BYTES = 32 << 10 };

// `State` in runtime_library.py mirrors this.
typedef struct {
    u64 memory_bytes, shared_bytes, switch_interval, random_state;
    u64 bytes_to_device, bytes_to_host, copies, allocations, peak_device_bytes, peak_pinned_bytes;
    u64 device_bytes[DEVICE_COUNT], pinned_bytes, context_bits;
} State;
extern State sim_state;

extern pthread_mutex_t table_lock;
static inline void unlock_tables(int* unused) { pthread_mutex_unlock(&table_lock); }
// Holds the lock, which is recursive, until the end of the C block.
#define LOCKED __attribute__((cleanup(unlock_tables))) int locked = pthread_mutex_lock(&table_lock)
#define TRY(call) do { int status_ = (call); if (status_) return status_; } while (0)
#define PRINTF_LIKE __attribute__((format(printf, 2, 3)))

// errors.c. Both return `status`, and set the text that CuPy's exception will have.
PRINTF_LIKE int fail(int status, const char* format, ...);   // an error that CUDA defines
PRINTF_LIKE int fault(int status, const char* format, ...);  // a mistake, which is also recorded
void defer_error(int device, int status);                    // keeps this thread's last error for the next wait
int deferred_error(int device);
int sim_unknown_call(const char* name);

// devices.c
bool is_running(void);  // started, and not in a child that was forked since
int start(void);
int need_context(void);    // as most of the runtime's calls, which make one on the current device
int check_context(void);   // as the driver's calls, which do not
int current_device(void);

// streams.c
typedef struct Stream Stream;
typedef struct Work {
    int (*run)(struct Work* work);  // gives a status
    struct Work* next;
    u32 time;
    int device;
} Work;
extern u32 queue_time;  // counts the work that has been queued
#define NEW_WORK(Type, function, extra_bytes) ((Type*)new_work(function, sizeof(Type) + (extra_bytes)))
Work* new_work(int (*run)(Work*), size_t size);
int find_stream(cudaStream_t handle, Stream** found);
int device_of(const Stream* stream);
bool has_work_from(const Stream* stream, u32 time);  // whether work that was queued by then has yet to run
void append(Stream* stream, Work* work);
void enqueue(Stream* stream, Work* work);
int synchronize(Stream* stream);
void finish_work(int device);  // -1 for every device

// memory.c
int reserve_addresses(void);
int allocate_variables(const Variable* variables, u64* address, u8** bytes);
u8* device_bytes_at(u64 address, u32 size, enum Access access, const Work* work, const char** why);

// kernels.c
typedef struct {
    Work work;
    const Kernel* kernel;
    u32 grid[3], block[3], dynamic_shared_bytes, parameter_bytes;
    u64 globals;
    u8 parameters[];
} Launch;
int run_kernel(Work* launch);

// python.c
typedef struct {
    void (*watch_pools)(void);                             // on the calling thread
    int (*compile)(const char* ptx, char* path_or_error);  // into PATH_MAX bytes
    void (*run_work)(void* key);
} Callbacks;
extern Callbacks sim_callbacks;
bool python_is_running(void);
void watch_pools_of_thread(void);
void* release_gil(void);
void restore_gil(void* saved);
void call_on_new_thread(void (*function)(void*), void* argument);
bool in_host_function(void);
