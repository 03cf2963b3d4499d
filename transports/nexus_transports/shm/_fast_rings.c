/* The class Rings of _rings.py, which explains the format. Both write the same bytes.
 *
 * The peer can write anywhere in the segment at any time. So each number is copied out of it once,
 * and checked before it is used as a size or a place.
 *
 * Py_RETURN_NONE is not used: from the headers of 3.12 on it takes no reference, which 3.11 needs.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

enum {
    LINE = 64,
    MAX_HEAD = 2048,
    MAX_PAYLOAD = 512 * 1024,
    MAX_INLINE = 16 * 1024,
    MAX_RECORD = LINE + MAX_HEAD + MAX_INLINE,
    CAPACITY = 128 * 1024,
    SLOTS_PER_LINK = 3,
};
enum { INLINE = -1, FIRST_SHUTTLE = -2, LAST_SHUTTLE = -3 }; /* From 0 up, a slot of the pool. */
static const uint32_t WRAP = 0xFFFFFFFF;

typedef struct {
    _Alignas(2 * LINE) _Atomic uint64_t value;
} Word;

typedef struct {
    Word written, read, reader_asleep, writer_asleep;
    char records[CAPACITY];
} Ring;

typedef struct {
    Ring rings[2];
    char shuttles[2][MAX_PAYLOAD];
} Segment;

typedef struct {
    uint32_t head, payload;
    int32_t place;
} Sizes;

typedef struct {
    uint64_t freed_by; /* The reader's count. */
    int32_t place;
} Slot;

typedef struct {
    PyObject_HEAD
    PyObject *view; /* It keeps the segment mapped. NULL once closed. */
    PyObject *pool, *their_slots, *ring_data_bell, *ring_room_bell;
    Segment *segment;
    Ring *out, *in;
    uint64_t written, limit; /* The limit is how far the ring was free when we last looked. */
    uint64_t read, next;     /* `next` is what `read` becomes on release. */
    int32_t place;           /* Of the payload that peek has lent. */
    Slot slots[SLOTS_PER_LINK];
    int32_t shuttles[2];
    size_t slot_count, shuttle_count;
} Rings;

static PyObject *name_put, *name_drop, *name_links;

/* Functions that return an int give -1 with an exception set. */

static size_t whole_lines(size_t size) { return (size + LINE - 1) / LINE * LINE; }

static char *shuttle(Rings *self, int32_t place) {
    return self->segment->shuttles[FIRST_SHUTTLE - place];
}

static int check_open(Rings *self) {
    if (self->view != NULL) return 0;
    PyErr_SetString(PyExc_ValueError, "the link is closed");
    return -1;
}

static int discard(PyObject *result) {
    Py_XDECREF(result);
    return result == NULL ? -1 : 0;
}

static int to_count(PyObject *result) {
    if (result == NULL) return -1;
    long count = PyLong_AsLong(result);
    Py_DECREF(result);
    return (int)count;
}

static PyObject *to_bool(int result) { return result < 0 ? NULL : PyBool_FromLong(result); }

/* The accesses are sequentially consistent, which is the fence between the store and the load. */
static int publish(Word *count, uint64_t value, Word *asleep, PyObject *ring_bell) {
    atomic_store(&count->value, value);
    if (!atomic_load(&asleep->value)) return 0;
    atomic_store(&asleep->value, 0);
    return discard(PyObject_CallNoArgs(ring_bell));
}

/* Writing */

static int reclaim(Rings *self, uint64_t read) {
    while (self->slot_count && self->slots[0].freed_by <= read) {
        PyObject *slot = PyLong_FromLong(self->slots[0].place);
        if (slot == NULL) return -1;
        memmove(self->slots, self->slots + 1, --self->slot_count * sizeof(Slot));
        int status = discard(PyObject_CallMethodObjArgs(self->pool, name_drop, slot, NULL));
        Py_DECREF(slot);
        if (status < 0) return -1;
    }
    return 0;
}

static int catch_up(Rings *self) {
    uint64_t read = atomic_load(&self->out->read.value);
    self->limit = read + CAPACITY;
    return reclaim(self, read);
}

/* Copy a large payload to a shuttle or a slot, for the record that ends at `written`. */
static int stow(Rings *self, const Py_buffer *payload, uint64_t written, int32_t *place) {
    int links = self->shuttle_count ? to_count(PyObject_GetAttr(self->pool, name_links)) : 0;
    if (links < 0) return -1;
    if (links == 1) { /* Or else it may be for other peers too. */
        *place = self->shuttles[--self->shuttle_count];
        memcpy(shuttle(self, *place), payload->buf, (size_t)payload->len);
        return 0;
    }
    *place = to_count(PyObject_CallMethodObjArgs(self->pool, name_put, payload->obj, NULL));
    if (*place < 0) return -1;
    self->slots[self->slot_count++] = (Slot){written, *place};
    return 0;
}

