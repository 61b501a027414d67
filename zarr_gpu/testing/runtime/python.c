// Living in a Python process: its lock, its callbacks, and its extension modules' pointers to CUDA's functions.
#include "runtime.h"

#include <link.h>

// The interpreter has these, as for any extension module. Declaring them spares users Python's headers.
int Py_IsInitialized(void);
int PyGILState_Check(void);
void* PyErr_Occurred(void);
void* PyEval_SaveThread(void);
void PyEval_RestoreThread(void* state);
void* PyThreadState_Get(void);
u64 PyThreadState_GetID(void* state);

Callbacks sim_callbacks;

bool python_is_running(void) { return Py_IsInitialized(); }

// CuPy's memory hooks belong to one thread, so each thread that may allocate has to install ours.
void watch_pools_of_thread(void) {
    static __thread u64 watched;
    if (!Py_IsInitialized() || !PyGILState_Check()) return;
    u64 thread = PyThreadState_GetID(PyThreadState_Get());
    if (thread == watched || PyErr_Occurred()) return;
    watched = thread;
    sim_callbacks.watch_pools();
}

// CuPy holds the GIL during some calls that wait, and the work that they wait for may need it.
void* release_gil(void) { return PyGILState_Check() ? PyEval_SaveThread() : NULL; }

void restore_gil(void* saved) {
    if (saved) PyEval_RestoreThread(saved);
}

typedef struct { void (*function)(void*); void* argument; } Call;
static __thread bool is_host_function;

bool in_host_function(void) { return is_host_function; }

static void* make_call(void* call) {
    is_host_function = true;
    ((Call*)call)->function(((Call*)call)->argument);
    return NULL;
}

// On the caller's thread, a callback would swallow a KeyboardInterrupt.
void call_on_new_thread(void (*function)(void*), void* argument) {
    pthread_t thread;
    void* gil = release_gil();
    if (pthread_create(&thread, NULL, make_call, &(Call){function, argument})) function(argument);
    else pthread_join(thread, NULL);
    restore_gil(gil);
}

// Sorted by `original`.
typedef struct { uintptr_t original, replacement; } Replacement;
typedef struct { const Replacement* rows; size_t count; } Replacements;

static int compare_originals(const void* a, const void* b) {
    return (*(uintptr_t*)a > *(uintptr_t*)b) - (*(uintptr_t*)a < *(uintptr_t*)b);
}

static int replace_in_module(struct dl_phdr_info* module, size_t size, void* data) {
    const Replacements* table = data;
    if (!strstr(module->dlpi_name, ".cpython-")) return 0;
    uintptr_t writable_from = 0;
    for (const ElfW(Phdr)* part = module->dlpi_phdr; part < module->dlpi_phdr + module->dlpi_phnum; part++)
        if (part->p_type == PT_GNU_RELRO) writable_from = part->p_vaddr + part->p_memsz;
    for (const ElfW(Phdr)* part = module->dlpi_phdr; part < module->dlpi_phdr + module->dlpi_phnum; part++) {
        if (part->p_type != PT_LOAD || !(part->p_flags & PF_W)) continue;
        uintptr_t first = part->p_vaddr > writable_from ? part->p_vaddr : writable_from;
        for (uintptr_t at = (first + 7) & ~7UL; at + 8 <= part->p_vaddr + part->p_memsz; at += 8) {
            uintptr_t* word = (uintptr_t*)(module->dlpi_addr + at);
            if (*word < table->rows[0].original || *word > table->rows[table->count - 1].original) continue;
            const Replacement* found = bsearch(word, table->rows, table->count, sizeof *found, compare_originals);
            if (found) *word = found->replacement;
        }
    }
    return 0;
}

// A Cython module copies the pointers of the functions that it imports into static variables.
void sim_replace_pointers(const Replacement* rows, size_t count) {
    dl_iterate_phdr(replace_in_module, &(Replacements){rows, count});
}
