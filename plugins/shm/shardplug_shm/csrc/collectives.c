/* The four collectives, as sequences of steps. Each takes at least one, even with no data. */
#include <string.h>

#include "channel.h"

/* Up to this many bytes, saving an all-reduce its second step matters more than moving less data.
 * A step costs far more when ranks must sleep through it. */
#define SMALL_SPINNING (2 * 1024)
#define SMALL_SLEEPING (32 * 1024)
#define LONGEST_SHARE (128 * 1024) /* stays in the second-level cache between the two steps */

#define TRY(call)                          \
    do {                                   \
        Status status = (call);            \
        if (status != DONE) return status; \
    } while (0)

#define EACH_RANK(rank) for (int rank = 0; rank < c->size; rank++)
#define EACH_PEER(peer) EACH_RANK(peer) if (peer != c->rank)

/* How much of a run of `size` bytes lies in the `room` bytes from `at`. */
static size_t piece(size_t size, size_t at, size_t room) {
    return size <= at ? 0 : size - at < room ? size - at : room;
}

/* An empty tensor's address is null, which neither memcpy nor pointer arithmetic allows. */
static void copy(char *to, size_t to_at, const char *from, size_t from_at, size_t size) {
    if (size) memcpy(to + to_at, from + from_at, size);
}

static size_t longest(const Channel *c, const size_t *sizes) {
    size_t most = 0;
    EACH_RANK(rank) most = sizes[rank] > most ? sizes[rank] : most;
    return most;
}

static void find_starts(const Channel *c, const size_t *sizes, size_t *starts) {
    size_t at = 0;
    EACH_RANK(rank) starts[rank] = at, at += sizes[rank];
}

static char *outbox(const Channel *c) { return data_of(c, c->rank, c->step + 1); }
static char *inbox(const Channel *c, int peer) { return data_of(c, peer, c->step); }

/* To send each peer something different, a rank divides its slot into one lane for each. */
static size_t lane_size(const Channel *c) {
    return c->capacity / (size_t)(c->size - 1) / LINE * LINE;
}

static size_t lane(const Channel *c, int from, int to) {
    return (size_t)(to - (to > from)) * lane_size(c);
}

int sizes_in(const Channel *c, Kind kind) {
    return kind == ALL_REDUCE ? 1 : kind == ALL_TO_ALL ? 2 * c->size : c->size;
}

/* A collective's first step also says what the collective is. Every rank checks every header, so
 * all of them reach the same verdict before any has read data. */
static Status first_step(Channel *c, Kind kind, uint32_t dtype, const size_t *sizes) {
    size_t length = (size_t)sizes_in(c, kind) * sizeof *sizes;
    Header *mine = header_of(c, c->rank, c->step + 1);
    mine->kind = kind;
    mine->dtype = dtype;
    memcpy(mine->sizes, sizes, length);
    TRY(take_step(c));
    EACH_RANK(rank) {
        const Header *theirs = header_of(c, rank, c->step);
        if (theirs->kind != kind || theirs->dtype != dtype) return MISMATCH;
        if (kind != ALL_TO_ALL) {
            if (memcmp(theirs->sizes, sizes, length)) return MISMATCH;
            continue;
        }
        EACH_RANK(to) {
            if (theirs->sizes[to] != header_of(c, to, c->step)->sizes[c->size + rank])
                return MISMATCH;
        }
    }
    return DONE;
}

/* Puts the next piece of each peer's run in that peer's lane. */
static void fill_lanes(Channel *c, const char *in, const size_t *starts, const size_t *sizes,
                       size_t at) {
    EACH_PEER(peer) {
        size_t n = piece(sizes[peer], at, lane_size(c));
        copy(outbox(c), lane(c, c->rank, peer), in, starts[peer] + at, n);
    }
}

/* Adds up what the peers put in this rank's lanes, with `own` in its place among them. */
static void sum_lanes(Channel *c, const Sum *sum, char *out, const char *own, size_t size) {
    const char *terms[MAX_RANKS];
    EACH_PEER(peer) terms[peer] = inbox(c, peer) + lane(c, peer, c->rank);
    terms[c->rank] = own;
    add_up(sum, out, terms, c->size, size);
}

/* One step, after which every rank adds up everything. */
static Status all_reduce_small(Channel *c, uint32_t dtype, const Sum *sum, char *data,
                               size_t size) {
    const char *terms[MAX_RANKS];
    copy(outbox(c), 0, data, 0, size);
    TRY(first_step(c, ALL_REDUCE, dtype, &size));
    EACH_PEER(peer) terms[peer] = inbox(c, peer);
    terms[c->rank] = data;
    add_up(sum, data, terms, c->size, size);
    return DONE;
}

