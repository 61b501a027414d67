// Device, pinned and managed memory, and copies.
//
// Device addresses are not mapped, so host code that follows one crashes, as it would with a GPU. The bytes lie in a
// second range of the same size. A third range says, for every 512 bytes, how many of them may be read and written.
// CuPy's pools report to it, so an overrun or a use after free is seen within a pool's block too.
#include "runtime.h"

#include <sys/mman.h>

#define BYTES_PER_DEVICE (64ULL << 30)
#define ALL_DEVICE_BYTES (DEVICE_COUNT * BYTES_PER_DEVICE)
enum { GRANULE = 512, GUARD_BYTES = 64 << 10 };
// Poison costs a page fault for every page, so only the start of a large allocation gets it.
enum { MAX_POISON_BYTES = 16 << 20 };

// Work that was queued by the time `changed` met an earlier owner of the memory, whose bounds are forgotten.
typedef struct { u32 changed; u16 readable, writable; } Granule;

enum Kind { UNKNOWN, DEVICE, VARIABLES, PINNED, REGISTERED, MANAGED };
typedef struct { u64 address, size; enum Kind kind; int device; } Allocation;

static u64 first_address;
static u8* device_bytes;
static Granule* granules;
static Allocation* allocations;  // sorted by address
static size_t allocation_count;

static u64 round_up(u64 size, u64 step) { return (size + step - 1) / step * step; }
static bool is_on_device(u64 address) { return address - first_address < ALL_DEVICE_BYTES; }
static int device_at(u64 address) { return (address - first_address) / BYTES_PER_DEVICE; }
static Granule* granule_at(u64 address) { return granules + (address - first_address) / GRANULE; }
static u8* bytes_at(u64 address) {
    return is_on_device(address) ? device_bytes + (address - first_address) : (u8*)address;
}
static u64 poisoned_bytes(u64 size) { return size < MAX_POISON_BYTES ? size : MAX_POISON_BYTES; }
static void poison(u64 address, u64 size) { memset(bytes_at(address), POISON, poisoned_bytes(size)); }

static void* map(void* at, u64 size, int protection) {
    void* found = mmap(at, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
    return found == MAP_FAILED ? NULL : found;
}

int reserve_addresses(void) {
    first_address = (u64)map(NULL, ALL_DEVICE_BYTES, PROT_NONE);
    device_bytes = map(NULL, ALL_DEVICE_BYTES, PROT_NONE);
    granules = map(NULL, ALL_DEVICE_BYTES / GRANULE * sizeof(Granule), PROT_READ | PROT_WRITE);
    if (first_address && device_bytes && granules) return 0;
    return fail(cudaErrorMemoryAllocation, "the simulator cannot reserve its address space; see ulimit -v");
}

// The table of allocations

// Of the first allocation that ends after the address.
static size_t index_at(u64 address) {
    size_t low = 0, high = allocation_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (allocations[middle].address + allocations[middle].size <= address) low = middle + 1;
        else high = middle;
    }
    return low;
}

static Allocation allocation_at(u64 address) {
    LOCKED;
    size_t index = index_at(address);
    return index < allocation_count && allocations[index].address <= address ? allocations[index] : (Allocation){0};
}

static bool is_allocated(u64 address, u64 size) {
    Allocation found = allocation_at(address);
    return found.kind && size <= found.address + found.size - address;
}

static void add_allocation(u64 address, u64 size, enum Kind kind) {
    LOCKED;
    size_t index = index_at(address);
    allocations = realloc(allocations, ++allocation_count * sizeof *allocations);
    memmove(allocations + index + 1, allocations + index, (allocation_count - 1 - index) * sizeof *allocations);
    allocations[index] = (Allocation){address, size, kind, current_device()};
}

static int remove_allocation(u64 address, enum Kind kind, Allocation* removed) {
    LOCKED;
    *removed = allocation_at(address);
    if (removed->address != address || removed->kind != kind)
        return fault(cudaErrorInvalidValue, "%#llx is freed, and is no allocation of that kind", address);
    size_t index = index_at(address);
    memmove(allocations + index, allocations + index + 1, (--allocation_count - index) * sizeof *allocations);
    return 0;
}

