// Streams and events. A stream's work runs only when something waits for it, so a missing wait gives wrong values.
#include "runtime.h"

#include <time.h>
#include <unistd.h>

// A GPU's queue is finite too, and a program that never waits must not fill the host's memory.
enum { MAX_QUEUED = 4096 };
// A loop that polls must end, but CuPy's own occasional queries should not hide a missing wait.
enum { QUERIES_BEFORE_RUNNING = 3 };
// A program may wait for a host function by other means than CUDA's.
enum { HOST_FUNCTION_DELAY_MICROSECONDS = 500000 };

struct Stream {
    int device, priority;
    u32 flags, queries;
    u64 queued, finished;
    Work *first, *last;
    Stream* next_busy;
};

typedef struct { Stream* stream; u64 count; } Position;  // after so much of a stream's work
typedef struct { int device; u32 flags, queries; Position position; double milliseconds; } Event;

u32 queue_time;
static Stream legacy_streams[DEVICE_COUNT] = {{.device = 0}, {.device = 1}}, *busy_streams;
static __thread Stream* per_thread_streams[DEVICE_COUNT];
static pthread_mutex_t running_lock = PTHREAD_MUTEX_INITIALIZER;

// Handles. None is given out twice, so that the use of a destroyed one is always seen.

enum Kind { STREAM, EVENT };
enum { FIRST_HANDLE = 0x1000 };
static const char* const kind_names[] = {"stream", "event"};
static struct { enum Kind kind; void* object; }* handles;
static size_t handle_count;

static void* new_handle(enum Kind kind, void* object) {
    LOCKED;
    if (!(handle_count & (handle_count + 1))) handles = realloc(handles, 2 * (handle_count + 1) * sizeof *handles);
    handles[handle_count].kind = kind, handles[handle_count].object = object;
    return (void*)(FIRST_HANDLE + handle_count++);
}

static int find(enum Kind kind, void* handle, void** object) {
    TRY(need_context());
    LOCKED;
    size_t index = (size_t)handle - FIRST_HANDLE;
    if (index >= handle_count || handles[index].kind != kind)
        return fault(cudaErrorInvalidResourceHandle, "%p is no %s", handle, kind_names[kind]);
    *object = handles[index].object;
    return *object ? 0
                   : fault(cudaErrorInvalidResourceHandle, "the %s %p has been destroyed", kind_names[kind], handle);
}

// The object stays, since queued work may refer to it.
static int destroy(enum Kind kind, void* handle) {
    void* object;
    TRY(find(kind, handle, &object));
    LOCKED;
    handles[(size_t)handle - FIRST_HANDLE].object = NULL;
    return 0;
}

static Stream* new_stream(u32 flags, int priority) {
    Stream* stream = malloc(sizeof *stream);
    *stream = (Stream){.device = current_device(), .flags = flags, .priority = priority};
    return stream;
}

int find_stream(cudaStream_t handle, Stream** found) {
    if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread)
        return find(STREAM, handle, (void**)found);
    TRY(need_context());
    Stream** own = &per_thread_streams[current_device()];
    if (handle != cudaStreamPerThread) *found = &legacy_streams[current_device()];
    else *found = *own = *own ?: new_stream(cudaStreamDefault, 0);
    return 0;
}

int device_of(const Stream* stream) { return stream->device; }

// Running work

bool has_work_from(const Stream* stream, u32 time) {
    LOCKED;
    return stream->first && stream->first->time <= time;
}

static Work* next_work(Position until) {
    LOCKED;
    return until.stream && until.stream->finished < until.count ? until.stream->first : NULL;
}

static void remove_first(Stream* stream) {
    LOCKED;
    Work* work = stream->first;
    stream->first = work->next, stream->finished++, stream->queries = 0;
    free(work);
    if (stream->first) return;
    Stream** link = &busy_streams;
    while (*link != stream) link = &(*link)->next_busy;
    *link = stream->next_busy;
}

static void run_holding_lock(Position until) {
    for (Work* work; (work = next_work(until)); remove_first(until.stream)) {
        int status = work->run(work);
        if (status) defer_error(work->device, status);
    }
}

// A host function is itself running work. It comes here only through a destructor, and must not wait for itself.
static void run(Position until) {
    if (!next_work(until) || in_host_function() || !python_is_running()) return;
    void* gil = release_gil();
    pthread_mutex_lock(&running_lock);
    run_holding_lock(until);
    pthread_mutex_unlock(&running_lock);
    restore_gil(gil);
}

static int wait_for(Position position, int device) {
    run(position);
    return deferred_error(device);
}

static int query(Position position, int device, u32* queries) {
    if (!next_work(position)) return deferred_error(device);
    if (++*queries >= QUERIES_BEFORE_RUNNING) run(position);
    return cudaErrorNotReady;
}