/* Two steps for each window of the data. A rank adds up its share, and returns the sum in the very
 * lanes that brought the terms. Its core already holds those cache lines, which makes this up to
 * twice as fast as answering from its own slot. */
Status all_reduce(Channel *c, uint32_t dtype, const Sum *sum, char *data, size_t size) {
    if (size <= (c->max_spin_ns ? SMALL_SPINNING : SMALL_SLEEPING) && size <= c->capacity)
        return all_reduce_small(c, dtype, sum, data, size);
    size_t ranks = (size_t)c->size, window = ranks * piece(lane_size(c), 0, LONGEST_SHARE);
    for (size_t at = 0; at < size; at += window) {
        size_t starts[MAX_RANKS], sizes[MAX_RANKS], n = piece(size, at, window);
        size_t share = (n + ranks * LINE - 1) / (ranks * LINE) * LINE;
        EACH_RANK(rank) sizes[rank] = piece(n, (size_t)rank * share, share);
        find_starts(c, sizes, starts);
        fill_lanes(c, data + at, starts, sizes, 0);
        TRY(at ? take_step(c) : first_step(c, ALL_REDUCE, dtype, &size));
        char *own = data + at + starts[c->rank];
        sum_lanes(c, sum, own, own, sizes[c->rank]);
        EACH_PEER(peer) copy(inbox(c, peer), lane(c, peer, c->rank), own, 0, sizes[c->rank]);
        TRY(take_step(c));
        /* The slot that went out at the first of the two steps is now the outbox again. */
        EACH_PEER(peer) {
            copy(data, at + starts[peer], outbox(c), lane(c, c->rank, peer), sizes[peer]);
        }
    }
    return DONE;
}

Status reduce_scatter(Channel *c, uint32_t dtype, const Sum *sum, char *out, const char *in,
                      const size_t *sizes) {
    size_t starts[MAX_RANKS], room = lane_size(c), end = longest(c, sizes);
    find_starts(c, sizes, starts);
    for (size_t at = 0; at == 0 || at < end; at += room) {
        fill_lanes(c, in, starts, sizes, at);
        TRY(at ? take_step(c) : first_step(c, REDUCE_SCATTER, dtype, sizes));
        size_t n = piece(sizes[c->rank], at, room);
        if (n) sum_lanes(c, sum, out + at, in + starts[c->rank] + at, n);
    }
    return DONE;
}

Status all_gather(Channel *c, uint32_t dtype, char *out, const char *in, const size_t *sizes) {
    size_t starts[MAX_RANKS], room = c->capacity, end = longest(c, sizes);
    find_starts(c, sizes, starts);
    for (size_t at = 0; at == 0 || at < end; at += room) {
        size_t n = piece(sizes[c->rank], at, room);
        copy(outbox(c), 0, in, at, n);
        TRY(at ? take_step(c) : first_step(c, ALL_GATHER, dtype, sizes));
        copy(out, starts[c->rank] + at, in, at, n);
        EACH_PEER(peer) {
            copy(out, starts[peer] + at, inbox(c, peer), 0, piece(sizes[peer], at, room));
        }
    }
    return DONE;
}

/* The longest run between any two ranks, from the headers of an all-to-all's first step. */
static size_t longest_sent(const Channel *c) {
    size_t most = 0;
    EACH_RANK(from) EACH_RANK(to) {
        size_t size = header_of(c, from, c->step)->sizes[to];
        if (from != to && size > most) most = size;
    }
    return most;
}

Status all_to_all(Channel *c, uint32_t dtype, char *out, const char *in, const size_t *sizes) {
    const size_t *out_sizes = sizes + c->size;
    size_t starts[MAX_RANKS], out_starts[MAX_RANKS], room = lane_size(c), end = 0;
    find_starts(c, sizes, starts);
    find_starts(c, out_sizes, out_starts);
    for (size_t at = 0; at == 0 || at < end; at += room) {
        fill_lanes(c, in, starts, sizes, at);
        TRY(at ? take_step(c) : first_step(c, ALL_TO_ALL, dtype, sizes));
        if (at == 0) end = longest_sent(c);
        EACH_PEER(peer) {
            size_t n = piece(out_sizes[peer], at, room);
            copy(out, out_starts[peer] + at, inbox(c, peer), lane(c, peer, c->rank), n);
        }
    }
    copy(out, out_starts[c->rank], in, starts[c->rank], sizes[c->rank]);
    return DONE;
}
