/* `Request`, and `repeat`, which finds one and decides whether it may be used.
 *
 * A request reads the engine's own objects, and changes them just as the usual way would have. With
 * any doubt `repeat` returns None before it has changed anything, and the usual way then raises
 * whatever is to be raised.
 */

#include "persistent.h"

#include "attributes.h"

static Py_ssize_t crowd;
static PyTypeObject *request_type;
static PyObject *ndarray_type, *get_journals, *done;
static PyObject *name_requests, *name_dtype, *name_running, *name_let_others_run;

/* Making a request */

bool bind_slot(PyObject ***slot, PyObject *owner, const char *name) {
    Attribute attribute = {name};
    *slot = slot_of(owner, &attribute);
    Py_XDECREF((PyObject *)attribute.type);
    if (*slot == NULL) PyErr_Format(PyExc_TypeError, "%R has no slot %s", owner, name);
    return *slot != NULL;
}

static bool load_conditions(Request *self, PyObject *conditions) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(conditions); i++) {
        PyObject *owner;
        const char *name;
        if (i == MOST_CONDITIONS) return PyErr_BadArgument();
        if (!PyArg_ParseTuple(PyTuple_GetItem(conditions, i), "Os", &owner, &name) ||
            !bind_slot(&self->conditions[self->condition_count++], owner, name)) {
            return false;
        }
    }
    return true;
}

/* The record has a view of its marks, so they cannot move. */
static bool load_record(Request *self, PyObject *marks) {
    if (marks == Py_None) return true;
    bool fits = PyByteArray_Check(marks) && PyByteArray_Size(marks) == sizeof(Marks) &&
                PyList_Check(self->calls) && PyList_Size(self->calls) == KEPT_CALLS;
    if (!fits) return PyErr_BadArgument();
    self->marks = (Marks *)PyByteArray_AsString(marks);
    return true;
}

static bool load(Request *self) {
    PyObject *comm, *conditions, *activity, *marks, *head, *details;
    int kind;
    if (!PyArg_ParseTuple(self->arguments, "O!O!OO!O!OOOOOSiOiO!", &PyLong_Type, &comm,
                          &PyTuple_Type, &self->options, &self->dtype, &PyTuple_Type, &self->shape,
                          &PyTuple_Type, &conditions, &self->waiting, &activity, &self->calls,
                          &marks, &self->description, &head, &self->tries, &self->resume, &kind,
                          &PyTuple_Type, &details)) {
        return false;
    }
    self->comm = PyLong_AsVoidPtr(comm);
    self->kind = kind;
    PyBytes_AsStringAndSize(head, &self->head, &self->head_size);
    if (self->head_size < HEAD_SIZE || self->head_size > MAX_HEAD) return PyErr_BadArgument();
    return load_conditions(self, conditions) && load_record(self, marks) &&
           bind_slot(&self->turn_of, self->waiting, "turn_of") &&
           bind_slot(&self->yield_at, self->waiting, "yield_at") &&
           bind_slot(&self->asleep, self->waiting, "asleep") &&
           bind_slot(&self->last_call, activity, "last_call") &&
           (kind == COLLECTIVE ? load_collective : load_message)(self, details);
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Request *self = (Request *)PyType_GenericAlloc(type, 0);
    if (self == NULL) return NULL;
    self->arguments = Py_NewRef(args);
    if (!load(self)) Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *get_is_stale(Request *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(self->kind == COLLECTIVE && is_tag_forgotten(self));
}

static int traverse(Request *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->arguments);
    return 0;
}

static void destroy(Request *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->arguments);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

/* What every kind of request needs */

bool set_count(PyObject **slot, long long count) { return store(slot, PyLong_FromLongLong(count)); }

void make_head(const Request *request, char *head, long long number) {
    memcpy(head, request->head, (size_t)request->head_size);
    for (int i = 0; i < 8; i++) head[HEAD_NUMBER + i] = (char)(number >> 8 * i);
}

static void note_call(const Request *request, double time) {
    Marks *marks = request->marks;
    size_t place = (size_t)marks->latest % KEPT_CALLS;
    if (PyList_GetItem(request->calls, (Py_ssize_t)place) != request->description) {
        place = (place + 1) % KEPT_CALLS;
        marks->latest = (double)place;
        marks->counts[place] = 0;
        PyList_SetItem(request->calls, (Py_ssize_t)place, Py_NewRef(request->description));
    }
    marks->counts[place] += 1;
    marks->times[place] = time;
}

