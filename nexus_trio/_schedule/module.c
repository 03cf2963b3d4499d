/* The module nexus_trio._native: Python's way to the kernels and the executor.
 *
 * Py_RETURN_NONE is not used: from the headers of 3.12 on it takes no reference, which 3.11 needs.
 */

#include "executor.h"

#include <structmember.h>

#include "kernels.h"

enum { LEAST_WITHOUT_GIL = 64 * 1024 }; /* Bytes. */

int add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type) {
    *type = (PyTypeObject *)PyType_FromSpec(spec);
    return *type == NULL ? -1 : PyModule_AddType(module, *type);
}

/* Port */

PyTypeObject *port_type;

static PyObject *attach(Port *self, PyObject *capsule) {
    Link *link = NULL;
    if (capsule != Py_None && (link = PyCapsule_GetPointer(capsule, LINK_CAPSULE)) == NULL)
        return NULL;
    PyObject *former = (PyObject *)self->link;
    self->link = (Link *)Py_XNewRef((PyObject *)link);
    Py_XDECREF(former);
    return Py_NewRef(Py_None);
}

static PyObject *get_unsettled(Port *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(self->link != NULL && is_unsettled(self->link));
}

static void destroy_port(Port *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    Py_XDECREF((PyObject *)self->link);
    PyObject_Free(self);
    Py_DECREF(type);
}

static int add_port(PyObject *module) {
    static PyMemberDef members[] = {
        {"bytes_sent", T_ULONGLONG, offsetof(Port, bytes_sent)},
        {"bytes_received", T_ULONGLONG, offsetof(Port, bytes_received)},
        {"heard", T_BOOL, offsetof(Port, heard)},
        {"polled", T_BOOL, offsetof(Port, polled)},
        {"pollable", T_BOOL, offsetof(Port, pollable)},
        {0},
    };
    static PyGetSetDef properties[] = {{"is_unsettled", (getter)get_unsettled}, {0}};
    static PyMethodDef methods[] = {{"attach", (PyCFunction)attach, METH_O}, {0}};
    static PyType_Slot parts[] = {
        {Py_tp_members, members},
        {Py_tp_getset, properties},
        {Py_tp_methods, methods},
        {Py_tp_dealloc, destroy_port},
        {0},
    };
    static PyType_Spec spec = {"nexus_trio._native.Port", sizeof(Port), .slots = parts};
    return add_type(module, &spec, &port_type);
}

/* Functions */

typedef struct {
    Py_buffer *views;
    char **addresses;
    size_t count;
} Views;

static int reserve_views(Views *self, size_t most, size_t more_addresses) {
    self->views = PyMem_New(Py_buffer, most + 1);
    self->addresses = PyMem_New(char *, most + more_addresses + 1);
    return self->views && self->addresses ? 0 : (PyErr_NoMemory(), -1);
}

static void release_views(Views *self) {
    while (self->count) PyBuffer_Release(&self->views[--self->count]);
    PyMem_Free(self->views);
    PyMem_Free(self->addresses);
}

static PyObject *python_find_kernel(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *operator, *dtype;
    if (!PyArg_ParseTuple(args, "ss", &operator, &dtype)) return NULL;
    int kernel = find_kernel(operator, dtype);
    return kernel < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(kernel);
}

static int view_operands(Views *views, PyObject *operands, Py_ssize_t size) {
    Py_ssize_t count = PyList_Size(operands);
    if (reserve_views(views, (size_t)count, 0) < 0) return -1;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *operand = PyList_GetItem(operands, i);
        if (!operand || PyObject_GetBuffer(operand, &views->views[i], PyBUF_SIMPLE) < 0) return -1;
        views->addresses[views->count++] = views->views[i].buf;
        if (views->views[i].len != size) {
            PyErr_SetString(PyExc_ValueError, "an operand and the total differ in size");
            return -1;
        }
    }
    return 0;
}