// Bounds

static u16 bytes_in_granule(u64 size, u64 offset) {
    return size <= offset ? 0 : size - offset < GRANULE ? size - offset : GRANULE;
}

static void set_bounds(u64 address, u64 size, u64 readable, u64 writable) {
    Granule* granule = granule_at(address);
    for (u64 offset = 0; offset < size; offset += GRANULE)
        *granule++ = (Granule){queue_time, bytes_in_granule(readable, offset), bytes_in_granule(writable, offset)};
}

// `time` is when the work was queued. An atomic may change a word that only starts in bounds, as for a last float16.
static const char* why_out_of_bounds(u64 address, u64 size, enum Access access, u32 time) {
    if (!is_allocated(address, access == ATOMIC ? 1 : size)) return "outside every allocation";
    for (u64 at = address, end = address + (access == ATOMIC ? 1 : size); at < end; at = round_up(at + 1, GRANULE)) {
        Granule granule = *granule_at(at);
        if (granule.changed >= time) continue;
        if (!granule.readable)
            return at == address ? "in freed memory, or past the end of an allocation"
                                 : "past the end of an allocation";
        if (bytes_in_granule(end, at - at % GRANULE) > (access == LOAD ? granule.readable : granule.writable))
            return "past the end of an allocation";
    }
    return NULL;
}

u8* device_bytes_at(u64 address, u32 size, enum Access access, const Work* work, const char** why) {
    u64 offset = address - first_address;
    if (offset / BYTES_PER_DEVICE == (u64)work->device) {
        Granule granule = granules[offset / GRANULE];
        if (offset % GRANULE + size <= (access == LOAD ? granule.readable : granule.writable))
            return device_bytes + offset;
        *why = why_out_of_bounds(address, size, access, work->time);
    } else if (is_on_device(address)) {
        *why = "in the memory of another device";
    } else {
        *why = is_allocated(address, size) ? NULL : "not in device memory";
    }
    return *why ? NULL : bytes_at(address);
}

// The same for Python code that stands in for a kernel. It gives the reason for a refusal, or null.
const char* sim_view(u64 address, u64 size, enum Access access, int device, u32 time, u8** bytes) {
    *bytes = bytes_at(address);
    if (!is_on_device(address)) return is_allocated(address, size) ? NULL : "not in device memory";
    return device_at(address) != device ? "in the memory of another device"
                                        : why_out_of_bounds(address, size, access, time);
}

u32 sim_queue_time(void) { return queue_time; }

// Allocating

// Goes round the device's range, so that a freed address stays invalid for as long as possible.
static u64 free_device_address(u64 size) {
    static u64 next_offsets[DEVICE_COUNT];
    u64 base = first_address + current_device() * BYTES_PER_DEVICE, *offset = &next_offsets[current_device()];
    for (int rounds = 0; rounds < 2;) {
        u64 address = base + *offset + GUARD_BYTES, end = address + round_up(size, GUARD_BYTES);
        size_t index = index_at(address - GUARD_BYTES);
        if (end + GUARD_BYTES > base + BYTES_PER_DEVICE) {
            *offset = 0, rounds++;
        } else if (index < allocation_count && allocations[index].address < end + GUARD_BYTES) {
            *offset = round_up(allocations[index].address + allocations[index].size - base, GUARD_BYTES);
        } else {
            *offset = end - base;
            return address;
        }
    }
    return 0;
}

static int allocate_on_device(u64* address, u64 size, enum Kind kind) {
    *address = free_device_address(size);
    if (!*address || !map(bytes_at(*address), size, PROT_READ | PROT_WRITE))
        return fail(cudaErrorMemoryAllocation, "out of memory");
    add_allocation(*address, size, kind);
    return 0;
}

static u64 free_device_bytes(void) {
    u64 used = sim_state.device_bytes[current_device()];
    return used < sim_state.memory_bytes ? sim_state.memory_bytes - used : 0;
}

