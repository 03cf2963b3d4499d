/* A link that is written in C, so that the executor can use it without the GIL.
 *
 * It is a Python object that begins with a `Link`, and Python uses the same link through the `Link`
 * protocol. One thread owns both. No operation blocks, and none raises: it leaves an error behind,
 * which Python raises when it next uses the link.
 */

#pragma once
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

#define LINK_CAPSULE "nexus_trio.link"

enum { MAX_HEAD = 2048, MAX_PAYLOAD = 512 * 1024 };
enum {
    LINK_ENDED = -1,
    LINK_CORRUPT = -2,
    LINK_RAISED = -3
}; /* Errors, beside the values of errno. */

typedef struct {
    const char *head, *payload;
    size_t head_size, payload_size;
    /* Not 0 for a payload that goes to several links, which may then share one copy of it. */
    uint64_t payload_id;
    /* The payload stays as it is until the link has no backlog, or has been told to revoke it. */
    bool may_lend;
} Frame;

typedef struct Link Link;

typedef struct {
    bool (*has_room)(Link *, const Frame *);
    void (*send)(Link *, const Frame *); /* Follows `has_room`. */
    void (*flush)(Link *);               /* Works off the backlog, as far as it can. */
    bool (*peek)(Link *);                /* Sets `frame`, if one is here. */
    /* Whether the sender has taken `frame` back, so that what was read of it may be wrong. */
    bool (*is_revoked)(Link *);
    void (*release)(Link *);
} LinkOperations;

struct Link {
    PyObject_HEAD
    const LinkOperations *operations;
    Frame frame;
    int send_error, receive_error;
    bool is_closed;
    bool has_backlog;
    bool is_with_python; /* Python has peeked at `frame`, and has not released it. */
    /* Whether bytes have left the descriptor that its reader task may be sleeping on. */
    bool has_read_ahead, reader_is_asleep;
};
