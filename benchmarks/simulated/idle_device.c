// Preloaded by host_cost.py. Launches and copies are only counted, and files move no byte to or from pinned memory.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/aio_abi.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>

// Pinned memory lies in a range of its own, and no address is used twice.
#define PINNED_START (3UL << 44)
enum { PAGE_BYTES = 4096, OUT_OF_MEMORY = 2 };

unsigned long launch_count, copy_count;
static unsigned long pinned_end = PINNED_START;

static int is_pinned(unsigned long address) { return address >= PINNED_START && address < pinned_end; }

int idle_cuLaunchKernel(void) { return launch_count++, 0; }
int idle_cudaMemcpyAsync(void) { return copy_count++, 0; }
int idle_cudaMemsetAsync(void) { return copy_count++, 0; }
int idle_cudaFreeHost(void) { return 0; }

int idle_cudaHostAlloc(void** pointer, size_t size) {
    void* wanted = (void*)__atomic_fetch_add(&pinned_end, (size / PAGE_BYTES + 1) * PAGE_BYTES, __ATOMIC_RELAXED);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    *pointer = mmap(wanted, size + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
    return *pointer == wanted ? 0 : OUT_OF_MEMORY;
}

typedef ssize_t (*Transfer)(int file, const struct iovec* parts, int count, off64_t at, int flags);

ssize_t preadv64v2(int file, const struct iovec* parts, int count, off64_t at, int flags) {
    static Transfer real;
    struct stat status;
    if (count != 1 || !is_pinned((unsigned long)parts->iov_base) || fstat(file, &status))
        return (real = real ?: dlsym(RTLD_NEXT, "preadv64v2"))(file, parts, count, at, flags);
    return at >= status.st_size ? 0 : parts->iov_len < status.st_size - at ? parts->iov_len : status.st_size - at;
}

ssize_t pwritev64v2(int file, const struct iovec* parts, int count, off64_t at, int flags) {
    static Transfer real;
    if (count && is_pinned((unsigned long)parts->iov_base)) return parts->iov_len;
    return (real = real ?: dlsym(RTLD_NEXT, "pwritev64v2"))(file, parts, count, at, flags);
}

// For Linux's asynchronous reads and writes, which the next `io_getevents` of the thread reports as done.
long syscall(long number, long a, long b, long c, long d, long e, long f) {
    static long (*real)(long, ...);
    static __thread struct iocb** skipped;
    static __thread long skipped_count;
    if (number == SYS_io_submit && b && is_pinned((*(struct iocb**)c)->aio_buf))
        return skipped = (struct iocb**)c, skipped_count = b;
    if (number != SYS_io_getevents || !skipped)
        return (real = real ?: dlsym(RTLD_NEXT, "syscall"))(number, a, b, c, d, e, f);
    for (long i = 0; i < skipped_count; i++)
        ((struct io_event*)d)[i] = (struct io_event){skipped[i]->aio_data, 0, skipped[i]->aio_nbytes};
    return skipped = 0, skipped_count;
}