static void count_allocation(u64 size, u64* held, u64* peak) {
    sim_state.allocations++, *held += size;
    if (*held > *peak) *peak = *held;
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
    u64 address = 0;
    TRY(need_context());
    if (size) {
        LOCKED;
        if (size > free_device_bytes()) return fail(cudaErrorMemoryAllocation, "out of memory");
        TRY(allocate_on_device(&address, size, DEVICE));
        count_allocation(size, &sim_state.device_bytes[current_device()], &sim_state.peak_device_bytes);
        set_bounds(address, size, size, size);
        poison(address, size);
    }
    *pointer = (void*)address;
    return 0;
}

// A module's variables, whose offsets are multiples of 512. They start as zeros, and are never freed.
int allocate_variables(const Variable* variables, u64* address, u8** bytes) {
    u64 size = 0;
    for (const Variable* each = variables; each->name; each++) size = each->offset + each->size;
    if (!size) return 0;
    LOCKED;
    TRY(allocate_on_device(address, size, VARIABLES));
    for (const Variable* each = variables; each->name; each++)
        set_bounds(*address + each->offset, each->size, each->size, each->size);
    *bytes = bytes_at(*address);
    return 0;
}

static int allocate_on_host(void** pointer, u64 size, enum Kind kind) {
    TRY(need_context());
    *pointer = NULL;
    if (!size) return 0;
    if (size > BYTES_PER_DEVICE || !(*pointer = map(NULL, size, PROT_READ | PROT_WRITE)))
        return fail(cudaErrorMemoryAllocation, "out of memory");
    poison((u64)*pointer, size);
    LOCKED;
    add_allocation((u64)*pointer, size, kind);
    if (kind == PINNED) count_allocation(size, &sim_state.pinned_bytes, &sim_state.peak_pinned_bytes);
    return 0;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
    return allocate_on_host(pointer, size, PINNED);
}
cudaError_t cudaMallocHost(void** pointer, size_t size) { return allocate_on_host(pointer, size, PINNED); }
cudaError_t cudaMallocManaged(void** pointer, size_t size, unsigned flags) {
    return allocate_on_host(pointer, size, MANAGED);
}

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned flags) {
    TRY(need_context());
    LOCKED;
    size_t index = index_at((u64)pointer);
    if (!size || (index < allocation_count && allocations[index].address < (u64)pointer + size))
        return fail(cudaErrorInvalidValue, "the memory is empty, or known to CUDA already");
    add_allocation((u64)pointer, size, REGISTERED);
    return 0;
}

cudaError_t cudaHostUnregister(void* pointer) {
    Allocation removed;
    return need_context() ?: remove_allocation((u64)pointer, REGISTERED, &removed);
}

cudaError_t cudaFree(void* pointer) {
    Allocation freed;
    TRY(need_context());
    if (!pointer) return 0;
    finish_work(-1);
    LOCKED;
    TRY(remove_allocation((u64)pointer, is_on_device((u64)pointer) ? DEVICE : MANAGED, &freed));
    if (freed.kind == MANAGED) return munmap(pointer, freed.size);
    set_bounds(freed.address, freed.size, 0, 0);
    map(bytes_at(freed.address), freed.size, PROT_NONE);
    sim_state.device_bytes[freed.device] -= freed.size;
    return 0;
}

// Nothing promises that this waits for queued copies, so it does not, and they fail.
cudaError_t cudaFreeHost(void* pointer) {
    Allocation freed;
    TRY(need_context());
    if (!pointer) return 0;
    LOCKED;
    TRY(remove_allocation((u64)pointer, PINNED, &freed));
    sim_state.pinned_bytes -= freed.size;
    return munmap(pointer, freed.size);
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
    TRY(need_context());
    *free_bytes = free_device_bytes(), *total_bytes = sim_state.memory_bytes;
    return 0;
}

// Copies

typedef struct { Work work; u64 address, size; int value; } Fill;
typedef struct { Work work; u64 target, source, size; bool is_pageable; u8 staged[]; } Copy;

static int run_fill(Work* work) {
    Fill* fill = (Fill*)work;
    if (is_allocated(fill->address, fill->size)) memset(bytes_at(fill->address), fill->value, fill->size);
    return 0;
}

static Work* new_fill(u64 address, u64 size, int value) {
    Fill* fill = NEW_WORK(Fill, run_fill, 0);
    fill->address = address, fill->size = size, fill->value = value;
    return &fill->work;
}