PyObject *finish(const Call *call) {
    const Request *request = call->request;
    double time = now();
    store(request->last_call, Py_NewRef(request->description));
    if (request->marks != NULL) note_call(request, time);
    if (time <= PyFloat_AsDouble(*request->yield_at)) return Py_NewRef(done);
    return PyObject_CallMethodObjArgs(request->waiting, name_let_others_run, NULL);
}

/* A signal that has come while this polled would be handled at Python's next instruction. If its
 * handler raised there, nobody would own the call. So it is handled here, and the call raises. */
static PyObject *run_signal_handlers(void) {
    if (PyErr_CheckSignals() == 0) return Py_NewRef(Py_None);
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback != NULL) PyException_SetTraceback(error, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

PyObject *resume(const Call *call, size_t step, bool has_polled) {
    return PyObject_CallFunction(call->request->resume, "OOOnON", call->comm, call->array,
                                 call->out, (Py_ssize_t)step, has_polled ? Py_True : Py_False,
                                 run_signal_handlers());
}

/* Finding a request. Where these fail they may leave an exception, which `repeat` clears. */

/* Returns a new reference to its dtype, or to None for None, or else NULL. */
static PyObject *view_array(PyObject *array, Py_buffer *view) {
    if (array == Py_None) return Py_NewRef(Py_None);
    if ((PyObject *)Py_TYPE(array) != ndarray_type) return NULL;
    return PyObject_GetBuffer(array, view, PyBUF_ND) < 0 ? NULL
                                                         : PyObject_GetAttr(array, name_dtype);
}

static PyObject *make_key(PyObject *dtype, const Py_buffer *view, PyObject *const *options,
                          Py_ssize_t count) {
    const uint64_t odd = 0x9E3779B97F4A7C15;
    uint64_t key = (uint64_t)PyObject_Hash(dtype);
    for (int i = 0; i < view->ndim; i++) key = key * odd + (uint64_t)view->shape[i];
    for (Py_ssize_t i = 0; i < count; i++) {
        /* True and 1.0 are equal to 1, but are refused as a tag or a root. */
        if (!PyLong_CheckExact(options[i]) && !PyUnicode_CheckExact(options[i])) return NULL;
        key = key * odd + (uint64_t)PyObject_Hash(options[i]);
    }
    return PyLong_FromLong((long)(key * odd >> 34)); /* Such an int is the quickest to make. */
}

static bool is_equal(PyObject *a, PyObject *b) {
    return a == b || PyObject_RichCompareBool(a, b, Py_EQ) > 0;
}

static bool has_layout(const Request *request, PyObject *dtype, const Py_buffer *view) {
    /* A dtype takes None for float64. */
    if (dtype == NULL || (dtype == Py_None) != (request->dtype == Py_None)) return false;
    if (!is_equal(dtype, request->dtype) || view->ndim != PyTuple_Size(request->shape))
        return false;
    for (int i = 0; i < view->ndim; i++) {
        if (view->shape[i] != PyLong_AsSsize_t(PyTuple_GetItem(request->shape, i))) return false;
    }
    return true;
}

/* Keys may be equal by chance, and a wrapper may pass on the requests of another communicator. */
static bool is_for(const Request *request, const Call *call, PyObject *const *options,
                   Py_ssize_t count) {
    if (request->comm != call->comm || PyTuple_Size(request->options) != count) return false;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!is_equal(options[i], PyTuple_GetItem(request->options, i))) return false;
    }
    return true;
}

static Request *find_request(Call *call, PyObject *const *options, Py_ssize_t count) {
    PyObject *dtype = view_array(call->array, &call->source);
    PyObject *key = dtype ? make_key(dtype, &call->source, options, count) : NULL;
    PyObject *requests = key ? PyObject_GetAttr(call->comm, name_requests) : NULL;
    PyObject *found =
        requests && PyDict_Check(requests) ? PyDict_GetItemWithError(requests, key) : NULL;
    Request *request = found && Py_TYPE(found) == request_type ? (Request *)Py_NewRef(found) : NULL;
    bool fits = request && is_for(request, call, options, count) &&
                has_layout(request, dtype, &call->source);
    if (fits && call->out != Py_None) {
        Py_DECREF(dtype);
        dtype = view_array(call->out, &call->result);
        fits = has_layout(request, dtype, &call->result);
    }
    if (!fits) Py_CLEAR(request);
    Py_XDECREF(dtype);
    Py_XDECREF(key);
    Py_XDECREF(requests);
    return request;
}

static bool is_false(PyObject *value) {
    return value == Py_False || value == Py_None || (value && PyObject_IsTrue(value) == 0);
}

