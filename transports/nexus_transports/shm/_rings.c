/* `Rings`: one end of two rings in shared memory, one for each direction.
 *
 * A ring has one writer and one reader. Each counts the bytes that it has passed, and only ever
 * stores its own count. A record is three numbers, a frame's head, and its payload if that is
 * small. It never wraps: one that would is put at the start, behind a marker. A large payload is in
 * one of three places, which are free again once the reader has passed the record:
 *
 * - A *slot* of the writer's pool, which all its peers map. One copy there serves several of them.
 * - One of the link's four *shuttles*, which belong to whoever has read them last. Writing to
 * memory that the other core has read costs as much as reading what it has written, since each
 * cache line must first be taken from it. With shuttles, ranks that swap payloads write only to
 * their own caches.
 * - The writer's own array, if that is in shared memory: a *loan*. The writer's call lasts until
 *   the loan is back. If the call fails first it revokes the loan, by a flag in the record, before
 *   its program can change the array. The reader looks at that flag after it has read.
 *
 * An end with nothing to do raises its flag, looks once more, and sleeps on a socket, its *bell*.
 * The other end publishes its count, looks at the flag, and rings only if that is up. While both
 * ends are busy, no system call is made.
 *
 * The peer can write anywhere in the segment at any time. So each number is copied out of it once,
 * and checked before it is used as a size or a place.
 */

#include "link_methods.h"

#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "_slots.h"

enum {
    LINE = 64,
    BODY_ALIGNMENT = 32,
    MAX_INLINE = 16 * 1024,
    MAX_RECORD = LINE + MAX_HEAD + MAX_INLINE,
    CAPACITY = 128 * 1024,
    /* Each link has a fixed allowance, so a peer that stops reading takes nothing from others. */
    SLOTS_PER_LINK = 3,
    LOANS_PER_LINK = 8,
    MOST_MAPPINGS = 32,
    SHUTTLES = 4, /* So that each end can have two chunks under way. */
    /* Each link that uses its shuttles takes up to 2 MiB, so with many links the pool does better.
     */
    MOST_LINKS_WITH_SHUTTLES = 7,
};
/* Where a payload is. From 0 up, it is in that slot of the pool. */
enum {
    A_SLOT = 0,
    INLINE = -1,
    LOAN = -2,
    FIRST_SHUTTLE = -3,
    NO_PLACE = FIRST_SHUTTLE - SHUTTLES
};
static const uint32_t WRAP = 0xFFFFFFFF; /* In place of a head's size. */

typedef struct {
    _Alignas(2 * LINE) _Atomic uint64_t value; /* Processors fetch cache lines in pairs. */
} Word;

typedef struct {
    Word written, read, reader_asleep, writer_asleep;
    Word reader_takes_loans; /* It can map the writer's arrays, and heeds a revocation. */
    char records[CAPACITY];
} Ring;

typedef struct {
    Ring rings[2];
    char shuttles[SHUTTLES][MAX_PAYLOAD];
} Segment;

typedef struct {
    uint32_t head, payload;
    int32_t place;
} Sizes;

typedef struct {             /* The body of a record whose place is LOAN. */
    _Atomic uint64_t offset; /* In the file of the writer's pool. */
    _Atomic uint64_t is_revoked;
} Loan;

typedef struct {
    uint64_t freed_by; /* The reader's count. */
    int32_t slot;
} TakenSlot;

typedef struct {
    uint64_t freed_by;
    const char *head;
    size_t head_size;
    Loan *loan;
} OpenLoan;

typedef struct {
    char *start;
    size_t size;
} Mapping;

