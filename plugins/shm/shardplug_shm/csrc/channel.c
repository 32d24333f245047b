/* Where things are in the mapping, and how ranks wait for each other. */
#define _GNU_SOURCE
#include "channel.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

_Static_assert(ATOMIC_INT_LOCK_FREE == 2, "atomics that take a lock do not work across processes");

#define PAGE 4096
#define POLL_NS 100000000
#define MIN_SPIN_NS 10000

_Static_assert(sizeof(Board) <= PAGE && sizeof(Header) <= PAGE, "each is given one page");

size_t mapping_size(int size, size_t capacity) {
    return PAGE + 2 * (size_t)size * (PAGE + capacity);
}

Header *header_of(const Channel *c, int rank, uint32_t step) {
    size_t slot = 2 * (size_t)rank + (step & 1);
    return (Header *)((char *)c->board + PAGE + slot * (PAGE + c->capacity));
}

char *data_of(const Channel *c, int rank, uint32_t step) {
    return (char *)header_of(c, rank, step) + PAGE;
}

/* A slot holds this step or the one two before, so equality is enough and steps may wrap. */
bool has_arrived(const Channel *c, int rank) {
    Header *header = header_of(c, rank, c->step);
    return atomic_load_explicit(&header->step, memory_order_acquire) == c->step;
}

/* The first rank, from `rank` on, that has not arrived. `size` if there is none. */
static int first_absent(const Channel *c, int rank) {
    while (rank < c->size && has_arrived(c, rank)) rank++;
    return rank;
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void ring(Board *board) {
    atomic_fetch_add(&board->bell, 1);
    syscall(SYS_futex, &board->bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

/* Whether all peers arrived while spinning was worth it. */
static bool spin(const Channel *c, int cpu, int64_t until) {
    for (int rank = 0; (rank = first_absent(c, rank)) < c->size;) {
        /* A peer that last ran on this core is probably queued behind this very process. */
        Header *last = header_of(c, rank, c->step - 1);
        if (now_ns() >= until || atomic_load_explicit(&last->cpu, memory_order_relaxed) == cpu)
            return false;
        for (int i = 0; i < 16 && !has_arrived(c, rank); i++) relax();
    }
    return true;
}

/* A futex rather than sched_yield, which loses a whole time slice to any other busy process. */
static Status sleep_until_all_arrive(Channel *c, int64_t start) {
    Board *board = c->board;
    Status status = DONE;
    atomic_fetch_add(&board->sleepers, 1);
    atomic_thread_fence(memory_order_seq_cst); /* pairs with the one in take_step */
    for (int64_t next_poll = start + POLL_NS; status == DONE;) {
        uint32_t bell = atomic_load(&board->bell);
        bool hopeless = atomic_load(&board->quitter);
        if (first_absent(c, 0) == c->size) break;
        int64_t now = now_ns();
        if (hopeless || now >= next_poll) {
            if (!c->keep_waiting(c, (double)(now - start) / 1e9)) status = ABANDONED;
            next_poll = now_ns() + POLL_NS;
        } else {
            struct timespec timeout = {.tv_nsec = (long)(next_poll - now)};
            syscall(SYS_futex, &board->bell, FUTEX_WAIT, bell, &timeout, NULL, 0);
        }
    }
    atomic_fetch_sub(&board->sleepers, 1);
    return status;
}

/* Publishes the slot for `step + 1`, and waits for the peers' slots. */
Status take_step(Channel *c) {
    Header *mine = header_of(c, c->rank, ++c->step);
    int cpu = sched_getcpu();
    atomic_store_explicit(&mine->cpu, cpu, memory_order_relaxed);
    atomic_store_explicit(&mine->step, c->step, memory_order_release);
    /* Either the last rank to arrive sees a sleeper, or that sleeper sees that all have arrived. */
    atomic_thread_fence(memory_order_seq_cst);
    if (first_absent(c, 0) == c->size) {
        if (atomic_load_explicit(&c->board->sleepers, memory_order_relaxed)) ring(c->board);
        return DONE;
    }
    int64_t start = now_ns();
    if (spin(c, cpu, start + c->spin_ns)) {
        c->spin_ns = c->max_spin_ns;
        return DONE;
    }
    Status status = sleep_until_all_arrive(c, start);
    /* Long waits suggest that other jobs want the cores, so spin less until waits are short. */
    if (now_ns() - start < c->max_spin_ns) c->spin_ns = c->max_spin_ns;
    else if (c->spin_ns > MIN_SPIN_NS) c->spin_ns /= 2;
    return status;
}

/* Tells the peers that this rank will take no more steps. Only the first reason is kept. */
void abandon(Channel *c, const char *reason) {
    Board *board = c->board;
    if (atomic_exchange(&board->claimed, 1)) return;
    snprintf(board->reason, sizeof board->reason, "%s", reason);
    atomic_store(&board->quitter, c->rank + 1);
    ring(board);
}
