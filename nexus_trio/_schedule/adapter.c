/* `Adapter`: a link that is written in Python, in the form of one that is written in C.
 *
 * It takes the GIL for each operation, and so is no faster than its link. What it saves is the
 * interpreter: the executor and persistent requests can use it.
 */

#include "executor.h"
#include "link_methods.h"

typedef struct {
    PythonLink base;
    PyObject *inner;
    PyObject *head; /* Of the frame that `peek` has found, or NULL. */
    Py_buffer payload;
} Adapter;

static PyObject *name_send, *name_writable, *name_backlog, *name_peek, *name_release;

/* Takes the result of a call of the inner link. If that has raised, it keeps the exception. */
static bool is_true(Adapter *self, PyObject *result, int *error) {
    int truth = result ? PyObject_IsTrue(result) : -1;
    Py_XDECREF(result);
    if (truth >= 0) return truth;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    PyObject **kept = &self->base.exceptions[error == &self->base.link.send_error];
    Py_XDECREF(*kept);
    *kept = value;
    *error = LINK_RAISED;
    return false;
}

static void note_backlog(Adapter *self) {
    Link *link = &self->base.link;
    if (link->send_error) return;
    link->has_backlog =
        is_true(self, PyObject_GetAttr(self->inner, name_backlog), &link->send_error);
}

static void flush(Link *link) {
    Adapter *self = (Adapter *)link;
    if (!link->has_backlog || link->send_error) return;
    PyGILState_STATE gil = PyGILState_Ensure();
    is_true(self, PyObject_CallMethodObjArgs(self->inner, name_writable, NULL), &link->send_error);
    note_backlog(self);
    PyGILState_Release(gil);
}

static bool has_room(Link *link, const Frame *Py_UNUSED(frame)) {
    flush(link);
    return !link->has_backlog && !link->send_error;
}

static void send_frame(Link *link, const Frame *frame) {
    Adapter *self = (Adapter *)link;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *head = PyBytes_FromStringAndSize(frame->head, (Py_ssize_t)frame->head_size);
    PyObject *payload = head ? PyMemoryView_FromMemory((char *)frame->payload,
                                                       (Py_ssize_t)frame->payload_size, PyBUF_READ)
                             : NULL;
    PyObject *result =
        payload ? PyObject_CallMethodObjArgs(self->inner, name_send, head, payload, NULL) : NULL;
    if (!is_true(self, result, &link->send_error) && !link->send_error) link->send_error = ENOBUFS;
    Py_XDECREF(head);
    Py_XDECREF(payload);
    note_backlog(self);
    PyGILState_Release(gil);
}

static bool peek(Link *link) {
    Adapter *self = (Adapter *)link;
    if (self->head != NULL) return true;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *head, *frame = PyObject_CallMethodObjArgs(self->inner, name_peek, NULL);
    if (frame != NULL && frame != Py_None) {
        if (PyArg_ParseTuple(frame, "Sy*", &head, &self->payload)) {
            self->head = Py_NewRef(head);
            link->frame = (Frame){PyBytes_AsString(head), self->payload.buf,
                                  (size_t)PyBytes_Size(head), (size_t)self->payload.len};
        } else {
            Py_CLEAR(frame);
        }
    }
    is_true(self, frame, &link->receive_error);
    PyGILState_Release(gil);
    return self->head != NULL;
}

static bool is_revoked(Link *Py_UNUSED(link)) { return false; }

static void release(Link *link) {
    Adapter *self = (Adapter *)link;
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_CLEAR(self->head);
    PyBuffer_Release(&self->payload);
    is_true(self, PyObject_CallMethodObjArgs(self->inner, name_release, NULL),
            &link->receive_error);
    PyGILState_Release(gil);
}

static const LinkOperations operations = {has_room, send_frame, flush, peek, is_revoked, release};

/* The class */

static uint64_t identify(Link *Py_UNUSED(link), PyObject *Py_UNUSED(payload),
                         const Frame *Py_UNUSED(frame)) {
    return 0;
}

static void free_memory(Link *link) {
    Adapter *self = (Adapter *)link;
    PyBuffer_Release(&self->payload);
    Py_CLEAR(self->head);
    Py_CLEAR(self->inner);
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *inner;
    if (!PyArg_ParseTuple(args, "O", &inner)) return NULL;
    Adapter *self = (Adapter *)PyType_GenericAlloc(type, 0);
    if (self == NULL) return NULL;
    self->base.link.operations = &operations;
    self->inner = Py_NewRef(inner);
    return (PyObject *)self;
}

int add_adapter(PyObject *module) {
    if (!(name_send = PyUnicode_InternFromString("send")) ||
        !(name_writable = PyUnicode_InternFromString("writable")) ||
        !(name_backlog = PyUnicode_InternFromString("backlog")) ||
        !(name_peek = PyUnicode_InternFromString("peek")) ||
        !(name_release = PyUnicode_InternFromString("release"))) {
        return -1;
    }
    static PyMethodDef methods[] = {LINK_METHODS, STREAM_METHODS, {0}};
    static PyType_Slot parts[] = {LINK_SLOTS, {Py_tp_new, create}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"nexus_trio._native.Adapter", sizeof(Adapter), .slots = parts};
    PyTypeObject *type;
    return add_type(module, &spec, &type);
}
