/* `Socket`: frames on a non-blocking stream socket, in the format of `lowlevel.Framer`.
 *
 * It sends from the caller's memory, and copies only what the kernel has no room for. It receives
 * into one buffer, which it lends out.
 */

#include "link_methods.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>

#ifndef MSG_NOSIGNAL
#define MSG_NOSIGNAL 0 /* Python ignores SIGPIPE. */
#endif

enum {
    SIZES = 8, /* Those of the head and the payload come first. */
    /* On an AMD EPYC, the kernel takes half as long again to copy what has come from another core
     * unless both copies begin alike in a cache line. So frames and the buffer are aligned to one. */
    ALIGNMENT = 64,
    MAX_PREFIX = MAX_HEAD + ALIGNMENT,
    MAX_FRAME = MAX_PREFIX + MAX_PAYLOAD,
    /* Reading past the end of a frame saves system calls, but what is read must later be moved. */
    READ_AHEAD = 16 * 1024,
    MAX_JOINED = 2048, /* Up to this size, copying a payload is quicker than a vector for it. */
};

_Static_assert((MAX_HEAD | MAX_PAYLOAD | READ_AHEAD) % ALIGNMENT == 0, "whole cache lines");

typedef struct {
    PythonLink base;
    int descriptor;
    char *unsent; /* The rest of one frame. */
    size_t unsent_start, unsent_stop;
    char *received;
    size_t start, stop; /* Of the next frame. It has no stop until its sizes are known. */
    size_t filled;
} Socket;

static size_t prefix_size(size_t head) {
    return (SIZES + head + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static void store_size(char *at, size_t size) {
    for (int i = 0; i < 4; i++) at[i] = (char)(size >> 8 * i);
}

static size_t load_size(const char *at) {
    size_t size = 0;
    for (int i = 0; i < 4; i++) size |= (size_t)(unsigned char)at[i] << 8 * i;
    return size;
}

static bool would_block(void) { return errno == EAGAIN || errno == EWOULDBLOCK || errno == EINTR; }

/* Sending */

/* How many bytes a system call has sent. */
static size_t count_sent(Link *link, ssize_t result) {
    if (result < 0 && !would_block()) link->send_error = errno;
    return result < 0 ? 0 : (size_t)result;
}

static void flush(Link *link) {
    Socket *self = (Socket *)link;
    if (!link->has_backlog || link->send_error) return;
    const char *start = self->unsent + self->unsent_start;
    size_t size = self->unsent_stop - self->unsent_start;
    self->unsent_start += count_sent(link, send(self->descriptor, start, size, MSG_NOSIGNAL));
    link->has_backlog = self->unsent_start < self->unsent_stop;
}

static bool has_room(Link *link, const Frame *Py_UNUSED(frame)) {
    flush(link);
    return !link->has_backlog;
}

static void send_frame(Link *link, const Frame *frame) {
    Socket *self = (Socket *)link;
    char prefix[MAX_PREFIX + MAX_JOINED];
    size_t size = prefix_size(frame->head_size);
    memset(prefix + size - ALIGNMENT, 0, ALIGNMENT);
    store_size(prefix, frame->head_size);
    store_size(prefix + 4, frame->payload_size);
    memcpy(prefix + SIZES, frame->head, frame->head_size);
    struct iovec parts[] = {{prefix, size}, {(void *)frame->payload, frame->payload_size}};
    ssize_t result;
    if (frame->payload_size <= MAX_JOINED) {
        memcpy(prefix + size, frame->payload, frame->payload_size);
        result = send(self->descriptor, prefix, size + frame->payload_size, MSG_NOSIGNAL);
    } else {
        struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
        result = sendmsg(self->descriptor, &message, MSG_NOSIGNAL);
    }
    size_t sent = count_sent(link, result);
    self->unsent_start = self->unsent_stop = 0;
    for (int i = 0; i < 2; i++) {
        size_t done = sent < parts[i].iov_len ? sent : parts[i].iov_len;
        memcpy(self->unsent + self->unsent_stop, (char *)parts[i].iov_base + done,
               parts[i].iov_len - done);
        self->unsent_stop += parts[i].iov_len - done;
        sent -= done;
    }
    link->has_backlog = self->unsent_stop;
}

/* Receiving */

static bool find_frame(Socket *self) {
    Link *link = &self->base.link;
    if (self->filled - self->start < SIZES) return false;
    const char *start = self->received + self->start;
    size_t head = load_size(start), payload = load_size(start + 4);
    if (head > MAX_HEAD || payload > MAX_PAYLOAD) {
        link->receive_error = LINK_CORRUPT;
        return false;
    }
    self->stop = self->start + prefix_size(head) + payload;
    if (self->filled < self->stop) return false;
    link->frame = (Frame){start + SIZES, start + prefix_size(head), head, payload};
    return true;
}

static bool peek(Link *link) {
    Socket *self = (Socket *)link;
    while (!find_frame(self)) {
        if (link->receive_error) return false;
        if (self->start) {
            memmove(self->received, self->received + self->start, self->filled - self->start);
            self->filled -= self->start;
            self->stop -= self->start;
            self->start = 0;
        }
        size_t space = self->stop + READ_AHEAD - self->filled;
        ssize_t count = recv(self->descriptor, self->received + self->filled, space, 0);
        if (count <= 0) {
            if (count == 0 || !would_block()) link->receive_error = count ? errno : LINK_ENDED;
            return false;
        }
        self->filled += (size_t)count;
    }
    link->has_read_ahead = true;
    return true;
}

static bool is_revoked(Link *Py_UNUSED(link)) { return false; }

static void release(Link *link) {
    Socket *self = (Socket *)link;
    self->start = self->stop;
    link->has_read_ahead = self->filled > self->start;
}

static const LinkOperations operations = {has_room, send_frame, flush, peek, is_revoked, release};

/* The class and the module */

static uint64_t identify(Link *Py_UNUSED(link), PyObject *Py_UNUSED(payload),
                         const Frame *Py_UNUSED(frame)) {
    return 0;
}

static void free_memory(Link *link) {
    Socket *self = (Socket *)link;
    free(self->unsent);
    free(self->received);
    self->unsent = self->received = NULL;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int descriptor;
    if (!PyArg_ParseTuple(args, "i", &descriptor)) return NULL;
    Socket *self = (Socket *)PyType_GenericAlloc(type, 0);
    if (self == NULL) return NULL;
    self->base.link.operations = &operations;
    self->descriptor = descriptor;
    self->unsent = malloc(MAX_FRAME); /* They cost no memory until they are used. */
    self->received = aligned_alloc(ALIGNMENT, MAX_FRAME + READ_AHEAD);
    if (self->unsent != NULL && self->received != NULL) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static PyObject *has_frame(Socket *self, PyObject *Py_UNUSED(none)) {
    if (!check_open(&self->base.link)) return NULL;
    return PyBool_FromLong(find_frame(self) || self->base.link.receive_error);
}

static PyMethodDef methods[] = {
    LINK_METHODS,
    STREAM_METHODS,
    {"has_frame", (PyCFunction)has_frame, METH_NOARGS},
    {0},
};
static PyType_Slot parts[] = {LINK_SLOTS, {Py_tp_new, create}, {Py_tp_methods, methods}, {0}};
static PyType_Spec spec = {"nexus_transports.tcp._frames.Socket", sizeof(Socket), .slots = parts};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_frames", .m_size = -1};

PyMODINIT_FUNC PyInit__frames(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module == NULL) return NULL;
    PyObject *type = PyType_FromSpec(&spec);
    if (PyModule_AddObjectRef(module, "Socket", type) < 0) Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
