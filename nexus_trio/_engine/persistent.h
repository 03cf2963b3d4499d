/* What the three C files of persistent requests share. persistent.py explains them. */

#pragma once
#include "executor.h"

enum { MOST_CONDITIONS = 8, KEPT_CALLS = 8 };

/* `CallRecord.marks`, in record.py. */
typedef struct {
    double latest, counts[KEPT_CALLS], times[KEPT_CALLS];
} Marks;

typedef struct {
    PyObject **count, **base; /* The tag's. */
    Program *program;
    PyObject *ports, *windows, *scratch;
} CollectiveDetails;

typedef struct {
    PyObject **credit, **unread, **owed; /* The peer's account. */
    Port *port;
    PyObject *envelope, *ids;
    long long cost, most_owed, most_unread;
} MessageDetails;

/* Every reference here is borrowed from `arguments`, which are those of its constructor. */
typedef struct {
    PyObject_HEAD
    PyObject *arguments;

    /* The call that it stands for. The communicator is only compared, and has no reference. */
    const void *comm;
    PyObject *options, *dtype, *shape;

    PyObject **conditions[MOST_CONDITIONS]; /* Each must be false. */
    size_t condition_count;
    PyObject **turn_of, **yield_at, **asleep, **last_call;
    PyObject *waiting, *description, *resume;
    PyObject *calls; /* The record's, if one is kept. */
    Marks *marks;
    char *head;
    Py_ssize_t head_size;
    int tries;

    enum { COLLECTIVE, SEND_MESSAGE, RECEIVE_MESSAGE } kind;
    CollectiveDetails collective;
    MessageDetails message;
} Request;

/* One use of a request. */
typedef struct {
    const Request *request;
    PyObject *comm, *array, *out;
    Py_buffer source, result; /* Of `array` and of `out`, where they are not None. */
    int tries;
} Call;

/* Each returns what `repeat` does. */
PyObject *repeat_collective(Call *call);
PyObject *repeat_message(Call *call);
PyObject *finish(const Call *call);
PyObject *resume(const Call *call, size_t step, bool has_polled);

/* If the tag is used again, the engine may count its calls in another object. */
bool is_tag_forgotten(const Request *request);

/* Copy the request's head, with this number in it. */
void make_head(const Request *request, char *head, long long number);

/* These fill in a request from its details. They return false with an exception set. */
bool load_collective(Request *request, PyObject *details);
bool load_message(Request *request, PyObject *details);
bool bind_slot(PyObject ***slot, PyObject *owner, const char *name);
bool set_count(PyObject **slot, long long count);
