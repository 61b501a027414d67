// Loading modules of PTX, and checking and queueing their launches.
#include "runtime.h"

#include <dlfcn.h>
#include <limits.h>

struct CUmod_st { const Program* program; int device; u64 globals; };

struct CUfunc_st {
    const Kernel* kernel;
    CUmodule module;
    u32 static_shared_bytes, max_dynamic_shared_bytes;
    int carveout;
    u64 launches;
    CUfunction next;
};

static CUfunction functions;

typedef struct { const char* ptx; int status; char path_or_error[PATH_MAX]; } Compilation;

static void compile(void* argument) {
    Compilation* compilation = argument;
    compilation->status = sim_callbacks.compile(compilation->ptx, compilation->path_or_error);
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    TRY(check_context());
    if (!strstr(image, ".version"))
        return fault(CUDA_ERROR_NO_BINARY_FOR_GPU, "the module is GPU machine code, and the simulator runs only PTX");
    Compilation compilation = {image};
    call_on_new_thread(compile, &compilation);
    if (compilation.status) return fault(CUDA_ERROR_INVALID_PTX, "%s", compilation.path_or_error);
    void* library = dlopen(compilation.path_or_error, RTLD_NOW);
    if (!library) return fault(CUDA_ERROR_INVALID_PTX, "%s", dlerror());
    struct CUmod_st loaded = {dlsym(library, "program"), current_device()};
    u8* bytes = NULL;
    TRY(allocate_variables(loaded.program->globals, &loaded.globals, &bytes));
    loaded.program->initialize(bytes, loaded.globals);
    *(*module = malloc(sizeof loaded)) = loaded;
    return 0;
}

// The module stays loaded, since queued launches may need it.
CUresult cuModuleUnload(CUmodule module) { return 0; }

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* size, CUmodule module, const char* name) {
    const Variable* variable = module->program->globals;
    while (variable->name && strcmp(variable->name, name)) variable++;
    if (!variable->name) return fail(CUDA_ERROR_NOT_FOUND, "named symbol not found");
    if (address) *address = module->globals + variable->offset;
    if (size) *size = variable->size;
    return 0;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    const Kernel* kernel = module->program->kernels;
    while (kernel->name && strcmp(kernel->name, name)) kernel++;
    if (!kernel->name) return fail(CUDA_ERROR_NOT_FOUND, "named symbol not found");
    u32 shared_bytes = 0;
    for (const Variable* variable = kernel->shared; variable->name; variable++) shared_bytes += variable->size;
    if (shared_bytes > DEFAULT_SHARED_BYTES)
        return fault(CUDA_ERROR_INVALID_PTX, "%s has %u bytes of static shared memory, which is over 48 KiB", name,
                     shared_bytes);
    LOCKED;
    *function = malloc(sizeof **function);
    **function =
        (struct CUfunc_st){kernel, module, shared_bytes, DEFAULT_SHARED_BYTES - shared_bytes, -1, 0, functions};
    functions = *function;
    return 0;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
    switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = function->kernel->max_threads; break;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = function->static_shared_bytes; break;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: *value = function->max_dynamic_shared_bytes; break;
    case CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: *value = function->carveout; break;
    default: *value = 0;  // such as the number of registers, which only NVIDIA's assembler knows
    }
    return 0;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
        function->carveout = value;
    } else if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
        return fault(CUDA_ERROR_NOT_SUPPORTED, "function attribute %d is not simulated", attribute);
    } else if (value < 0 || value + function->static_shared_bytes > sim_state.shared_bytes ||
               value > MAX_SHARED_BYTES) {
        return fail(CUDA_ERROR_INVALID_VALUE, "%s cannot have %d bytes of shared memory", function->kernel->name,
                    value);
    } else {
        function->max_dynamic_shared_bytes = value;
    }
    return 0;
}

// By threads and shared memory alone, since the number of registers is unknown.
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int threads,
                                                     size_t dynamic_bytes) {
    int most_threads, most_blocks;
    TRY(cudaDeviceGetAttribute(&most_threads, cudaDevAttrMaxThreadsPerMultiProcessor, function->module->device));
    TRY(cudaDeviceGetAttribute(&most_blocks, cudaDevAttrMaxBlocksPerMultiprocessor, function->module->device));
    if (threads <= 0) return fail(CUDA_ERROR_INVALID_VALUE, "invalid argument");
    int by_memory = sim_state.shared_bytes / (function->static_shared_bytes + dynamic_bytes ?: 1);
    *blocks = most_threads / threads < most_blocks ? most_threads / threads : most_blocks;
    if (by_memory < *blocks) *blocks = by_memory;
    return 0;
}

CUresult cuOccupancyMaxPotentialBlockSize(int* blocks, int* threads, CUfunction function, CUoccupancyB2DSize bytes_for,
                                          size_t dynamic_bytes, int limit) {
    *threads = limit > 0 && (u32)limit < function->kernel->max_threads ? (u32)limit : function->kernel->max_threads;
    TRY(cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, *threads,
                                                    bytes_for ? bytes_for(*threads) : dynamic_bytes));
    *blocks *= PROCESSOR_COUNT;
    return 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned dynamic_bytes, CUstream handle, void** arguments,
                        void** extra) {
    Stream* stream;
    TRY(check_context() ?: find_stream(handle, &stream));
    const Kernel* kernel = function->kernel;
    int device = function->module->device;
    u64 blocks = (u64)grid_x * grid_y * grid_z, threads = (u64)block_x * block_y * block_z;
    if (extra) return sim_unknown_call("the argument `extra` of cuLaunchKernel");
    if (device != current_device() || device != device_of(stream))
        return fault(CUDA_ERROR_INVALID_HANDLE, "%s was loaded on device %d, and is launched on another", kernel->name,
                     device);
    if (!blocks || grid_x >> 31 || (grid_y | grid_z) >> 16 || !threads || threads > kernel->max_threads || block_z > 64)
        return fault(CUDA_ERROR_INVALID_VALUE, "%s cannot run %llu blocks of %llu threads", kernel->name, blocks,
                     threads);
    if (dynamic_bytes > function->max_dynamic_shared_bytes)
        return fault(CUDA_ERROR_INVALID_VALUE, "%s may not have %u bytes of shared memory", kernel->name,
                     dynamic_bytes);

    u32 size = 0;
    for (const Variable* each = kernel->parameters; each->name; each++) size = each->offset + each->size;
    if (size > MAX_PARAMETER_BYTES)
        return fault(CUDA_ERROR_INVALID_VALUE, "the parameters of %s are too large", kernel->name);
    Launch* launch = NEW_WORK(Launch, run_kernel, size);
    *launch = (Launch){
        .work = launch->work,
        .kernel = kernel,
        .grid = {grid_x, grid_y, grid_z},
        .block = {block_x, block_y, block_z},
        .dynamic_shared_bytes = dynamic_bytes,
        .parameter_bytes = size,
        .globals = function->module->globals,
    };
    for (const Variable* each = kernel->parameters; each->name; each++)
        memcpy(launch->parameters + each->offset, *arguments++, each->size);
    __atomic_add_fetch(&function->launches, 1, __ATOMIC_RELAXED);
    enqueue(stream, &launch->work);
    return 0;
}

// Gives the name of a kernel that has been launched since it was last named here, and how often; or null.
const char* sim_take_launches(u64* count) {
    LOCKED;
    for (CUfunction function = functions; function; function = function->next)
        if (function->launches && (*count = __atomic_exchange_n(&function->launches, 0, __ATOMIC_RELAXED)))
            return function->kernel->name;
    return NULL;
}