/* Returns whether there was room. */
static int write_record(Rings *self, const Py_buffer *head, const Py_buffer *payload) {
    if (head->len > MAX_HEAD || payload->len > MAX_PAYLOAD) {
        PyErr_SetString(PyExc_ValueError, "the frame is too large");
        return -1;
    }
    Sizes sizes = {(uint32_t)head->len, (uint32_t)payload->len, INLINE};
    int is_inline = sizes.payload <= MAX_INLINE;
    size_t body = whole_lines(sizeof sizes + sizes.head);
    size_t size = is_inline ? whole_lines(body + sizes.payload) : body;
    size_t offset = self->written % CAPACITY;
    size_t skip = offset + size > CAPACITY ? CAPACITY - offset : 0;
    uint64_t written = self->written + skip + size;
    if (written > self->limit || !is_inline) {
        if (catch_up(self) < 0) return -1;
        if (written > self->limit || (!is_inline && self->slot_count == SLOTS_PER_LINK)) return 0;
    }

    char *start = self->out->records + offset;
    if (skip) {
        memcpy(start, &(Sizes){.head = WRAP}, sizeof sizes);
        start = self->out->records;
    }
    if (is_inline) {
        memcpy(start + body, payload->buf, sizes.payload);
    } else if (stow(self, payload, written, &sizes.place) < 0) {
        return -1;
    }
    memcpy(start, &sizes, sizeof sizes);
    memcpy(start + sizeof sizes, head->buf, sizes.head);
    self->written = written;
    Ring *ring = self->out;
    int status = publish(&ring->written, written, &ring->reader_asleep, self->ring_data_bell);
    return status < 0 ? -1 : 1;
}

static PyObject *send_frame(Rings *self, PyObject *args) {
    Py_buffer head, payload;
    if (check_open(self) < 0 || !PyArg_ParseTuple(args, "y*y*", &head, &payload)) return NULL;
    int sent = write_record(self, &head, &payload);
    PyBuffer_Release(&head);
    PyBuffer_Release(&payload);
    return to_bool(sent);
}

static PyObject *writable(Rings *self, PyObject *Py_UNUSED(none)) {
    if (check_open(self) < 0 || catch_up(self) < 0) return NULL;
    /* Twice the largest record, since it may have to skip the end of the ring. */
    int has_room = self->written + 2 * MAX_RECORD <= self->limit;
    return PyBool_FromLong(has_room && self->slot_count < SLOTS_PER_LINK);
}

static PyObject *ask_for_room(Rings *self, PyObject *Py_UNUSED(none)) {
    if (check_open(self) < 0) return NULL;
    atomic_store(&self->out->writer_asleep.value, 1);
    return writable(self, NULL);
}

/* Reading */

static int holds_shuttle(Rings *self, int32_t place) {
    for (size_t i = 0; i < self->shuttle_count; i++) {
        if (self->shuttles[i] == place) return 1;
    }
    return 0;
}

static PyObject *corrupt(void) {
    PyErr_SetString(PyExc_ConnectionError, "the shared ring is corrupt");
    return NULL;
}

static PyObject *lend(Rings *self, Sizes sizes, const char *body) {
    if (sizes.place >= 0) {
        Py_ssize_t size = PyObject_Length(self->their_slots);
        if (size < 0) return NULL;
        if (sizes.place >= size / MAX_PAYLOAD) return corrupt();
        Py_ssize_t start = (Py_ssize_t)sizes.place * MAX_PAYLOAD;
        return PySequence_GetSlice(self->their_slots, start, start + sizes.payload);
    }
    const char *payload = sizes.place == INLINE ? body : shuttle(self, sizes.place);
    Py_ssize_t start = payload - (const char *)self->segment;
    return PySequence_GetSlice(self->view, start, start + sizes.payload);
}

static PyObject *peek(Rings *self, PyObject *Py_UNUSED(none)) {
    if (check_open(self) < 0) return NULL;
    uint64_t read = self->read, written = atomic_load(&self->in->written.value);
    if (written == read) return Py_NewRef(Py_None);
    const char *start = self->in->records + read % CAPACITY;
    Sizes sizes = *(const volatile Sizes *)start;
    if (sizes.head == WRAP) {
        read += CAPACITY - read % CAPACITY;
        start = self->in->records;
        sizes = *(const volatile Sizes *)start;
    }
    int no_such_place = sizes.place < LAST_SHUTTLE || holds_shuttle(self, sizes.place);
    if (sizes.head > MAX_HEAD || sizes.payload > MAX_PAYLOAD || no_such_place) return corrupt();
    size_t body = whole_lines(sizeof sizes + sizes.head);
    size_t size = sizes.place == INLINE ? whole_lines(body + sizes.payload) : body;
    if (read + size > written || read % CAPACITY + size > CAPACITY) return corrupt();
    PyObject *payload = lend(self, sizes, start + body);
    if (payload == NULL) return NULL;
    self->place = sizes.place;
    self->next = read + size;
    PyObject *head = PyBytes_FromStringAndSize(start + sizeof sizes, sizes.head);
    return Py_BuildValue("NN", head, payload);
}

