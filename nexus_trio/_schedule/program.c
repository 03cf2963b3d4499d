/* `Program`: the words that program.py makes of a schedule, checked once so that the executor can
 * trust them, and the checks of what a program is run on. */

#include <string.h>

#include "executor.h"
#include "kernels.h"

enum { STEP_WORDS = sizeof(Step) / 8, PLACE_WORDS = sizeof(Place) / 8, MOST_PLACES = 1 << 20 };
static const int64_t MOST_BYTES = INT64_C(1) << 60;

PyTypeObject *program_type;

static int64_t operand_size(const Step *step) {
    return step->kind == WIDEN    ? step->size / 2
           : step->kind == NARROW ? step->size * 2
                                  : step->size;
}

static bool is_place(Place place) {
    bool has_buffer = -MOST_PLACES < place.buffer && place.buffer < MOST_PLACES;
    return has_buffer && 0 <= place.offset && place.offset < MOST_BYTES;
}

/* `words` is how many there are from the step's first on. */
static bool is_step(const Step *step, size_t words) {
    if (words < STEP_WORDS || (uint64_t)step->count > (words - STEP_WORDS) / PLACE_WORDS)
        return false;
    if (step->kind < 0 || step->kind >= KINDS || step->size < 0 || step->size >= MOST_BYTES)
        return false;
    if (!is_place(step->place) || step->place.buffer < 0) return false;
    bool converts = step->kind == WIDEN || step->kind == NARROW;
    for (int64_t i = 0; i < step->count; i++) {
        Place place = step->others[i];
        bool is_peer = place.buffer < 0;
        if (!is_place(place) || (is_peer ? converts : step->kind == SEND)) return false;
        if (is_peer && step->size > MAX_PAYLOAD) return false;
        for (int64_t j = 0; is_peer && j < i; j++) {
            if (step->others[j].buffer == place.buffer) return false;
        }
    }
    size_t itemsize = kernel_itemsize(step->argument);
    if (step->kind == REDUCE) return step->count >= 1 && itemsize && step->divisor >= 1;
    if (converts) return step->count == 1 && itemsize == 2;
    return step->kind != COPY || step->count == 1;
}

static void note_need(Program *self, Place place, int64_t size, bool is_written) {
    Need *need = &self->needs[place.buffer];
    if ((size_t)(place.offset + size) > need->size) need->size = (size_t)(place.offset + size);
    need->is_written |= is_written;
}

/* Find the steps, and count the buffers and the ranks. */
static int index_steps(Program *self, size_t words, size_t *ranks) {
    for (size_t at = 0; at < words;) {
        const Step *step = (const Step *)(self->words + at);
        if (!is_step(step, words - at)) {
            PyErr_Format(PyExc_ValueError, "step %zu is malformed", self->step_count);
            return -1;
        }
        self->steps[self->step_count++] = step;
        at += STEP_WORDS + (size_t)step->count * PLACE_WORDS;
        if ((size_t)step->count > self->most_operands) self->most_operands = (size_t)step->count;
        for (int64_t i = -1; i < step->count; i++) {
            int64_t buffer = (i < 0 ? step->place : step->others[i]).buffer;
            size_t *count = buffer < 0 ? ranks : &self->buffer_count;
            size_t least = (size_t)(buffer < 0 ? -buffer : buffer + 1);
            if (least > *count) *count = least;
        }
    }
    return 0;
}

static int find_needs(Program *self, size_t ranks) {
    self->needs = PyMem_Calloc(self->buffer_count + 1, sizeof(Need));
    self->peers = PyMem_Calloc(ranks + 1, sizeof(size_t));
    if (self->needs == NULL || self->peers == NULL) return PyErr_NoMemory(), -1;
    for (size_t index = 0; index < self->step_count; index++) {
        const Step *step = self->steps[index];
        note_need(self, step->place, step->size, step->kind != SEND);
        for (int64_t i = 0; i < step->count; i++) {
            if (step->others[i].buffer < 0) {
                self->peers[-1 - step->others[i].buffer] = true; /* A flag, until the next loop. */
            } else {
                note_need(self, step->others[i], operand_size(step), false);
            }
        }
    }
    for (size_t rank = 0; rank < ranks; rank++) {
        if (self->peers[rank]) self->peers[self->peer_count++] = rank;
    }
    return 0;
}

static int load(Program *self, const Py_buffer *encoded) {
    size_t words = (size_t)encoded->len / 8, ranks = 0;
    self->words = PyMem_New(int64_t, words + 1);
    self->steps = PyMem_New(const Step *, words / STEP_WORDS + 1);
    if (self->words == NULL || self->steps == NULL) return PyErr_NoMemory(), -1;
    if (words) memcpy(self->words, encoded->buf, 8 * words);
    return index_steps(self, words, &ranks) < 0 ? -1 : find_needs(self, ranks);
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Py_buffer encoded;
    if (!PyArg_ParseTuple(args, "y*", &encoded)) return NULL;
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self != NULL && load((Program *)self, &encoded) < 0) Py_CLEAR(self);
    PyBuffer_Release(&encoded);
    return self;
}

static void destroy(Program *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyMem_Free(self->words);
    PyMem_Free(self->steps);
    PyMem_Free(self->needs);
    PyMem_Free(self->peers);
    PyObject_Free(self);
    Py_DECREF(type);
}

int add_program(PyObject *module) {
    static PyType_Slot parts[] = {{Py_tp_new, create}, {Py_tp_dealloc, destroy}, {0}};
    static PyType_Spec spec = {"nexus_trio._native.Program", sizeof(Program), .slots = parts};
    return add_type(module, &spec, &program_type);
}

int check_ports(const Program *program, PyObject *ports, Py_ssize_t windows_size) {
    for (size_t i = 0; i < program->peer_count; i++) {
        size_t rank = program->peers[i];
        PyObject *port = PyTuple_GetItem(ports, (Py_ssize_t)rank);
        if (port == NULL) return -1;
        if (Py_TYPE(port) != port_type || (size_t)windows_size / sizeof(Window) <= rank) {
            PyErr_Format(PyExc_ValueError, "rank %zu has no port, or no window", rank);
            return -1;
        }
    }
    return 0;
}
