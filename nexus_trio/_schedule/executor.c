/* Runs the steps of a schedule on links that are written in C.
 *
 * It only ever takes a whole step that is sure to succeed. At anything else it stops, having
 * changed nothing of that step, and the interpreter takes it: a frame that is not this call's next
 * chunk, a link that is Python's or is broken, an operator without a kernel, a long wait. So
 * mismatches, aborts, timeouts and sleeping are all dealt with in Python.
 */

#include "executor.h"

#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>

#include "kernels.h"

/* In seconds. */
static const double TIME_SLICE = 5e-3;  /* The longest that it keeps the event loop from others. */
static const double PATIENCE = 3e-4;    /* The least that it polls before the task goes to sleep. */
static const double QUICK_YIELD = 3e-6; /* A yield that takes longer has let another process run. */

enum {
    SPINS = 256,
    LEAST_WITHOUT_GIL = 32 * 1024, /* Bytes. For fewer, taking the GIL back may cost more. */
};

/* Polling */

/* Spinning sees a frame soonest, but only wastes time if the peer is waiting for this processor. */
static _Thread_local bool shares_processor;

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void release_gil(Poller *poller) {
    if (poller->thread == NULL) poller->thread = PyEval_SaveThread();
}

void stop_polling(Poller *poller) {
    if (poller->thread != NULL) PyEval_RestoreThread(poller->thread);
    poller->thread = NULL;
}

static bool is_out_of_time(Poller *poller, double time) {
    if (poller->deadline == 0) poller->deadline = time + TIME_SLICE;
    return time > poller->deadline;
}

bool poll_again(Poller *poller) {
    if (poller->tries == 0) return false;
    if (poller->spins < SPINS && !shares_processor) {
        poller->spins++;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
        return true;
    }
    release_gil(poller);
    double before = now();
    if (poller->yields++ == 0) poller->since = before;
    if (is_out_of_time(poller, before)) return false;
    if (poller->yields > poller->tries && before - poller->since > PATIENCE) return false;
    sched_yield();
    shares_processor = now() - before > QUICK_YIELD;
    return true;
}

/* Steps */

typedef enum { YES, NOT_YET, NO } Readiness;

static Port *port_of(const Run *run, size_t rank) {
    return (Port *)PyTuple_GetItem(run->ports, (Py_ssize_t)rank); /* It only reads the tuple. */
}

static size_t rank_of(Place place) { return (size_t)(-1 - place.buffer); }

static char *address_of(const Run *run, Place place) {
    return run->buffers[place.buffer] + place.offset;
}

/* Whether the link's next frame is this call's chunk. It takes the call's WINDOW frames first. */
static Readiness has_chunk(Run *run, size_t rank) {
    Port *port = port_of(run, rank);
    Link *link = usable_link(port);
    if (link == NULL || link->is_with_python) return NO;
    port->polled = port->pollable;
    while (link->operations->peek(link)) {
        const Frame *frame = &link->frame;
        if (frame->head_size == run->head_size && !memcmp(frame->head, run->head, run->head_size))
            return YES;
        bool is_window = frame->head_size == HEAD_SIZE && frame->head[0] == FRAME_WINDOW;
        if (!is_window || memcmp(frame->head + 1, run->head + 1, HEAD_SIZE - 1)) return NO;
        run->windows[rank].unacknowledged -= WINDOW_STEP;
        link->operations->release(link);
    }
    return port->pollable && !link->receive_error ? NOT_YET : NO;
}

static Readiness can_send(Run *run, size_t rank, const Frame *frame) {
    Port *port = port_of(run, rank);
    Link *link = usable_link(port);
    if (link == NULL) return NO;
    int64_t most = WINDOW - CHUNK_COST - (int64_t)frame->payload_size;
    if (run->windows[rank].unacknowledged > most) {
        Readiness found = has_chunk(run, rank);
        /* The grant may be behind a chunk, which only the engine can put aside. */
        if (run->windows[rank].unacknowledged > most) return found == NOT_YET ? NOT_YET : NO;
    }
    return link->operations->has_room(link, frame) ? YES : port->pollable ? NOT_YET : NO;
}

static Readiness try_to_send(Run *run, const Step *step) {
    static _Atomic uint64_t payload_ids;
    Frame frame = {
        .head = run->head,
        .head_size = run->head_size,
        .payload = address_of(run, step->place),
        .payload_size = (size_t)step->size,
        .payload_id = step->count > 1 ? ++payload_ids : 0,
        .may_lend = step->argument,
    };
    for (int64_t i = 0; i < step->count; i++) {
        Readiness readiness = can_send(run, rank_of(step->others[i]), &frame);
        if (readiness != YES) return readiness;
    }
    for (int64_t i = 0; i < step->count; i++) {
        size_t rank = rank_of(step->others[i]);
        Port *port = port_of(run, rank);
        port->link->operations->send(port->link, &frame);
        port->bytes_sent += frame.payload_size;
        run->windows[rank].unacknowledged += step->size + CHUNK_COST;
    }
    return YES;
}