typedef struct {
    PythonLink base;
    Py_buffer memory, their_pool;
    /* Ever longer mappings of the file of `their_pool`, for loans. Python may have views of all. */
    Mapping mappings[MOST_MAPPINGS];
    size_t mapping_count;
    Slots *pool;
    int bell;
    Segment *segment;
    Ring *out, *in;

    uint64_t written, limit; /* The limit is how far the ring was free when we last looked. */
    TakenSlot slots[SLOTS_PER_LINK];
    OpenLoan loans[LOANS_PER_LINK];
    int32_t shuttles[SHUTTLES];
    size_t slot_count, loan_count, shuttle_count;
    bool is_lending;

    uint64_t read, next; /* `next` is what `read` becomes on release. */
    int32_t place;       /* Of the payload that `peek` has found. */
    Loan *loan;          /* Its loan, if it is one. */
} Rings;

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

static size_t body_offset(size_t head) { return round_up(sizeof(Sizes) + head, BODY_ALIGNMENT); }

static size_t record_size(Sizes sizes) {
    size_t body = sizes.place == INLINE ? sizes.payload : sizes.place == LOAN ? sizeof(Loan) : 0;
    return round_up(body_offset(sizes.head) + body, LINE);
}

static char *shuttle(Rings *self, int32_t place) {
    return self->segment->shuttles[FIRST_SHUTTLE - place];
}

/* Both ends store and then load. Without a fence in between, each could miss the other's store and
 * sleep for ever. The accesses are sequentially consistent, which makes that fence. */