static int run_copy(Work* work) {
    Copy* copy = (Copy*)work;
    if (!copy->is_pageable && !is_allocated(copy->target, copy->size))
        return fault(cudaErrorIllegalAddress, "the target of a copy was freed before the copy ran");
    if (copy->source != (u64)copy->staged && !is_allocated(copy->source, copy->size))
        return fault(cudaErrorIllegalAddress, "the source of a copy was freed before the copy ran");
    memmove(bytes_at(copy->target), bytes_at(copy->source), copy->size);
    return 0;
}

enum Side { HOST_SIDE, DEVICE_SIDE, EITHER_SIDE };

static int check_range(const char* role, u64 address, u64 size, enum Access access, enum Side side) {
    enum Kind kind = allocation_at(address).kind;
    const char* why = NULL;
    if (is_on_device(address))
        why = side == HOST_SIDE ? "not in host memory" : why_out_of_bounds(address, size, access, queue_time + 1);
    else if (kind && !is_allocated(address, size)) why = "past the end of an allocation";
    else if (!kind && side == DEVICE_SIDE) why = "not in device memory";
    return why ? fault(cudaErrorInvalidValue, "the %s of %llu bytes at %#llx is %s", role, size, address, why) : 0;
}

// Pinned memory is read or written when the stream gets there, and pageable memory before this returns.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, enum cudaMemcpyKind kind, cudaStream_t handle) {
    u64 target = (u64)to, source = (u64)from;
    Stream* stream;
    TRY(find_stream(handle, &stream));
    if (!size) return 0;
    bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
    bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
    TRY(check_range("copy's target", target, size, STORE, kind == cudaMemcpyDefault ? EITHER_SIDE : to_device));
    TRY(check_range("copy's source", source, size, LOAD, kind == cudaMemcpyDefault ? EITHER_SIDE : from_device));
    bool is_staged = !allocation_at(source).kind, is_pageable = !allocation_at(target).kind;
    Copy* copy = NEW_WORK(Copy, run_copy, is_staged ? size : 0);
    copy->source = is_staged ? (u64)memcpy(copy->staged, from, size) : source;
    copy->target = target, copy->size = size, copy->is_pageable = is_pageable;
    {
        LOCKED;
        sim_state.copies++;
        if (is_on_device(target) != is_on_device(source))
            *(is_on_device(target) ? &sim_state.bytes_to_device : &sim_state.bytes_to_host) += size;
    }
    enqueue(stream, &copy->work);
    return is_pageable ? synchronize(stream) : 0;
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                              size_t height, enum cudaMemcpyKind kind, cudaStream_t stream) {
    if (width > to_pitch || width > from_pitch) return fail(cudaErrorInvalidValue, "a row is longer than its pitch");
    for (size_t row = 0; row < height; row++)
        TRY(cudaMemcpyAsync((u8*)to + row * to_pitch, (const u8*)from + row * from_pitch, width, kind, stream));
    return 0;
}

// A copy between device addresses does not make the host wait.
cudaError_t cudaMemcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height,
                         enum cudaMemcpyKind kind) {
    TRY(cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, width, height, kind, NULL));
    return is_on_device((u64)to) && is_on_device((u64)from) ? 0 : cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, enum cudaMemcpyKind kind) {
    return cudaMemcpy2D(to, size, from, size, size, 1, kind);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                                cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

// This one is ordered with all the work of both devices.
cudaError_t cudaMemcpyPeer(void* to, int to_device, const void* from, int from_device, size_t size) {
    TRY(need_context());
    finish_work(-1);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, NULL) ?: cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t size, cudaStream_t handle) {
    Stream* stream;
    TRY(find_stream(handle, &stream));
    if (!size) return 0;
    TRY(check_range("memset's target", (u64)pointer, size, STORE, DEVICE_SIDE));
    enqueue(stream, new_fill((u64)pointer, size, value));
    return 0;
}

cudaError_t cudaMemset(void* pointer, int value, size_t size) { return cudaMemsetAsync(pointer, value, size, NULL); }

// CuPy's pools

