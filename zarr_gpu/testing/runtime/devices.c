// Starting CUDA, the devices' properties, and each thread's current device and context.
#include "runtime.h"

#define NAME "Simulated GPU"

State sim_state = {.memory_bytes = 16ULL << 30, .shared_bytes = MAX_SHARED_BYTES, .switch_interval = 16};
pthread_mutex_t table_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static bool has_started, forked_after_start;

// Each device has only its primary context, whose handle is the device's number plus one.
static __thread uintptr_t context, pushed_contexts[16];
static __thread u32 pushed_count;
static __thread int selected_device;  // the runtime's choice while no context is current

static void note_fork(void) {
    forked_after_start = true;
    table_lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
}

bool is_running(void) { return has_started && !forked_after_start; }

int start(void) {
    if (forked_after_start) return fail(cudaErrorInitializationError, "initialization error");
    if (has_started) return 0;
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && (!*visible || *visible == '-')) return fail(cudaErrorNoDevice, "no CUDA-capable device is detected");
    LOCKED;
    if (!has_started) {
        TRY(reserve_addresses());
        pthread_atfork(NULL, NULL, note_fork);
        has_started = true;
    }
    return 0;
}

int current_device(void) { return context ? (int)context - 1 : selected_device; }

static uintptr_t retain_context(int device) {
    if (!(sim_state.context_bits >> device & 1))
        __atomic_or_fetch(&sim_state.context_bits, 1 << device, __ATOMIC_RELAXED);
    return device + 1;
}

int need_context(void) {
    TRY(start());
    context = retain_context(current_device());
    return 0;
}

int check_context(void) {
    TRY(start());
    return context ? 0 : fault(CUDA_ERROR_INVALID_CONTEXT, "the driver is called from a thread without a context");
}

static int check_device(int device) {
    TRY(start());
    return (u32)device < DEVICE_COUNT ? 0 : fail(cudaErrorInvalidDevice, "invalid device ordinal");
}

// An H100's instructions and limits. Features that are not simulated, such as textures, are reported as absent.
static int attribute_of(enum cudaDeviceAttr attribute, int device) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMultiProcessorCount: return PROCESSOR_COUNT;
    case cudaDevAttrWarpSize: return WARP_SIZE;
    case cudaDevAttrMaxThreadsPerBlock: case cudaDevAttrMaxBlockDimX: case cudaDevAttrMaxBlockDimY: return MAX_THREADS;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 0x7fffffff;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 0xffff;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return 64 << 10;
    case cudaDevAttrTotalConstantMemory: return 64 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlock: return DEFAULT_SHARED_BYTES;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
        return sim_state.shared_bytes;
    case cudaDevAttrUnifiedAddressing: case cudaDevAttrCanMapHostMemory: case cudaDevAttrManagedMemory:
    case cudaDevAttrHostRegisterSupported: case cudaDevAttrStreamPrioritiesSupported:
        return 1;
    case cudaDevAttrPciBusId: return device;
    default: return 0;
    }
}