/* Whether reading a chunk of this size completes a step of the window, which `grant` announces. */
static bool owes_grant(const Run *run, size_t rank, int64_t size, char *head, Frame *grant) {
    if (run->windows[rank].read + size + CHUNK_COST < WINDOW_STEP) return false;
    memcpy(head, run->head, HEAD_SIZE);
    head[0] = FRAME_WINDOW;
    *grant = (Frame){.head = head, .head_size = HEAD_SIZE, .payload = ""};
    return true;
}

static Readiness can_take_chunk(Run *run, size_t rank, int64_t size) {
    Readiness readiness = has_chunk(run, rank);
    if (readiness != YES) return readiness;
    Link *link = port_of(run, rank)->link;
    if (link->frame.payload_size != (size_t)size) return NO;
    char head[HEAD_SIZE];
    Frame grant;
    if (!owes_grant(run, rank, size, head, &grant)) return YES;
    return link->operations->has_room(link, &grant) ? YES : NO;
}

static void release_chunk(Run *run, size_t rank, int64_t size) {
    Port *port = port_of(run, rank);
    Link *link = port->link;
    link->operations->release(link);
    port->bytes_received += (size_t)size;
    port->heard = true;
    char head[HEAD_SIZE];
    Frame grant;
    if (owes_grant(run, rank, size, head, &grant)) {
        link->operations->send(link, &grant);
        run->windows[rank].read -= WINDOW_STEP;
    }
    run->windows[rank].read += size + CHUNK_COST;
}

static void compute(Run *run, const Step *step) {
    char *target = address_of(run, step->place);
    const char *first = run->operands[0];
    size_t size = (size_t)step->size;
    int kernel = (int)step->argument;
    if (step->kind == REDUCE) {
        Operation operation = {run->operands, (size_t)step->count, target, size, step->divisor};
        combine(kernel, operation, false);
    } else if (step->kind == WIDEN) {
        widen(kernel, target, first, size / 4);
    } else if (step->kind == NARROW) {
        narrow(kernel, target, first, size / 2);
    } else if (target != first) {
        memmove(target, first, size);
    }
}

static Readiness try_to_compute(Run *run, const Step *step) {
    const Place *places = step->others;
    for (int64_t i = 0; i < step->count; i++) {
        if (places[i].buffer >= 0) {
            run->operands[i] = address_of(run, places[i]);
            continue;
        }
        Readiness readiness = can_take_chunk(run, rank_of(places[i]), step->size);
        if (readiness != YES) return readiness;
        run->operands[i] = port_of(run, rank_of(places[i]))->link->frame.payload;
    }
    compute(run, step);
    /* The target is spoilt then, but so is the call: the interpreter will find that it has failed.
     */
    for (int64_t i = 0; i < step->count; i++) {
        Link *link = places[i].buffer < 0 ? port_of(run, rank_of(places[i]))->link : NULL;
        if (link != NULL && link->operations->is_revoked(link)) return NO;
    }
    for (int64_t i = 0; i < step->count; i++) {
        if (places[i].buffer < 0) release_chunk(run, rank_of(places[i]), step->size);
    }
    return YES;
}

/* Whether all that has been sent has left this process. A peer may be waiting for it. */
static Readiness flush(Run *run) {
    Readiness readiness = YES;
    for (size_t i = 0; i < run->program->peer_count; i++) {
        Port *port = port_of(run, run->program->peers[i]);
        Link *link = usable_link(port);
        if (link == NULL || !link->has_backlog) continue;
        link->operations->flush(link);
        if (link->has_backlog && readiness != NO) readiness = port->pollable ? NOT_YET : NO;
    }
    return readiness;
}

static Outcome take_steps(Run *run) {
    Poller *poller = &run->poller;
    size_t first = run->step;
    while (run->step < run->program->step_count) {
        const Step *step = run->program->steps[run->step];
        if (step->kind == INTERPRET) return STOPPED;
        if (step->size >= LEAST_WITHOUT_GIL) {
            release_gil(poller);
            if (is_out_of_time(poller, now())) return PAUSED;
        }
        Readiness readiness;
        while ((readiness = (step->kind == SEND ? try_to_send : try_to_compute)(run, step)) !=
               YES) {
            if (readiness == NO) return STOPPED;
            flush(run);
            if (poll_again(poller)) continue;
            bool was_busy = run->step > first && poller->tries && is_out_of_time(poller, now());
            return was_busy ? PAUSED : BLOCKED;
        }
        poller->spins = poller->yields = 0;
        run->step++;
    }
    while (flush(run) == NOT_YET && poll_again(poller)) continue;
    return DONE;
}

Outcome execute(Run *run) {
    Outcome outcome = take_steps(run);
    stop_polling(&run->poller);
    return outcome;
}

bool any_is_unsettled(const Run *run) {
    for (size_t i = 0; i < run->program->peer_count; i++) {
        const Link *link = port_of(run, run->program->peers[i])->link;
        if (link != NULL && is_unsettled(link)) return true;
    }
    return false;
}
