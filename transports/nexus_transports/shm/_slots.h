/* `Slots`: which slots of a rank's pool are taken, and by how many readers. _pool.py has the file.
 *
 * The slot that was freed last is used next, so few are ever touched, and those stay in the cache.
 */

#pragma once
#include "link.h"

#include <string.h>
#include <structmember.h>

/* Slots begin in the middle of a page, since large arrays begin at or just past the start of one.
 * AMD processors copy up to ten times more slowly when source and target differ by only 1 to 31
 * bytes in their place in the page. The file's first 8 bytes hold its size, once that has grown. */
enum { FIRST_SLOT = 2048 };

typedef struct {
    PyObject_HEAD
    Py_buffer memory;
    int links; /* That use it. */
    int32_t *readers, *free;
    int32_t free_count;
    uint64_t last_id; /* Of the payload in `last_slot`, or 0. */
    int32_t last_slot;
    PyObject *last_view; /* A weak reference to the payload that Python sent last, */
    uint64_t view_id;    /* and the id that it was given. */
    Py_buffer arena;     /* The rank's shared arrays, which lie in the same file. */
    uint64_t arena_offset;
} Slots;

static PyTypeObject *slots_type;

/* Returns a slot that holds the payload until `drop_slot` has been called for it. */
static int32_t put_in_slot(Slots *self, const Frame *frame) {
    if (!frame->payload_id || frame->payload_id != self->last_id) {
        self->last_slot = self->free[--self->free_count];
        self->last_id = frame->payload_id;
        char *slot = (char *)self->memory.buf + FIRST_SLOT + (size_t)self->last_slot * MAX_PAYLOAD;
        memcpy(slot, frame->payload, frame->payload_size);
    }
    self->readers[self->last_slot]++;
    return self->last_slot;
}

static void drop_slot(Slots *self, int32_t slot) {
    if (--self->readers[slot]) return;
    self->free[self->free_count++] = slot;
    if (slot == self->last_slot) self->last_id = 0;
}

/* Where in the file a payload lies, or 0 if it is not in the arena. */
static uint64_t offset_in_file(const Slots *self, const Frame *frame) {
    uintptr_t offset = (uintptr_t)frame->payload - (uintptr_t)self->arena.buf;
    size_t size = (size_t)self->arena.len;
    return offset < size && frame->payload_size <= size - offset ? self->arena_offset + offset : 0;
}

static uint64_t identify_view(Slots *self, PyObject *view) {
    PyObject *last = self->last_view ? PyObject_CallNoArgs(self->last_view) : NULL;
    Py_XDECREF(last); /* Only its address matters. */
    if (last != view) {
        Py_XDECREF(self->last_view);
        self->last_view = PyMemoryView_Check(view) ? PyWeakref_NewRef(view, NULL) : NULL;
        self->view_id--; /* The executor's ids count up. */
    }
    return self->view_id;
}

static PyObject *create_slots(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Slots *self = (Slots *)PyType_GenericAlloc(type, 0);
    if (self == NULL || !PyArg_ParseTuple(args, "w*", &self->memory)) {
        Py_XDECREF((PyObject *)self);
        return NULL;
    }
    int32_t count = (int32_t)((self->memory.len - FIRST_SLOT) / MAX_PAYLOAD);
    self->readers = PyMem_Calloc((size_t)count + 1, sizeof(int32_t));
    self->free = PyMem_Calloc((size_t)count + 1, sizeof(int32_t));
    if (self->readers == NULL || self->free == NULL) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    while (count) self->free[self->free_count++] = --count;
    return (PyObject *)self;
}

static PyObject *set_arena(Slots *self, PyObject *args) {
    PyBuffer_Release(&self->arena);
    self->arena = (Py_buffer){0};
    if (!PyArg_ParseTuple(args, "y*K", &self->arena, &self->arena_offset)) return NULL;
    return Py_NewRef(Py_None);
}

static void destroy_slots(Slots *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyBuffer_Release(&self->memory);
    PyBuffer_Release(&self->arena);
    Py_XDECREF(self->last_view);
    PyMem_Free(self->readers);
    PyMem_Free(self->free);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyType_Slot slots_parts[] = {
    {Py_tp_new, create_slots},
    {Py_tp_dealloc, destroy_slots},
    {Py_tp_members, (PyMemberDef[]){{"links", T_INT, offsetof(Slots, links)}, {0}}},
    {Py_tp_methods, (PyMethodDef[]){{"set_arena", (PyCFunction)set_arena, METH_VARARGS}, {0}}},
    {0},
};

static PyType_Spec slots_spec = {
    "nexus_transports.shm._rings.Slots",
    sizeof(Slots),
    .slots = slots_parts,
};
