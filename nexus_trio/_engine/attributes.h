/* Python's attributes at the speed of C's.
 *
 * `PyObject_GetAttr` takes 30 ns, and a small call would need it twenty times. But an attribute in
 * a class's __slots__ is a pointer at a fixed place in the object, which the class can tell.
 */

#pragma once
#include "link.h"

#include <string.h>
#include <structmember.h>

typedef struct {
    const char *name;
    PyTypeObject *type; /* The class in which it was last found, */
    Py_ssize_t offset;  /* and its place there. */
} Attribute;

static bool find_attribute(PyTypeObject *type, Attribute *attribute) {
    bool is_from_python = PyType_GetFlags(type) & Py_TPFLAGS_HEAPTYPE;
    PyMemberDef *member = is_from_python ? PyType_GetSlot(type, Py_tp_members) : NULL;
    for (; member != NULL && member->name != NULL; member++) {
        if (member->type == T_OBJECT_EX && !strcmp(member->name, attribute->name)) {
            Py_INCREF((PyObject *)type);
            Py_XDECREF((PyObject *)attribute->type);
            *attribute = (Attribute){attribute->name, type, member->offset};
            return true;
        }
    }
    return false;
}

/* Where `owner` keeps it. NULL if there is no owner, no such slot, or no value in the slot. */
static inline PyObject **slot_of(PyObject *owner, Attribute *attribute) {
    if (owner == NULL) return NULL;
    if (Py_TYPE(owner) != attribute->type && !find_attribute(Py_TYPE(owner), attribute))
        return NULL;
    PyObject **slot = (PyObject **)((char *)owner + attribute->offset);
    return *slot ? slot : NULL;
}

/* A borrowed reference, or NULL. */
static inline PyObject *value_of(PyObject *owner, Attribute *attribute) {
    PyObject **slot = slot_of(owner, attribute);
    return slot ? *slot : NULL;
}

/* Takes over the reference to `value`. Returns false if that is NULL. */
static inline bool store(PyObject **slot, PyObject *value) {
    if (value == NULL) return false;
    PyObject *former = *slot;
    *slot = value;
    Py_XDECREF(former);
    return true;
}