// A pool hands out memory that its stream's queued work may still use. Then the poison is queued too, and stands for
// that work: it overwrites what another stream has put there without waiting.
void sim_pool_allocated(u64 address, u64 size, u64 rounded_size, cudaStream_t handle) {
    Stream* stream;
    if (!is_running() || !is_on_device(address) || find_stream(handle, &stream)) return;
    LOCKED;
    u32 freed = 0;
    for (Granule* granule = granule_at(address); granule < granule_at(address + rounded_size); granule++)
        if (!granule->readable && granule->changed > freed) freed = granule->changed;
    set_bounds(address, rounded_size, rounded_size, size);
    if (has_work_from(stream, freed)) append(stream, new_fill(address, poisoned_bytes(size), POISON));
    else poison(address, size);
}

void sim_pool_freed(u64 address, u64 rounded_size) {
    if (!is_running() || !is_on_device(address)) return;
    LOCKED;
    set_bounds(address, rounded_size, 0, 0);
}

// What an address is

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, const void* pointer) {
    TRY(need_context());
    Allocation found = allocation_at((u64)pointer);
    bool on_device = found.kind && is_on_device(found.address);
    *attributes = (struct cudaPointerAttributes){
        .type = !found.kind ? cudaMemoryTypeUnregistered : on_device ? cudaMemoryTypeDevice
              : found.kind == MANAGED ? cudaMemoryTypeManaged : cudaMemoryTypeHost,
        .device = found.kind ? found.device : cudaInvalidDeviceId,
        .devicePointer = found.kind ? (void*)pointer : NULL,
        .hostPointer = on_device ? NULL : (void*)pointer,
    };
    return 0;
}

// The driver's calls, which kvikio makes. Unlike the next one, this gives zeros for memory that CUDA does not know.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values, CUdeviceptr address) {
    TRY(start());
    Allocation found = allocation_at(address);
    bool on_device = is_on_device(address) || found.kind == MANAGED;
    for (unsigned i = 0; i < count; i++) {
        switch (attributes[i]) {
        case CU_POINTER_ATTRIBUTE_CONTEXT: *(u64*)values[i] = found.kind ? found.device + 1 : 0; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: *(u64*)values[i] = found.kind ? address : 0; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
            *(int*)values[i] = found.kind ? found.device : CU_DEVICE_INVALID;
            break;
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            *(u32*)values[i] = !found.kind ? 0 : on_device ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
            break;
        default: return fault(CUDA_ERROR_NOT_SUPPORTED, "pointer attribute %d is not simulated", attributes[i]);
        }
    }
    return 0;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
    TRY(cuPointerGetAttributes(1, &attribute, &value, address));
    return allocation_at(address).kind ? 0 : fail(CUDA_ERROR_INVALID_VALUE, "invalid argument");
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
    TRY(check_context());
    Allocation found = allocation_at(address);
    if (base) *base = found.address;
    if (size) *size = found.size;
    return found.kind ? 0 : fail(CUDA_ERROR_NOT_FOUND, "%#llx is in no allocation", address);
}

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned flags) {
    return check_context() ?: (int)cudaHostAlloc(pointer, size, flags);
}
CUresult cuMemFreeHost(void* pointer) { return (int)cudaFreeHost(pointer); }
CUresult cuMemHostRegister(void* pointer, size_t size, unsigned flags) {
    return check_context() ?: (int)cudaHostRegister(pointer, size, flags);
}
CUresult cuMemHostUnregister(void* pointer) { return (int)cudaHostUnregister(pointer); }

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    return check_context() ?: (int)cudaMemcpyAsync((void*)to, (void*)from, size, cudaMemcpyDefault, stream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
    return check_context() ?: (int)cudaMemcpyAsync((void*)to, from, size, cudaMemcpyHostToDevice, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
    return check_context() ?: (int)cudaMemcpyAsync(to, (void*)from, size, cudaMemcpyDeviceToHost, stream);
}

CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                            CUmemcpyAttributes* attributes, size_t* attribute_indices, size_t attribute_count,
                            CUstream stream) {
    for (size_t i = 0; i < count; i++) TRY(cuMemcpyAsync(to[i], from[i], sizes[i], stream));
    return 0;
}
