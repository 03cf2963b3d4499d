/* A persistent request for a message of one frame, whose payload is an array and its envelope.
 *
 * It keeps the peer's account as outbound.py and inbox.py do, and leaves offers and the return of
 * credit to them.
 */

#include "../persistent.h"

#include <string.h>

enum { MOST_BODY = 33 * 1024 };

bool load_message(Request *request, PyObject *details) {
    PyObject *account;
    MessageDetails *own = &request->message;
    return PyArg_ParseTuple(details, "O!OSOLLL", port_type, &own->port, &account, &own->envelope,
                            &own->ids, &own->cost, &own->most_owed, &own->most_unread) &&
           bind_slot(&own->credit, account, "credit") &&
           bind_slot(&own->unread, account, "unread") && bind_slot(&own->owed, account, "owed");
}

static PyObject *send_message(Call *call, Link *link, size_t size) {
    const Request *request = call->request;
    const MessageDetails *own = &request->message;
    char head[MAX_HEAD], body[MOST_BODY];
    Frame frame = {head, body, (size_t)request->head_size, size};
    long long credit = PyLong_AsLongLong(*own->credit) - own->cost;
    if (credit < 0 || !link->operations->has_room(link, &frame)) return Py_NewRef(Py_None);
    PyObject *id = PyIter_Next(own->ids);
    if (id == NULL) return NULL;
    make_head(request, head, PyLong_AsLongLong(id));
    Py_DECREF(id);
    if (!set_count(own->credit, credit)) return NULL;
    size_t data_size = (size_t)call->source.len;
    memcpy(body, call->source.buf, data_size);
    memcpy(body + data_size, PyBytes_AsString(own->envelope), size - data_size);
    link->operations->send(link, &frame);
    own->port->bytes_sent += size;
    return is_unsettled(link) ? resume(call, 1, false) : finish(call);
}

static bool is_expected(const Request *request, const Frame *frame, size_t size) {
    size_t outline_size = (size_t)request->head_size - HEAD_SIZE;
    return frame->head_size == (size_t)request->head_size && frame->payload_size == size &&
           !memcmp(frame->head, request->head, HEAD_NUMBER) &&
           !memcmp(frame->head + HEAD_SIZE, request->head + HEAD_SIZE, outline_size);
}

static bool poll_for_frame(Port *port, int tries) {
    Link *link = port->link;
    Poller poller = {.tries = port->pollable ? tries : 0};
    bool has_frame;
    port->polled = port->pollable;
    while (!(has_frame = link->operations->peek(link)) && !link->receive_error &&
           poll_again(&poller))
        continue;
    stop_polling(&poller);
    return has_frame;
}

static PyObject *receive_message(Call *call, Link *link, size_t size) {
    const MessageDetails *own = &call->request->message;
    long long unread = PyLong_AsLongLong(*own->unread) + own->cost;
    long long owed = PyLong_AsLongLong(*own->owed) + own->cost;
    if (call->source.readonly || link->is_with_python || owed >= own->most_owed ||
        unread > own->most_unread) {
        return Py_NewRef(Py_None);
    }
    if (!poll_for_frame(own->port, call->tries) ||
        !is_expected(call->request, &link->frame, size)) {
        return resume(call, 0, true);
    }
    if (!set_count(own->unread, unread) || !set_count(own->owed, owed)) return NULL;
    memcpy(call->source.buf, link->frame.payload, (size_t)call->source.len);
    link->operations->release(link);
    own->port->bytes_received += size;
    own->port->heard = true;
    return is_unsettled(link) ? resume(call, 1, false) : finish(call);
}

PyObject *repeat_message(Call *call) {
    const Request *request = call->request;
    Link *link = usable_link(request->message.port);
    size_t size = (size_t)(call->source.len + PyBytes_Size(request->message.envelope));
    if (link == NULL || size > MOST_BODY) return Py_NewRef(Py_None);
    return (request->kind == SEND_MESSAGE ? send_message : receive_message)(call, link, size);
}
