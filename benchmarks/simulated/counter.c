// Loaded by instructions.py. The simulator runs one block at a time, whose threads count their instructions here.
#include <string.h>

enum { MAX_THREADS = 1024, WARP_SIZE = 32, MAX_KERNELS = 256 };

unsigned long thread_instructions[MAX_THREADS];
// Ends with a null name. instructions.py mirrors it.
struct { const char* name; unsigned long warp_instructions, longest_thread; } totals[MAX_KERNELS + 1];
static unsigned kernel, unstarted_threads;

// A warp issues as many instructions as its busiest lane.
void finish_block(void) {
    for (unsigned first = 0; first < MAX_THREADS; first += WARP_SIZE) {
        unsigned long most = 0;
        for (unsigned thread = first; thread < first + WARP_SIZE; thread++)
            if (thread_instructions[thread] > most) most = thread_instructions[thread];
        totals[kernel].warp_instructions += most;
        if (most > totals[kernel].longest_thread) totals[kernel].longest_thread = most;
    }
    memset(thread_instructions, 0, sizeof thread_instructions);
}

void start_thread(const char* name, unsigned block_threads) {
    if (!unstarted_threads) {
        finish_block();
        for (kernel = 0; kernel < MAX_KERNELS - 1 && totals[kernel].name && strcmp(totals[kernel].name, name);) kernel++;
        totals[kernel].name = name, unstarted_threads = block_threads;
    }
    unstarted_threads--;
}