static PyObject *release(Rings *self, PyObject *Py_UNUSED(none)) {
    if (check_open(self) < 0) return NULL;
    if (self->place < INLINE) self->shuttles[self->shuttle_count++] = self->place;
    self->place = INLINE;
    self->read = self->next;
    Ring *ring = self->in;
    int status = publish(&ring->read, self->read, &ring->writer_asleep, self->ring_room_bell);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *ask_for_data(Rings *self, PyObject *Py_UNUSED(none)) {
    if (check_open(self) < 0) return NULL;
    atomic_store(&self->in->reader_asleep.value, 1);
    return PyBool_FromLong(atomic_load(&self->in->written.value) != self->read);
}

/* The class and the module */

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *pool, *their_slots, *ring_data_bell, *ring_room_bell;
    Py_buffer memory;
    int side;
    if (!PyArg_ParseTuple(args, "w*pOOOO", &memory, &side, &pool, &their_slots, &ring_data_bell,
                          &ring_room_bell)) {
        return NULL;
    }
    Rings *self = NULL;
    if (memory.len != sizeof(Segment) || (uintptr_t)memory.buf % _Alignof(Segment)) {
        PyErr_SetString(PyExc_ValueError, "the memory is not a mapping of a whole segment");
    } else if ((self = (Rings *)PyType_GenericAlloc(type, 0)) != NULL) {
        self->pool = Py_NewRef(pool);
        self->their_slots = Py_NewRef(their_slots);
        self->ring_data_bell = Py_NewRef(ring_data_bell);
        self->ring_room_bell = Py_NewRef(ring_room_bell);
        self->segment = memory.buf;
        self->out = &self->segment->rings[side];
        self->in = &self->segment->rings[!side];
        self->limit = CAPACITY;
        self->place = INLINE;
        self->shuttles[self->shuttle_count++] = FIRST_SHUTTLE - side;
        if ((self->view = PyMemoryView_FromObject(memory.obj)) == NULL) Py_CLEAR(self);
    }
    PyBuffer_Release(&memory);
    return (PyObject *)self;
}

static PyObject *close_rings(Rings *self, PyObject *peer_closed) {
    if (check_open(self) < 0) return NULL;
    uint64_t read = peer_closed == Py_True ? self->written : atomic_load(&self->out->read.value);
    Py_CLEAR(self->view);
    return reclaim(self, read) < 0 ? NULL : PyLong_FromSize_t(self->slot_count);
}

static int traverse(Rings *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->pool);
    Py_VISIT(self->ring_data_bell);
    Py_VISIT(self->ring_room_bell);
    return 0;
}

static void destroy(Rings *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->view);
    Py_DECREF(self->pool);
    Py_DECREF(self->their_slots);
    Py_DECREF(self->ring_data_bell);
    Py_DECREF(self->ring_room_bell);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"send", (PyCFunction)send_frame, METH_VARARGS, NULL},
    {"writable", (PyCFunction)writable, METH_NOARGS, NULL},
    {"ask_for_room", (PyCFunction)ask_for_room, METH_NOARGS, NULL},
    {"peek", (PyCFunction)peek, METH_NOARGS, NULL},
    {"release", (PyCFunction)release, METH_NOARGS, NULL},
    {"ask_for_data", (PyCFunction)ask_for_data, METH_NOARGS, NULL},
    {"close", (PyCFunction)close_rings, METH_O, NULL},
    {0},
};

static PyType_Slot parts[] = {
    {Py_tp_new, create},
    {Py_tp_traverse, traverse},
    {Py_tp_dealloc, destroy},
    {Py_tp_methods, methods},
    {0},
};

static PyType_Spec spec = {
    .name = "nexus_transports.shm._fast_rings.Rings",
    .basicsize = sizeof(Rings),
    .flags = Py_TPFLAGS_HAVE_GC,
    .slots = parts,
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_fast_rings", .m_size = -1};

PyMODINIT_FUNC PyInit__fast_rings(void) {
    if (!(name_put = PyUnicode_InternFromString("put")) ||
        !(name_drop = PyUnicode_InternFromString("drop")) ||
        !(name_links = PyUnicode_InternFromString("links"))) {
        return NULL;
    }
    PyObject *module = PyModule_Create(&definition);
    if (module == NULL) return NULL;
    PyObject *type = PyType_FromSpec(&spec);
    if (PyModule_AddObjectRef(module, "Rings", type) < 0) Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