static Position busy_since(int device, u32 time) {
    LOCKED;
    for (Stream* stream = busy_streams; stream; stream = stream->next_busy)
        if ((device < 0 || stream->device == device) && has_work_from(stream, time))
            return (Position){stream, stream->queued};
    return (Position){0};
}

// The stream that became busy last runs first, which is the order that shows a missing wait.
void finish_work(int device) {
    if (in_host_function() || !python_is_running()) return;
    u32 now = queue_time;
    for (Position position; (position = busy_since(device, now)).stream;) run(position);
}

// Queueing work

Work* new_work(int (*run)(Work*), size_t size) {
    Work* work = malloc(size);
    *work = (Work){.run = run};
    return work;
}

void append(Stream* stream, Work* work) {
    LOCKED;
    work->time = ++queue_time, work->device = stream->device;
    if (stream->first) stream->last->next = work;
    else stream->first = work, stream->next_busy = busy_streams, busy_streams = stream;
    stream->last = work, stream->queued++;
}

typedef struct { Work work; Position position; } Wait;

static int run_wait(Work* work) {
    run_holding_lock(((Wait*)work)->position);
    return 0;
}

static void append_wait(Stream* stream, Position position) {
    if (!next_work(position)) return;
    Wait* wait = NEW_WORK(Wait, run_wait, 0);
    wait->position = position;
    append(stream, &wait->work);
}

// The legacy default stream and the device's blocking streams wait for each other.
static Position end_of(Stream* stream) {
    LOCKED;
    Stream* legacy = &legacy_streams[stream->device];
    for (Stream* other = busy_streams; other; other = other->next_busy) {
        bool both_block = other->device == stream->device && !((other->flags | stream->flags) & cudaStreamNonBlocking);
        if (both_block && (stream == legacy) != (other == legacy))
            append_wait(stream, (Position){other, other->queued});
    }
    return (Position){stream, stream->queued};
}

static Position append_in_order(Stream* stream, Work* work) {
    LOCKED;
    end_of(stream);
    append(stream, work);
    return (Position){stream, stream->queued};
}

void enqueue(Stream* stream, Work* work) {
    u64 count = append_in_order(stream, work).count;
    if (count > MAX_QUEUED) run((Position){stream, count - MAX_QUEUED});
}

int synchronize(Stream* stream) { return wait_for(end_of(stream), stream->device); }

// Host functions

typedef struct { Work work; cudaHostFn_t function; void* argument; } HostFunction;

static int run_host_function(Work* work) {
    call_on_new_thread(((HostFunction*)work)->function, ((HostFunction*)work)->argument);
    return 0;
}

static Work* host_function(cudaHostFn_t function, void* argument) {
    HostFunction* call = NEW_WORK(HostFunction, run_host_function, 0);
    call->function = function, call->argument = argument;
    return &call->work;
}

static void* run_later(void* position) {
    usleep(HOST_FUNCTION_DELAY_MICROSECONDS);
    run(*(Position*)position);
    free(position);
    return NULL;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t function, void* argument) {
    Stream* stream;
    TRY(find_stream(handle, &stream));
    Position* position = malloc(sizeof *position);
    *position = append_in_order(stream, host_function(function, argument));
    pthread_t thread;
    if (!pthread_create(&thread, NULL, run_later, position)) pthread_detach(thread);
    return 0;
}

typedef struct { cudaStreamCallback_t function; cudaStream_t handle; void* argument; } Callback;

static void run_callback(void* pointer) {
    Callback* callback = pointer;
    callback->function(callback->handle, cudaSuccess, callback->argument);
    free(callback);
}

cudaError_t cudaStreamAddCallback(cudaStream_t handle, cudaStreamCallback_t function, void* argument, unsigned flags) {
    Callback* callback = malloc(sizeof *callback);
    *callback = (Callback){function, handle, argument};
    return cudaLaunchHostFunc(handle, run_callback, callback);
}

// For the libraries that Python code stands in for. They launch on the current device, as their kernels would.
int sim_enqueue(cudaStream_t handle, void* key) {
    Stream* stream;
    TRY(find_stream(handle, &stream));
    if (stream->device != current_device())
        return fault(cudaErrorInvalidResourceHandle, "a stream of device %d is used on device %d", stream->device,
                     current_device());
    enqueue(stream, host_function(sim_callbacks.run_work, key));
    return 0;
}

// Streams

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned flags, int priority) {
    TRY(need_context());
    *handle = new_handle(STREAM, new_stream(flags, priority));
    return 0;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
    return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* handle) { return cudaStreamCreateWithFlags(handle, cudaStreamDefault); }
cudaError_t cudaStreamDestroy(cudaStream_t handle) { return destroy(STREAM, handle); }

#define STREAM_PROPERTY(Status, name, Type, expression) \
    Status name(cudaStream_t handle, Type* value) {     \
        Stream* stream;                                 \
        TRY(find_stream(handle, &stream));              \
        *value = expression;                            \
        return 0;                                       \
    }