static PyObject *python_combine(PyObject *Py_UNUSED(module), PyObject *args) {
    int kernel, portable = 0;
    long long divisor;
    PyObject *operands, *array;
    Py_buffer total;
    if (!PyArg_ParseTuple(args, "iLO!O|p", &kernel, &divisor, &PyList_Type, &operands, &array,
                          &portable) ||
        PyObject_GetBuffer(array, &total, PyBUF_WRITABLE) < 0) {
        return NULL;
    }
    Views views = {0};
    if (!kernel_itemsize(kernel) || divisor < 1 || PyList_Size(operands) == 0) {
        PyErr_SetString(PyExc_ValueError, "it needs a kernel, a divisor and an operand");
    } else if (view_operands(&views, operands, total.len) == 0) {
        const char **addresses = (const char **)views.addresses;
        Operation operation = {addresses, views.count, total.buf, (size_t)total.len, divisor};
        PyThreadState *thread = total.len < LEAST_WITHOUT_GIL ? NULL : PyEval_SaveThread();
        combine(kernel, operation, portable);
        if (thread != NULL) PyEval_RestoreThread(thread);
    }
    release_views(&views);
    PyBuffer_Release(&total);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static int view_buffer(const Program *program, size_t index, PyObject *array, Py_buffer *view) {
    Need need = index < program->buffer_count ? program->needs[index] : (Need){0};
    if (PyObject_GetBuffer(array, view, need.is_written ? PyBUF_WRITABLE : PyBUF_SIMPLE) < 0)
        return -1;
    if ((size_t)view->len >= need.size) return 0;
    PyBuffer_Release(view);
    PyErr_Format(PyExc_ValueError, "buffer %zu is too short for its schedule", index);
    return -1;
}

/* The scratch buffer is the last of `arrays`, and the first of the program's. */
static int view_arrays(Views *views, const Program *program, PyObject *arrays) {
    size_t count = program->buffer_count, given = (size_t)PyTuple_Size(arrays);
    if (given < count) {
        PyErr_SetString(PyExc_ValueError, "the schedule needs more arrays");
        return -1;
    }
    if (reserve_views(views, count, program->most_operands) < 0) return -1;
    for (size_t i = 0; i < count; i++) {
        PyObject *array = PyTuple_GetItem(arrays, (Py_ssize_t)((i ? i : given) - 1));
        if (view_buffer(program, i, array, &views->views[i]) < 0) return -1;
        views->addresses[views->count++] = views->views[i].buf;
    }
    return 0;
}

static PyObject *python_execute(PyObject *Py_UNUSED(module), PyObject *args) {
    Run run = {0};
    PyObject *arrays, *head, *result = NULL;
    Py_buffer windows;
    Py_ssize_t step;
    if (!PyArg_ParseTuple(args, "O!O!nO!Sw*i", program_type, &run.program, &PyTuple_Type, &arrays,
                          &step, &PyTuple_Type, &run.ports, &head, &windows, &run.poller.tries)) {
        return NULL;
    }
    run.step = (size_t)step;
    run.windows = windows.buf;
    run.head = PyBytes_AsString(head);
    run.head_size = (size_t)PyBytes_Size(head);
    Views views = {0};
    if (run.step > run.program->step_count || run.head_size < HEAD_SIZE ||
        run.head_size > MAX_HEAD) {
        PyErr_SetString(PyExc_ValueError, "there is no such step, or no such head");
    } else if (check_ports(run.program, run.ports, windows.len) == 0 &&
               view_arrays(&views, run.program, arrays) == 0) {
        run.buffers = views.addresses;
        run.operands = (const char **)views.addresses + views.count;
        Outcome outcome = execute(&run);
        result = Py_BuildValue("nii", (Py_ssize_t)run.step, outcome, any_is_unsettled(&run));
    }
    release_views(&views);
    PyBuffer_Release(&windows);
    return result;
}

static PyMethodDef functions[] = {
    {"find_kernel", python_find_kernel, METH_VARARGS,
     "find_kernel(operator, dtype): the kernel for these two names, or None."},
    {"combine", python_combine, METH_VARARGS,
     "combine(kernel, divisor, operands, total, portable=False)"},
    {"execute", python_execute, METH_VARARGS,
     "execute(program, arrays, step, ports, head, windows, tries): take steps from `step` on.\n\n"
     "Returns the next step, the outcome, and whether any port is unsettled."},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "nexus_trio._native",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void) {
    detect_processor();
    PyObject *module = PyModule_Create(&definition);
    if (module == NULL) return NULL;
    if (add_port(module) < 0 || add_program(module) < 0 || add_adapter(module) < 0 ||
        add_persistent_requests(module) < 0 || PyModule_AddIntMacro(module, BLOCKED) < 0 ||
        PyModule_AddIntMacro(module, PAUSED) < 0) {
        Py_CLEAR(module);
    }
    return module;
}
