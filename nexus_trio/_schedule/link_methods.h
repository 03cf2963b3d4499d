/* The methods of the `Link` protocol, for a link that is written in C.
 *
 * The file that includes this defines the two functions below, and lists LINK_METHODS and
 * LINK_SLOTS in its type.
 */

#pragma once
#include "link.h"

#include <errno.h>
#include <structmember.h>

/* Every link of this kind begins with one. */
typedef struct {
    Link link;
    Py_ssize_t views; /* Of its payloads. Its memory must last as long as they do. */
    PyObject *exceptions[2]; /* What a LINK_RAISED stands for: in receiving, and in sending. */
} PythonLink;

/* Let go of the link's memory. It may be called more than once. */
static void free_memory(Link *link);

/* A `payload_id` that is the same for the same object, or 0. It may set an exception. */
static uint64_t identify(Link *link, PyObject *payload, const Frame *frame);

static PyObject *raise_error(Link *link, bool in_sending) {
    int error = in_sending ? link->send_error : link->receive_error;
    PyObject **exception = &((PythonLink *)link)->exceptions[in_sending];
    if (*exception != NULL) { /* Only once, since it may be a signal handler's `SystemExit`. */
        PyErr_SetObject((PyObject *)Py_TYPE(*exception), *exception);
        Py_CLEAR(*exception);
    } else if (error == LINK_RAISED) {
        PyErr_SetString(PyExc_ConnectionError, "an earlier error has broken the link");
    } else if (error == LINK_ENDED) {
        PyErr_SetNone(PyExc_EOFError);
    } else if (error == LINK_CORRUPT) {
        PyErr_SetString(PyExc_ConnectionError, "a frame is corrupt, or is over the limit");
    } else {
        errno = error;
        PyErr_SetFromErrno(PyExc_OSError);
    }
    return NULL;
}

static bool check_open(const Link *link) {
    if (link->is_closed) PyErr_SetString(PyExc_ValueError, "the link is closed");
    return !link->is_closed;
}

static PyObject *try_send(Link *link, const Py_buffer *head, const Py_buffer *payload) {
    if (head->len > MAX_HEAD || payload->len > MAX_PAYLOAD) {
        PyErr_SetString(PyExc_ValueError, "the frame is too large");
        return NULL;
    }
    Frame frame = {head->buf, payload->buf, (size_t)head->len, (size_t)payload->len};
    frame.payload_id = identify(link, payload->obj, &frame);
    if (PyErr_Occurred()) return NULL;
    bool has_room = !link->send_error && link->operations->has_room(link, &frame);
    if (has_room) link->operations->send(link, &frame);
    return link->send_error ? raise_error(link, true) : PyBool_FromLong(has_room);
}

static PyObject *link_send(Link *link, PyObject *args) {
    Py_buffer head, payload;
    if (!check_open(link) || !PyArg_ParseTuple(args, "y*y*", &head, &payload)) return NULL;
    PyObject *result = try_send(link, &head, &payload);
    PyBuffer_Release(&head);
    PyBuffer_Release(&payload);
    return result;
}

static PyObject *link_peek(Link *link, PyObject *Py_UNUSED(none)) {
    if (!check_open(link)) return NULL;
    if (link->receive_error || !link->operations->peek(link))
        return link->receive_error ? raise_error(link, false) : Py_NewRef(Py_None);
    link->is_with_python = true;
    PyObject *payload = PyMemoryView_FromObject((PyObject *)link);
    if (payload == NULL) return NULL;
    PyObject *head = PyBytes_FromStringAndSize(link->frame.head, (Py_ssize_t)link->frame.head_size);
    return Py_BuildValue("NN", head, payload);
}

/* Returns whether the sender had revoked the payload. */
static PyObject *link_release(Link *link, PyObject *Py_UNUSED(none)) {
    if (!check_open(link)) return NULL;
    bool was_revoked = link->is_with_python && link->operations->is_revoked(link);
    if (link->is_with_python) link->operations->release(link);
    link->is_with_python = false;
    return PyBool_FromLong(was_revoked);
}

static void drop_capsule(PyObject *capsule) {
    Py_DECREF((PyObject *)PyCapsule_GetPointer(capsule, LINK_CAPSULE));
}

static PyObject *link_capsule(Link *link, PyObject *Py_UNUSED(none)) {
    PyObject *capsule = PyCapsule_New(link, LINK_CAPSULE, drop_capsule);
    if (capsule != NULL) Py_INCREF((PyObject *)link);
    return capsule;
}

static void close_link(PythonLink *self) {
    self->link.is_closed = true;
    self->link.has_backlog = self->link.is_with_python = false;
    if (!self->views) free_memory(&self->link);
}

/* As a buffer, the link is the payload that it has lent. */
static int lend_view(PythonLink *self, Py_buffer *view, int flags) {
    const Frame *frame = &self->link.frame;
    if (!self->link.is_with_python) {
        PyErr_SetString(PyExc_BufferError, "the link has lent no payload");
        return -1;
    }
    if (PyBuffer_FillInfo(view, (PyObject *)self, (void *)frame->payload,
                          (Py_ssize_t)frame->payload_size, true, flags) < 0) {
        return -1;
    }
    self->views++;
    return 0;
}

static void end_view(PythonLink *self, Py_buffer *Py_UNUSED(view)) {
    if (!--self->views && self->link.is_closed) free_memory(&self->link);
}

static void destroy_link(Link *link) {
    PyTypeObject *type = Py_TYPE((PyObject *)link);
    free_memory(link);
    for (int i = 0; i < 2; i++) Py_XDECREF(((PythonLink *)link)->exceptions[i]);
    PyObject_Free(link);
    Py_DECREF(type);
}

static PyMemberDef link_members[] = {
    {"backlog", T_BOOL, offsetof(Link, has_backlog), READONLY},
    {"reader_is_asleep", T_BOOL, offsetof(Link, reader_is_asleep)},
    {0},
};

#define LINK_METHODS                                                                               \
    {"send", (PyCFunction)link_send, METH_VARARGS},                                                \
    {"peek", (PyCFunction)link_peek, METH_NOARGS},                                                 \
    {"release", (PyCFunction)link_release, METH_NOARGS},                                           \
    {"capsule", (PyCFunction)link_capsule, METH_NOARGS}

/* For a link that takes any frame while it has no backlog, and has nothing else to close. */
static inline PyObject *stream_writable(Link *link, PyObject *Py_UNUSED(none)) {
    if (!check_open(link)) return NULL;
    link->operations->flush(link);
    return link->send_error ? raise_error(link, true) : PyBool_FromLong(!link->has_backlog);
}

static inline PyObject *stream_close(PythonLink *self, PyObject *Py_UNUSED(none)) {
    close_link(self);
    return Py_NewRef(Py_None);
}

#define STREAM_METHODS                                                                             \
    {"writable", (PyCFunction)stream_writable, METH_NOARGS},                                       \
    {"close", (PyCFunction)stream_close, METH_NOARGS}

#define LINK_SLOTS                                                                                 \
    {Py_tp_members, link_members}, {Py_bf_getbuffer, lend_view}, {Py_bf_releasebuffer, end_view},  \
    {Py_tp_dealloc, destroy_link}