static void publish(Rings *self, Word *count, uint64_t value, Word *asleep) {
    atomic_store(&count->value, value);
    if (!atomic_load(&asleep->value)) return;
    atomic_store(&asleep->value, 0);
    /* A full bell is ringing already, and a dead peer is for the reader to find. */
    (void)!send(self->bell, "!", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

/* Writing */

static void reclaim(Rings *self, uint64_t read) {
    while (self->slot_count && self->slots[0].freed_by <= read) {
        drop_slot(self->pool, self->slots[0].slot);
        memmove(self->slots, self->slots + 1, --self->slot_count * sizeof(TakenSlot));
    }
    while (self->loan_count && self->loans[0].freed_by <= read) {
        memmove(self->loans, self->loans + 1, --self->loan_count * sizeof(OpenLoan));
    }
    self->base.link.has_backlog = self->loan_count;
}

static void catch_up(Link *link) {
    Rings *self = (Rings *)link;
    uint64_t read = atomic_load(&self->out->read.value);
    self->limit = read + CAPACITY;
    self->is_lending = atomic_load(&self->out->reader_takes_loans.value);
    reclaim(self, read);
}

static int32_t choose_place(const Rings *self, const Frame *frame) {
    const Slots *pool = self->pool;
    if (frame->payload_size <= MAX_INLINE) return INLINE;
    if (frame->may_lend && self->is_lending && self->loan_count < LOANS_PER_LINK &&
        offset_in_file(pool, frame)) {
        return LOAN;
    }
    bool is_for_one =
        frame->payload_id ? pool->links == 1 : pool->links <= MOST_LINKS_WITH_SHUTTLES;
    if (self->shuttle_count && is_for_one) return self->shuttles[self->shuttle_count - 1];
    return self->slot_count < SLOTS_PER_LINK && pool->free_count ? A_SLOT : NO_PLACE;
}

static Sizes sizes_for(const Rings *self, const Frame *frame) {
    return (Sizes){(uint32_t)frame->head_size, (uint32_t)frame->payload_size,
                   choose_place(self, frame)};
}

/* How much of the end of the ring a record of that size must skip. */
static size_t skip_for(const Rings *self, size_t size) {
    size_t rest = CAPACITY - self->written % CAPACITY;
    return size > rest ? rest : 0;
}

static bool fits(const Rings *self, Sizes sizes) {
    size_t size = record_size(sizes);
    return sizes.place != NO_PLACE && self->written + skip_for(self, size) + size <= self->limit;
}

static bool has_room(Link *link, const Frame *frame) {
    Rings *self = (Rings *)link;
    /* The reader's count is in a cache line of the other core's, so a small frame leaves it be. */
    if (frame->payload_size <= MAX_INLINE && fits(self, sizes_for(self, frame))) return true;
    catch_up(link);
    return fits(self, sizes_for(self, frame));
}

static void write_record(Link *link, const Frame *frame) {
    Rings *self = (Rings *)link;
    Sizes sizes = sizes_for(self, frame);
    size_t size = record_size(sizes), skip = skip_for(self, size);
    char *start = self->out->records + self->written % CAPACITY;
    if (skip) {
        memcpy(start, &(Sizes){.head = WRAP}, sizeof sizes);
        start = self->out->records;
    }
    self->written += skip + size;
    char *head = start + sizeof sizes, *body = start + body_offset(sizes.head);
    if (sizes.place == INLINE) {
        memcpy(body, frame->payload, sizes.payload);
    } else if (sizes.place == LOAN) {
        Loan *loan = (Loan *)body;
        atomic_store_explicit(&loan->offset, offset_in_file(self->pool, frame),
                              memory_order_relaxed);
        atomic_store_explicit(&loan->is_revoked, false, memory_order_relaxed);
        self->loans[self->loan_count++] = (OpenLoan){self->written, head, sizes.head, loan};
        link->has_backlog = true;
    } else if (sizes.place == A_SLOT) {
        sizes.place = put_in_slot(self->pool, frame);
        self->slots[self->slot_count++] = (TakenSlot){self->written, sizes.place};
    } else {
        self->shuttle_count--;
        memcpy(shuttle(self, sizes.place), frame->payload, sizes.payload);
    }
    memcpy(start, &sizes, sizeof sizes);
    memcpy(head, frame->head, sizes.head);
    publish(self, &self->out->written, self->written, &self->out->reader_asleep);
}

static bool has_head(OpenLoan open, const char *head, size_t size) {
    return open.head_size == size && !memcmp(open.head, head, size);
}

/* Those of frames with this head, or all if it is NULL. */
static void revoke_loans(Rings *self, const char *head, size_t head_size) {
    size_t kept = 0;
    for (size_t i = 0; i < self->loan_count; i++) {
        OpenLoan open = self->loans[i];
        if (head == NULL || has_head(open, head, head_size)) {
            atomic_store(&open.loan->is_revoked, true);
        } else {
            self->loans[kept++] = open;
        }
    }
    atomic_thread_fence(memory_order_seq_cst); /* The program's writes to the array come after. */
    self->loan_count = kept;
    self->base.link.has_backlog = kept;
}

/* Reading */

static bool holds_shuttle(const Rings *self, int32_t place) {
    for (size_t i = 0; i < self->shuttle_count; i++) {
        if (self->shuttles[i] == place) return true;
    }
    return false;
}

static bool fail(Rings *self, int error) {
    self->base.link.receive_error = error;
    return false;
}

/* Find a payload in the file of the peer's pool. Its descriptor is long closed, but the kernel can
 * make a longer copy of a shared mapping. */
static bool find_loan(Rings *self, uint64_t offset, size_t size) {
    uint64_t file_size = atomic_load((_Atomic uint64_t *)self->their_pool.buf);
    if (offset > file_size || size > file_size - offset) return fail(self, LINK_CORRUPT);
    Mapping longest = self->mapping_count ? self->mappings[self->mapping_count - 1] : (Mapping){0};
    if (longest.start == NULL || offset + size > longest.size) {
        if (self->mapping_count == MOST_MAPPINGS) return fail(self, LINK_CORRUPT);
        longest.size = offset + size > file_size / 2 ? file_size : 2 * (offset + size) + 1;
        longest.start = mremap(self->their_pool.buf, 0, longest.size, MREMAP_MAYMOVE);
        if (longest.start == MAP_FAILED) return fail(self, errno);
        self->mappings[self->mapping_count++] = longest;
    }
    self->base.link.frame.payload = longest.start + offset;
    return true;
}

static bool find_payload(Rings *self, Sizes sizes, char *body) {
    const char **payload = &self->base.link.frame.payload;
    self->loan = NULL;
    if (sizes.place == INLINE) {
        *payload = body;
    } else if (sizes.place == LOAN) {
        self->loan = (Loan *)body;
        return find_loan(self, atomic_load(&self->loan->offset), sizes.payload);
    } else if (sizes.place >= 0) {
        if (sizes.place >= (self->their_pool.len - FIRST_SLOT) / MAX_PAYLOAD)
            return fail(self, LINK_CORRUPT);
        *payload = (char *)self->their_pool.buf + FIRST_SLOT + (size_t)sizes.place * MAX_PAYLOAD;
    } else {
        *payload = shuttle(self, sizes.place);
    }
    return true;
}

static bool peek(Link *link) {
    Rings *self = (Rings *)link;
    if (self->next != self->read) return true;
    uint64_t read = self->read, written = atomic_load(&self->in->written.value);
    if (written == read) return false;
    char *start = self->in->records + read % CAPACITY;
    if (written - read > LINE) __builtin_prefetch(start + LINE); /* So that both come at once. */
    Sizes sizes = *(const volatile Sizes *)start;
    if (sizes.head == WRAP) {
        read += CAPACITY - read % CAPACITY;
        start = self->in->records;
        sizes = *(const volatile Sizes *)start;
    }
    bool has_place = sizes.place > NO_PLACE && !holds_shuttle(self, sizes.place);
    if (sizes.head > MAX_HEAD || sizes.payload > MAX_PAYLOAD || !has_place)
        return fail(self, LINK_CORRUPT);
    size_t size = record_size(sizes);
    if (read + size > written || read % CAPACITY + size > CAPACITY) return fail(self, LINK_CORRUPT);
    if (!find_payload(self, sizes, start + body_offset(sizes.head))) return false;
    link->frame.head = start + sizeof sizes;
    link->frame.head_size = sizes.head;
    link->frame.payload_size = sizes.payload;
    self->place = sizes.place;
    self->next = read + size;
    return true;
}

static bool is_revoked(Link *link) {
    Loan *loan = ((Rings *)link)->loan;
    if (loan == NULL) return false;
    atomic_thread_fence(memory_order_acquire); /* The reads of the payload come before. */
    return atomic_load(&loan->is_revoked);
}

static void release(Link *link) {
    Rings *self = (Rings *)link;
    if (self->place <= FIRST_SHUTTLE) self->shuttles[self->shuttle_count++] = self->place;
    self->read = self->next;
    publish(self, &self->in->read, self->read, &self->in->writer_asleep);
}

static const LinkOperations operations = {
    has_room, write_record, catch_up, peek, is_revoked, release,
};

/* The class and the module */

static uint64_t identify(Link *link, PyObject *payload, const Frame *frame) {
    return frame->payload_size > MAX_INLINE ? identify_view(((Rings *)link)->pool, payload) : 0;
}

static void free_memory(Link *link) {
    Rings *self = (Rings *)link;
    while (self->mapping_count) {
        Mapping mapping = self->mappings[--self->mapping_count];
        munmap(mapping.start, mapping.size);
    }
    PyBuffer_Release(&self->memory);
    PyBuffer_Release(&self->their_pool);
    Py_CLEAR(self->pool);
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Rings *self = (Rings *)PyType_GenericAlloc(type, 0);
    PyObject *pool;
    int side;
    if (self == NULL) return NULL;
    if (PyArg_ParseTuple(args, "w*pO!y*i", &self->memory, &side, slots_type, &pool,
                         &self->their_pool, &self->bell)) {
        bool is_aligned = (uintptr_t)self->memory.buf % _Alignof(Segment) == 0;
        if (self->memory.len != sizeof(Segment) || !is_aligned || self->their_pool.len < FIRST_SLOT)
            PyErr_SetString(PyExc_ValueError, "the memory is not a whole segment and a pool");
    }
    if (PyErr_Occurred()) {
        Py_DECREF(self);
        return NULL;
    }
    self->base.link.operations = &operations;
    self->pool = (Slots *)Py_NewRef(pool);
    self->segment = self->memory.buf;
    self->out = &self->segment->rings[side];
    self->in = &self->segment->rings[!side];
    self->limit = CAPACITY;
    for (int i = side; i < SHUTTLES; i += 2)
        self->shuttles[self->shuttle_count++] = FIRST_SHUTTLE - i;
    return (PyObject *)self;
}

static PyObject *writable(Rings *self, PyObject *Py_UNUSED(none)) {
    if (!check_open(&self->base.link)) return NULL;
    catch_up(&self->base.link);
    /* Twice the largest record, since it may have to skip the end of the ring. */
    bool has_space = self->written + 2 * MAX_RECORD <= self->limit;
    return PyBool_FromLong(has_space && self->slot_count < SLOTS_PER_LINK);
}

static PyObject *ask_for_room(Rings *self, PyObject *Py_UNUSED(none)) {
    if (!check_open(&self->base.link)) return NULL;
    atomic_store(&self->out->writer_asleep.value, 1);
    return writable(self, NULL);
}

static PyObject *ask_for_data(Rings *self, PyObject *Py_UNUSED(none)) {
    if (!check_open(&self->base.link)) return NULL;
    atomic_store(&self->in->reader_asleep.value, 1);
    return PyBool_FromLong(atomic_load(&self->in->written.value) != self->read);
}

static PyObject *take_loans(Rings *self, PyObject *Py_UNUSED(none)) {
    if (!check_open(&self->base.link)) return NULL;
    atomic_store(&self->in->reader_takes_loans.value, 1);
    return Py_NewRef(Py_None);
}

static PyObject *has_lent(Rings *self, PyObject *head) {
    char *bytes;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(head, &bytes, &size) < 0) return NULL;
    bool found = false;
    for (size_t i = 0; i < self->loan_count; i++)
        found |= has_head(self->loans[i], bytes, (size_t)size);
    return PyBool_FromLong(found);
}

static PyObject *revoke_by_head(Rings *self, PyObject *head) {
    char *bytes;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(head, &bytes, &size) < 0) return NULL;
    revoke_loans(self, bytes, (size_t)size);
    return Py_NewRef(Py_None);
}

