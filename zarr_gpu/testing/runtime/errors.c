// Statuses and their texts, and the list of faults.
#include "runtime.h"

#include <stdarg.h>

typedef struct { int status; char text[1024]; } Error;
static __thread Error last;
static __thread bool is_unread;
static Error deferred[DEVICE_COUNT];
static char faults[64][sizeof last.text];  // the first ones, since later ones mostly follow from them
static u32 fault_count;

static void set_error(int status, const char* format, va_list arguments) {
    last.status = status, is_unread = true;
    vsnprintf(last.text, sizeof last.text, format, arguments);
}

int fail(int status, const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    set_error(status, format, arguments);
    va_end(arguments);
    return status;
}

int fault(int status, const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    set_error(status, format, arguments);
    va_end(arguments);
    fprintf(stderr, "simulated GPU: %s\n", last.text);  // a destructor or a handler may swallow the error
    LOCKED;
    if (fault_count < sizeof faults / sizeof *faults) strcpy(faults[fault_count++], last.text);
    return status;
}

// Unlike a GPU's, the error of a kernel is reported once and leaves the context usable, so that later tests run.
void defer_error(int device, int status) {
    LOCKED;
    if (!deferred[device].status) deferred[device] = last, deferred[device].status = status;
}

int deferred_error(int device) {
    LOCKED;
    int status = deferred[device].status;
    deferred[device].status = 0;
    return status ? fail(status, "%s", deferred[device].text) : 0;
}

void sim_fail_work(int device, const char* text) { defer_error(device, fault(cudaErrorLaunchFailure, "%s", text)); }

int sim_unknown_call(const char* name) { return fault(cudaErrorNotSupported, "%s is not simulated", name); }

const char* sim_fault_text(u32 number) { return number < fault_count ? faults[number] : NULL; }

void sim_clear_faults(void) {
    fault_count = 0;
    for (int device = 0; device < DEVICE_COUNT; device++) deferred[device].status = 0;
}

static const struct Names { int status; const char *in_runtime, *in_driver; } names[] = {
#define NAMES(in_runtime, in_driver) {in_runtime, #in_runtime, #in_driver}
    NAMES(cudaSuccess, CUDA_SUCCESS),
    NAMES(cudaErrorInvalidValue, CUDA_ERROR_INVALID_VALUE),
    NAMES(cudaErrorMemoryAllocation, CUDA_ERROR_OUT_OF_MEMORY),
    NAMES(cudaErrorInitializationError, CUDA_ERROR_NOT_INITIALIZED),
    NAMES(cudaErrorNoDevice, CUDA_ERROR_NO_DEVICE),
    NAMES(cudaErrorInvalidDevice, CUDA_ERROR_INVALID_DEVICE),
    NAMES(cudaErrorDeviceUninitialized, CUDA_ERROR_INVALID_CONTEXT),
    NAMES(cudaErrorNoKernelImageForDevice, CUDA_ERROR_NO_BINARY_FOR_GPU),
    NAMES(cudaErrorInvalidPtx, CUDA_ERROR_INVALID_PTX),
    NAMES(cudaErrorInvalidResourceHandle, CUDA_ERROR_INVALID_HANDLE),
    NAMES(cudaErrorSymbolNotFound, CUDA_ERROR_NOT_FOUND),
    NAMES(cudaErrorNotReady, CUDA_ERROR_NOT_READY),
    NAMES(cudaErrorIllegalAddress, CUDA_ERROR_ILLEGAL_ADDRESS),
    NAMES(cudaErrorLaunchTimeout, CUDA_ERROR_LAUNCH_TIMEOUT),
    NAMES(cudaErrorAssert, CUDA_ERROR_ASSERT),
    NAMES(cudaErrorIllegalInstruction, CUDA_ERROR_ILLEGAL_INSTRUCTION),
    NAMES(cudaErrorMisalignedAddress, CUDA_ERROR_MISALIGNED_ADDRESS),
    NAMES(cudaErrorLaunchFailure, CUDA_ERROR_LAUNCH_FAILED),
    NAMES(cudaErrorNotSupported, CUDA_ERROR_NOT_SUPPORTED),
    NAMES(cudaErrorUnknown, CUDA_ERROR_UNKNOWN),
};

static const struct Names* names_of(int status) {
    const struct Names* found = names;
    while (found->status != status && found->status != cudaErrorUnknown) found++;
    return found;
}

const char* cudaGetErrorName(cudaError_t status) { return names_of(status)->in_runtime; }

const char* cudaGetErrorString(cudaError_t status) {
    return status && (int)status == last.status ? last.text : cudaGetErrorName(status);
}

cudaError_t cudaPeekAtLastError(void) { return is_unread ? last.status : 0; }

cudaError_t cudaGetLastError(void) {
    cudaError_t status = cudaPeekAtLastError();
    is_unread = false;
    return status;
}

CUresult cuGetErrorName(CUresult status, const char** name) {
    *name = names_of(status)->in_driver;
    return 0;
}

CUresult cuGetErrorString(CUresult status, const char** text) {
    *text = cudaGetErrorString((int)status);
    return 0;
}
