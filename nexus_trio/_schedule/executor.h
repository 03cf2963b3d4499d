/* What executor.c offers to the other parts of the C module. */

#pragma once
#include "link.h"

/* As in the engine's frames.py and its calls.py. */
enum { FRAME_WINDOW = 10, HEAD_SIZE = 25, HEAD_NUMBER = 17 };
enum { WINDOW_STEP = 4 << 20, WINDOW = 2 * WINDOW_STEP, CHUNK_COST = 256 };

/* The executor's way to one peer, and the counts that it shares with the engine. */
typedef struct {
    PyObject_HEAD
    Link *link; /* NULL unless the link is written in C, and is in working order. */
    unsigned long long bytes_sent, bytes_received;
    char heard, polled, pollable;
} Port;

typedef struct {
    int64_t buffer; /* Below 0 it is the next chunk of rank -1 - buffer. */
    int64_t offset; /* In bytes. */
} Place;

typedef enum { INTERPRET, SEND, COPY, REDUCE, WIDEN, NARROW, KINDS } Kind;

typedef struct {
    int64_t kind;
    int64_t argument; /* A kernel, or for SEND whether it may lend. */
    int64_t divisor;
    int64_t size; /* Of `place`, in bytes. */
    Place place;  /* What is sent, or else the target. */
    int64_t count;
    Place others[]; /* The destinations, or else the operands. */
} Step;

typedef struct {
    size_t size; /* The least that it must have. */
    bool is_written;
} Need;

typedef struct {
    PyObject_HEAD
    int64_t *words;
    const Step **steps;
    Need *needs;   /* By buffer. */
    size_t *peers; /* Ranks, in order. */
    size_t step_count, buffer_count, peer_count, most_operands;
} Program;

/* A call's flow control with one peer, in bytes. Both runners count here. */
typedef struct {
    int64_t unacknowledged; /* Sent, less the steps of the window that the peer has granted. */
    int64_t read;           /* Since this rank last granted a step. */
} Window;

/* How long to poll for something that is not there yet. Begin with all else zero. */
typedef struct {
    int tries;         /* 0 for not at all. */
    int spins, yields; /* Since the last progress. */
    double since, deadline;
    PyThreadState *thread; /* Set while the GIL is released. */
} Poller;

typedef struct {
    const Program *program;
    PyObject *ports; /* A tuple, by rank. */
    char **buffers;
    const char **operands; /* Room for `most_operands`. */
    Window *windows;       /* By rank. */
    const char *head;      /* Of the call's chunks. */
    size_t head_size;
    size_t step; /* The next. */
    Poller poller;
} Run;

typedef enum {
    DONE,
    STOPPED, /* The interpreter must take the next step. */
    BLOCKED, /* The same, and polling for it has been in vain. */
    PAUSED,  /* Other tasks are due their turn. */
} Outcome;

/* Called with the GIL, and returns with it. */
Outcome execute(Run *run);

/* Whether the engine has work to do on a link that has been used behind its back. */
static inline bool is_unsettled(const Link *link) {
    return link->has_backlog || link->send_error || link->receive_error ||
           (link->has_read_ahead && link->reader_is_asleep);
}
bool any_is_unsettled(const Run *run);

/* The port's link, unless only Python can use it now. */
static inline Link *usable_link(const Port *port) {
    Link *link = port->link;
    bool is_usable = link && !(link->is_closed || link->send_error || link->receive_error);
    return is_usable ? link : NULL;
}

/* Wait for a moment, and return true; or return false if it has waited enough. */
bool poll_again(Poller *poller);
void stop_polling(Poller *poller); /* Takes the GIL back. */
double now(void);

extern PyTypeObject *port_type, *program_type;

/* These return -1 with an exception set. */
int check_ports(const Program *program, PyObject *ports, Py_ssize_t windows_size);
int add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type);
int add_adapter(PyObject *module);
int add_program(PyObject *module);
int add_persistent_requests(PyObject *module);