static PyObject *close_rings(Rings *self, PyObject *peer_closed) {
    if (!check_open(&self->base.link)) return NULL;
    reclaim(self, peer_closed == Py_True ? self->written : atomic_load(&self->out->read.value));
    revoke_loans(self, NULL, 0);
    close_link(&self->base);
    return PyLong_FromSize_t(self->slot_count);
}

static PyMethodDef methods[] = {
    LINK_METHODS,
    {"writable", (PyCFunction)writable, METH_NOARGS},
    {"ask_for_room", (PyCFunction)ask_for_room, METH_NOARGS},
    {"ask_for_data", (PyCFunction)ask_for_data, METH_NOARGS},
    {"take_loans", (PyCFunction)take_loans, METH_NOARGS},
    {"has_lent", (PyCFunction)has_lent, METH_O},
    {"revoke", (PyCFunction)revoke_by_head, METH_O},
    {"close", (PyCFunction)close_rings, METH_O},
    {0},
};
static PyType_Slot parts[] = {LINK_SLOTS, {Py_tp_new, create}, {Py_tp_methods, methods}, {0}};
static PyType_Spec spec = {"nexus_transports.shm._rings.Rings", sizeof(Rings), .slots = parts};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_rings", .m_size = -1};

PyMODINIT_FUNC PyInit__rings(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module == NULL) return NULL;
    PyObject *type = PyType_FromSpec(&spec);
    slots_type = type ? (PyTypeObject *)PyType_FromSpec(&slots_spec) : NULL;
    if (slots_type == NULL || PyModule_AddType(module, slots_type) < 0 ||
        PyModule_AddType(module, (PyTypeObject *)type) < 0 ||
        PyModule_AddIntConstant(module, "SEGMENT_SIZE", sizeof(Segment)) < 0 ||
        PyModule_AddIntMacro(module, SLOTS_PER_LINK) < 0 ||
        PyModule_AddIntMacro(module, FIRST_SLOT) < 0) {
        Py_CLEAR(module);
    }
    Py_XDECREF(type);
    return module;
}