/* trio's `checkpoint_if_cancelled` reads the same private names, but takes as long as a call. */
static bool has_turn_and_is_not_cancelled(const Request *request) {
    static Attribute coro = {"coro"}, status = {"_cancel_status"};
    static Attribute is_cancelled = {"effectively_cancelled"};
    static Attribute runner = {"_runner"}, has_ctrl_c = {"ki_pending"};
    PyObject *task = *request->turn_of, *coroutine = value_of(task, &coro);
    PyObject *is_running = coroutine ? PyObject_GetAttr(coroutine, name_running) : NULL;
    Py_XDECREF(is_running); /* It is True or False. */
    return is_running == Py_True && value_of(value_of(task, &status), &is_cancelled) == Py_False &&
           value_of(value_of(task, &runner), &has_ctrl_c) == Py_False;
}

static bool may_use(const Call *call) {
    const Request *request = call->request;
    for (size_t i = 0; i < request->condition_count; i++) {
        if (!is_false(*request->conditions[i])) return false;
    }
    if (!has_turn_and_is_not_cancelled(request)) return false;
    PyObject *journals =
        call->array == Py_None ? Py_NewRef(Py_None) : PyObject_CallNoArgs(get_journals);
    bool has_none = is_false(journals);
    Py_XDECREF(journals);
    return has_none;
}

static PyObject *repeat(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count < 3 || get_journals == NULL) return PyErr_BadArgument(), NULL;
    Call call = {NULL, args[0], args[1], args[2]};
    PyObject *rest;
    if ((call.request = find_request(&call, args + 3, count - 3)) && may_use(&call)) {
        call.tries = PyDict_Size(*call.request->asleep) < crowd ? call.request->tries : 0;
        rest = (call.request->kind == COLLECTIVE ? repeat_collective : repeat_message)(&call);
    } else {
        PyErr_Clear();
        rest = Py_NewRef(Py_None);
    }
    if (call.source.obj) PyBuffer_Release(&call.source);
    if (call.result.obj) PyBuffer_Release(&call.result);
    Py_XDECREF((PyObject *)call.request);
    return rest;
}

/* The module's part */

static PyObject *request_key(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count < 1) return PyErr_BadArgument(), NULL;
    Py_buffer view = {0};
    PyObject *dtype = view_array(args[0], &view);
    PyObject *key = dtype ? make_key(dtype, &view, args + 1, count - 1) : NULL;
    PyBuffer_Release(&view);
    Py_XDECREF(dtype);
    PyErr_Clear();
    return key ? key : Py_NewRef(Py_None);
}

static PyObject *set_up_requests(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "OOn", &ndarray_type, &get_journals, &crowd)) return NULL;
    Py_INCREF(args); /* It keeps the two. */
    return Py_NewRef(Py_None);
}

static PyObject *stop_at_once(PyObject *Py_UNUSED(self)) { return NULL; }

int add_persistent_requests(PyObject *module) {
    static PyMethodDef functions[] = {
        {"repeat", (PyCFunction)(void (*)(void))repeat, METH_FASTCALL},
        {"request_key", (PyCFunction)(void (*)(void))request_key, METH_FASTCALL},
        {"set_up_requests", set_up_requests, METH_VARARGS},
        {0},
    };
    static PyGetSetDef properties[] = {{"is_stale", (getter)get_is_stale}, {0}};
    static PyType_Slot parts[] = {
        {Py_tp_new, create},
        {Py_tp_getset, properties},
        {Py_tp_traverse, traverse},
        {Py_tp_dealloc, destroy},
        {0},
    };
    static PyType_Spec spec = {
        "nexus_trio._native.Request",
        sizeof(Request),
        .flags = Py_TPFLAGS_HAVE_GC,
        .slots = parts,
    };
    /* What `repeat` returns for a call that is over. Awaiting it does nothing. */
    static PyType_Slot done_parts[] = {
        {Py_am_await, PyObject_SelfIter},
        {Py_tp_iternext, stop_at_once},
        {0},
    };
    static PyType_Spec done_spec = {"nexus_trio._native.Done", sizeof(PyObject),
                                    .slots = done_parts};
    PyTypeObject *done_type;
    if (!(name_requests = PyUnicode_InternFromString("persistent_requests")) ||
        !(name_dtype = PyUnicode_InternFromString("dtype")) ||
        !(name_running = PyUnicode_InternFromString("cr_running")) ||
        !(name_let_others_run = PyUnicode_InternFromString("let_others_run")) ||
        add_type(module, &spec, &request_type) < 0 ||
        add_type(module, &done_spec, &done_type) < 0 ||
        !(done = PyType_GenericAlloc(done_type, 0))) {
        return -1;
    }
    return PyModule_AddFunctions(module, functions);
}
