/* A persistent request for a collective: number the call, and have the executor run it. */

#include "../persistent.h"

enum {
    MOST_BUFFERS = 3, /* The scratch buffer, the array, and the result. */
    MOST_OPERANDS = 64,
};

/* The windows and the scratch buffer are bytearrays, which nothing else resizes. */
bool load_collective(Request *request, PyObject *details) {
    PyObject *tag;
    CollectiveDetails *own = &request->collective;
    if (!PyArg_ParseTuple(details, "OO!O!YY", &tag, program_type, &own->program, &PyTuple_Type,
                          &own->ports, &own->windows, &own->scratch)) {
        return false;
    }
    return check_ports(own->program, own->ports, PyByteArray_Size(own->windows)) == 0 &&
           bind_slot(&own->count, tag, "count") && bind_slot(&own->base, tag, "base");
}

bool is_tag_forgotten(const Request *request) {
    const CollectiveDetails *own = &request->collective;
    return PyLong_AsLongLong(*own->count) == PyLong_AsLongLong(*own->base);
}

static bool meets(const Py_buffer *view, const Program *program, size_t buffer) {
    if (buffer >= program->buffer_count) return true;
    Need need = program->needs[buffer];
    return (size_t)view->len >= need.size && !(need.is_written && view->readonly);
}

static bool overlap_in_part(const Py_buffer *a, const Py_buffer *b) {
    uintptr_t first = (uintptr_t)a->buf, second = (uintptr_t)b->buf;
    return first != second && first < second + (size_t)b->len && second < first + (size_t)a->len;
}

PyObject *repeat_collective(Call *call) {
    const Request *request = call->request;
    const CollectiveDetails *own = &request->collective;
    const Program *program = own->program;
    const Py_buffer *source = &call->source,
                    *result = call->out == Py_None ? source : &call->result;
    Py_buffer scratch = {PyByteArray_AsString(own->scratch), .len = PyByteArray_Size(own->scratch)};
    long long count = PyLong_AsLongLong(*own->count), base = PyLong_AsLongLong(*own->base);
    bool fits = program->buffer_count <= MOST_BUFFERS && program->most_operands <= MOST_OPERANDS &&
                meets(&scratch, program, 0) && meets(source, program, 1) &&
                meets(result, program, 2) && !overlap_in_part(source, result);
    if (!fits || is_tag_forgotten(request)) return Py_NewRef(Py_None);
    if (!set_count(own->count, count + 1)) return NULL; /* Whatever follows, the number is used. */

    char head[MAX_HEAD], *buffers[] = {scratch.buf, source->buf, result->buf};
    const char *operands[MOST_OPERANDS];
    make_head(request, head, count - base);
    Run run = {
        .program = program,
        .ports = own->ports,
        .buffers = buffers,
        .operands = operands,
        .windows = (Window *)PyByteArray_AsString(own->windows),
        .head = head,
        .head_size = (size_t)request->head_size,
        .poller.tries = call->tries,
    };
    for (size_t i = 0; i < program->peer_count; i++) run.windows[program->peers[i]] = (Window){0};
    Outcome outcome = execute(&run);
    if (outcome != DONE || any_is_unsettled(&run))
        return resume(call, run.step, outcome == BLOCKED);
    return finish(call);
}