STREAM_PROPERTY(cudaError_t, cudaStreamGetFlags, unsigned, stream->flags)
STREAM_PROPERTY(cudaError_t, cudaStreamGetPriority, int, stream->priority)
STREAM_PROPERTY(cudaError_t, cudaStreamGetDevice, int, stream->device)
STREAM_PROPERTY(cudaError_t, cudaStreamIsCapturing, enum cudaStreamCaptureStatus, cudaStreamCaptureStatusNone)
STREAM_PROPERTY(CUresult, cuStreamGetCtx, CUcontext, (CUcontext)(stream->device + 1L))

// Nothing can be captured, so the mode only has to come back.
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode* mode) {
    static __thread enum cudaStreamCaptureMode current = cudaStreamCaptureModeGlobal;
    enum cudaStreamCaptureMode earlier = current;
    current = *mode, *mode = earlier;
    return 0;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
    Stream* stream;
    return find_stream(handle, &stream) ?: synchronize(stream);
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
    Stream* stream;
    return find_stream(handle, &stream) ?: query((Position){stream, stream->queued}, stream->device, &stream->queries);
}

cudaError_t cudaDeviceSynchronize(void) {
    TRY(need_context());
    finish_work(current_device());
    return deferred_error(current_device());
}

// Events

typedef struct { Work work; Event* event; } Timestamp;

static int run_timestamp(Work* work) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    ((Timestamp*)work)->event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    return 0;
}

static int find_event(cudaEvent_t handle, Event** found) { return find(EVENT, handle, (void**)found); }

static Position position_of(const Event* event) {
    LOCKED;
    return event->position;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
    TRY(need_context());
    Event* event = malloc(sizeof *event);
    *event = (Event){.device = current_device(), .flags = flags};
    *handle = new_handle(EVENT, event);
    return 0;
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) { return cudaEventCreateWithFlags(handle, cudaEventDefault); }
cudaError_t cudaEventDestroy(cudaEvent_t handle) { return destroy(EVENT, handle); }

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream_handle) {
    Event* event;
    Stream* stream;
    TRY(find_event(handle, &event) ?: find_stream(stream_handle, &stream));
    if (event->device != stream->device)
        return fault(cudaErrorInvalidResourceHandle, "an event of device %d is recorded on a stream of device %d",
                     event->device, stream->device);
    LOCKED;
    event->queries = 0;
    if (event->flags & cudaEventDisableTiming) {
        event->position = end_of(stream);
    } else {
        Timestamp* timestamp = NEW_WORK(Timestamp, run_timestamp, 0);
        timestamp->event = event;
        event->position = append_in_order(stream, &timestamp->work);
    }
    return 0;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream_handle, cudaEvent_t handle, unsigned flags) {
    Event* event;
    Stream* stream;
    TRY(find_event(handle, &event) ?: find_stream(stream_handle, &stream));
    append_wait(stream, position_of(event));
    return 0;
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
    Event* event;
    return find_event(handle, &event) ?: wait_for(position_of(event), event->device);
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
    Event* event;
    return find_event(handle, &event) ?: query(position_of(event), event->device, &event->queries);
}

// This is the CPU's time, and says nothing about a GPU's.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start_handle, cudaEvent_t end_handle) {
    Event *start, *end;
    TRY(find_event(start_handle, &start) ?: find_event(end_handle, &end));
    if ((start->flags | end->flags) & cudaEventDisableTiming || !start->position.stream || !end->position.stream)
        return fail(cudaErrorInvalidResourceHandle, "both events must have been recorded with timing");
    if (next_work(position_of(start)) || next_work(position_of(end)))
        return fail(cudaErrorNotReady, "device not ready");
    *milliseconds = end->milliseconds - start->milliseconds;
    return 0;
}

// The driver's calls, which kvikio makes.

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    return check_context() ?: (int)cudaStreamCreateWithFlags(stream, flags);
}
CUresult cuStreamDestroy(CUstream stream) { return (int)cudaStreamDestroy(stream); }
CUresult cuStreamSynchronize(CUstream stream) { return (int)cudaStreamSynchronize(stream); }
CUresult cuEventCreate(CUevent* event, unsigned flags) {
    return check_context() ?: (int)cudaEventCreateWithFlags(event, flags);
}
CUresult cuEventDestroy(CUevent event) { return (int)cudaEventDestroy(event); }
CUresult cuEventRecord(CUevent event, CUstream stream) { return (int)cudaEventRecord(event, stream); }
CUresult cuEventQuery(CUevent event) { return (int)cudaEventQuery(event); }
CUresult cuEventSynchronize(CUevent event) { return (int)cudaEventSynchronize(event); }
CUresult cuCtxSynchronize(void) {
    return check_context() ?: (int)cudaDeviceSynchronize();
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
    return (int)cudaLaunchHostFunc(stream, function, argument);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
    return (int)cudaThreadExchangeStreamCaptureMode((enum cudaStreamCaptureMode*)mode);
}