cudaError_t cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr attribute, int device) {
    TRY(check_device(device));
    *value = attribute_of(attribute, device);
    return 0;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
    TRY(check_device(device));
#define OF(attribute) attribute_of(cudaDevAttr##attribute, device)
    *properties = (struct cudaDeviceProp){
        .name = NAME,
        .totalGlobalMem = sim_state.memory_bytes,
        .major = OF(ComputeCapabilityMajor),
        .multiProcessorCount = OF(MultiProcessorCount),
        .warpSize = OF(WarpSize),
        .maxThreadsPerBlock = OF(MaxThreadsPerBlock),
        .maxThreadsDim = {OF(MaxBlockDimX), OF(MaxBlockDimY), OF(MaxBlockDimZ)},
        .maxGridSize = {OF(MaxGridDimX), OF(MaxGridDimY), OF(MaxGridDimZ)},
        .maxThreadsPerMultiProcessor = OF(MaxThreadsPerMultiProcessor),
        .maxBlocksPerMultiProcessor = OF(MaxBlocksPerMultiprocessor),
        .regsPerBlock = OF(MaxRegistersPerBlock),
        .regsPerMultiprocessor = OF(MaxRegistersPerMultiprocessor),
        .totalConstMem = OF(TotalConstantMemory),
        .sharedMemPerBlock = OF(MaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = OF(MaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = OF(MaxSharedMemoryPerMultiprocessor),
        .unifiedAddressing = OF(UnifiedAddressing),
        .canMapHostMemory = OF(CanMapHostMemory),
        .managedMemory = OF(ManagedMemory),
        .pciBusID = OF(PciBusId),
    };
    return 0;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
    TRY(check_device(device));
    snprintf(text, size, "0000:%02x:00.0", device);
    return 0;
}

// As between most pairs of cards, a kernel cannot reach the other device's memory. Copies can.
cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
    *can = 0;
    return check_device(device) ?: check_device(peer);
}

cudaError_t cudaGetDeviceCount(int* count) {
    TRY(start());
    *count = DEVICE_COUNT;
    return 0;
}

cudaError_t cudaGetDevice(int* device) {
    TRY(start());
    watch_pools_of_thread();  // a pool asks for the device before it allocates
    *device = current_device();
    return 0;
}

cudaError_t cudaSetDevice(int device) {
    TRY(check_device(device));
    selected_device = device, context = retain_context(device);
    return 0;
}

cudaError_t cudaDriverGetVersion(int* version) {
    *version = CUDA_VERSION;
    return 0;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

// The driver's calls. The two interfaces give the same numbers to attributes and to statuses.

CUresult cuInit(unsigned flags) { return start(); }
CUresult cuDriverGetVersion(int* version) { return (int)cudaDriverGetVersion(version); }
CUresult cuDeviceGetCount(int* count) { return (int)cudaGetDeviceCount(count); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    return (int)cudaDeviceGetAttribute(value, (int)attribute, device);
}

CUresult cuDeviceGet(CUdevice* device, int number) {
    *device = number;
    return check_device(number);
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
    snprintf(name, size, NAME);
    return check_device(device);
}

// NVRTC asks for the driver's private functions, and does without them.
CUresult cuGetExportTable(const void** table, const CUuuid* id) {
    *table = NULL;
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
    TRY(check_device(device));
    *handle = (CUcontext)retain_context(device);
    return 0;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return check_device(device); }

CUresult cuCtxGetCurrent(CUcontext* handle) {
    *handle = (CUcontext)context;
    return start();
}

CUresult cuCtxSetCurrent(CUcontext handle) {
    TRY(start());
    if ((uintptr_t)handle > DEVICE_COUNT) return fault(CUDA_ERROR_INVALID_CONTEXT, "%p is not a context", handle);
    context = (uintptr_t)handle;
    return 0;
}

CUresult cuCtxPushCurrent(CUcontext handle) {
    uintptr_t earlier = context;
    if (pushed_count == sizeof pushed_contexts / sizeof context)
        return fault(CUDA_ERROR_INVALID_VALUE, "too many contexts");
    TRY(cuCtxSetCurrent(handle));
    pushed_contexts[pushed_count++] = earlier;
    return 0;
}

CUresult cuCtxPopCurrent(CUcontext* handle) {
    TRY(check_context());
    if (handle) *handle = (CUcontext)context;
    context = pushed_count ? pushed_contexts[--pushed_count] : 0;
    return 0;
}

CUresult cuCtxGetDevice(CUdevice* device) {
    *device = current_device();
    return context ? 0 : fail(CUDA_ERROR_INVALID_CONTEXT, "invalid device context");
}

// kvikio must find these two when it loads, and does not call them in compatibility mode.
CUresult cuCtxCreate(CUcontext* handle, CUctxCreateParams* options, unsigned flags, CUdevice device) {
    return sim_unknown_call("cuCtxCreate");
}
CUresult cuCtxDestroy(CUcontext handle) { return sim_unknown_call("cuCtxDestroy"); }
