/* The Python binding; _native.pyi describes it. Tensors come as addresses, so torch is not linked. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <string.h>
#include <sys/mman.h>

#include "channel.h"

typedef struct {
    PyObject_HEAD
    Channel channel;
    bool spent;                /* closed, or out of step with its peers */
    _Atomic(PyObject *) watch; /* borrowed from the running collective; null when there is none */
    PyObject *native_watch;    /* borrowed from the transport, for `native_all_reduce` */
    const char *refusal;       /* why that last refused to run, if it did */
    PyObject *error[3];        /* or the exception that ended its wait */
} Endpoint;

static bool keep_waiting(Channel *channel, double waited) {
    Endpoint *self = (Endpoint *)((char *)channel - offsetof(Endpoint, channel));
    PyGILState_STATE state = PyGILState_Ensure();
    if (PyErr_CheckSignals() == 0) Py_XDECREF(PyObject_CallFunction(self->watch, "d", waited));
    bool go_on = !PyErr_Occurred();
    if (!go_on) PyErr_Fetch(&self->error[0], &self->error[1], &self->error[2]);
    PyGILState_Release(state);
    return go_on;
}

static bool valid_shape(int size, Py_ssize_t capacity) {
    if (size >= 2 && size <= MAX_RANKS && capacity >= size * LINE && capacity % LINE == 0 &&
        capacity <= 1 << 22)
        return true;
    PyErr_Format(PyExc_ValueError, "cannot serve %d ranks with slots of %zd bytes", size, capacity);
    return false;
}

static PyObject *endpoint_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    int fd, rank, size;
    Py_ssize_t capacity;
    double spin;
    if (!PyArg_ParseTuple(args, "iiind", &fd, &rank, &size, &capacity, &spin)) return NULL;
    if (!valid_shape(size, capacity)) return NULL;
    if (rank < 0 || rank >= size) return PyErr_Format(PyExc_ValueError, "no rank %d", rank);
    Endpoint *self = (Endpoint *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    void *board = mmap(NULL, mapping_size(size, (size_t)capacity), PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_POPULATE, fd, 0);
    if (board == MAP_FAILED) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_DECREF(self);
        return NULL;
    }
    self->channel = (Channel){.board = board, .capacity = (size_t)capacity, .rank = rank,
                              .size = size, .max_spin_ns = (int64_t)(spin * 1e9),
                              .keep_waiting = keep_waiting};
    return (PyObject *)self;
}

static void unmap(Channel *c) {
    if (c->board) munmap(c->board, mapping_size(c->size, c->capacity));
    c->board = NULL;
}

static void endpoint_dealloc(Endpoint *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    unmap(&self->channel);
    for (int i = 0; i < 3; i++) Py_XDECREF(self->error[i]);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *endpoint_close(Endpoint *self, PyObject *Py_UNUSED(args)) {
    self->spent = true;
    /* A running collective still needs the mapping, which then goes with this object. */
    if (!self->watch) unmap(&self->channel);
    Py_RETURN_NONE;
}

static PyObject *refuse(const char *why) {
    PyErr_Format(PyExc_RuntimeError, "the shared-memory transport %s", why);
    return NULL;
}

/* Takes the channel for one collective, or says why it cannot. It needs no GIL. */
static const char *claim(Endpoint *self, PyObject *watch) {
    PyObject *idle = NULL;
    if (!atomic_compare_exchange_strong(&self->watch, &idle, watch))
        return "is in use by another thread or a signal handler";
    if (!self->spent) return NULL;
    self->watch = NULL;
    return "is closed or has failed";
}

static bool release(Endpoint *self, Status status) {
    if (status != DONE) self->spent = true;
    if (status == ABANDONED) abandon(&self->channel, "");
    self->watch = NULL;
    return status == DONE;
}

/* After a collective that failed: its exception, or False if the ranks entered different ones. */
static PyObject *endpoint_failure(Endpoint *self, PyObject *Py_UNUSED(args)) {
    if (!self->error[0]) return self->refusal ? refuse(self->refusal) : Py_NewRef(Py_False);
    PyErr_Restore(self->error[0], self->error[1], self->error[2]);
    memset(self->error, 0, sizeof self->error);
    return NULL;
}

static int native_all_reduce(Endpoint *self, int64_t code, char *data, size_t size) {
    if ((self->refusal = claim(self, self->native_watch))) return 1;
    const Sum *sum = &SUMS[code >> 8 & 0xff];
    return !release(self, all_reduce(&self->channel, (uint32_t)code, sum, data, size));
}

static PyObject *endpoint_native_all_reduce(Endpoint *self, PyObject *watch) {
    self->native_watch = watch;
    return Py_BuildValue("nn", (Py_ssize_t)native_all_reduce, (Py_ssize_t)self);
}

/* Reads one element count for each rank, as bytes. They must add up to `total`. */
static bool read_sizes(PyObject *counts, int ranks, size_t width, size_t total, size_t *sizes) {
    bool fits = PySequence_Size(counts) == ranks;
    size_t left = total;
    for (int rank = 0; fits && rank < ranks; rank++) {
        PyObject *item = PySequence_GetItem(counts, rank);
        Py_ssize_t count = item ? PyNumber_AsSsize_t(item, PyExc_OverflowError) : -1;
        Py_XDECREF(item);
        fits = count >= 0 && (size_t)count <= left / width;
        if (fits) left -= sizes[rank] = (size_t)count * width;
    }
    if (fits && left == 0) return true;
    if (!PyErr_Occurred())
        PyErr_Format(PyExc_ValueError, "the sizes %R do not split %zu elements over %d ranks",
                     counts, total / width, ranks);
    return false;
}

/* The arguments are: watch, code, then the address and bytes of the output, those of the input, the
 * sizes, and the output's sizes, as far as `kind` has them. */
static PyObject *run(Endpoint *self, Kind kind, PyObject *const *args, Py_ssize_t n_args) {
    Channel *c = &self->channel;
    if (n_args != (kind == ALL_REDUCE ? 4 : kind == ALL_TO_ALL ? 8 : 7))
        return PyErr_Format(PyExc_TypeError, "wrong number of arguments: %zd", n_args);
    uint32_t code = (uint32_t)PyLong_AsUnsignedLong(args[1]);
    char *out = PyLong_AsVoidPtr(args[2]);
    size_t out_size = PyLong_AsSize_t(args[3]), sizes[2 * MAX_RANKS];
    const char *in = kind == ALL_REDUCE ? out : PyLong_AsVoidPtr(args[4]);
    size_t in_size = kind == ALL_REDUCE ? out_size : PyLong_AsSize_t(args[5]);
    if (PyErr_Occurred()) return NULL;

    size_t width = code & 0xff;
    int which = code >> 8 & 0xff;
    if (!width || which >= N_SUMS) return PyErr_Format(PyExc_ValueError, "bad code %u", code);
    if ((out_size && !out) || (in_size && !in))
        return PyErr_Format(PyExc_ValueError, "the tensor has no memory of its own");
    if (kind != ALL_REDUCE) {
        size_t whole = kind == ALL_GATHER ? out_size : in_size;
        size_t part = kind == ALL_GATHER ? in_size : out_size;
        if (!read_sizes(args[6], c->size, width, whole, sizes)) return NULL;
        if (kind == ALL_TO_ALL) {
            if (!read_sizes(args[7], c->size, width, part, sizes + c->size)) return NULL;
        } else if (sizes[c->rank] != part) {
            return PyErr_Format(PyExc_ValueError, "the sizes %R do not give rank %d %zu elements",
                                args[6], c->rank, part / width);
        }
    }

    const char *refusal = claim(self, args[0]);
    if (refusal) return refuse(refusal);
    PyThreadState *thread = PyEval_SaveThread();
    Status status = kind == ALL_REDUCE   ? all_reduce(c, code, &SUMS[which], out, out_size)
                    : kind == ALL_GATHER ? all_gather(c, code, out, in, sizes)
                    : kind == ALL_TO_ALL ? all_to_all(c, code, out, in, sizes)
                                         : reduce_scatter(c, code, &SUMS[which], out, in, sizes);
    PyEval_RestoreThread(thread);
    return release(self, status) ? Py_NewRef(Py_True) : endpoint_failure(self, NULL);
}

#define COLLECTIVE(name, kind)                                                              \
    static PyObject *endpoint_##name(Endpoint *self, PyObject *const *args, Py_ssize_t n) { \
        return run(self, kind, args, n);                                                    \
    }

COLLECTIVE(all_reduce, ALL_REDUCE)
COLLECTIVE(reduce_scatter, REDUCE_SCATTER)
COLLECTIVE(all_gather, ALL_GATHER)
COLLECTIVE(all_to_all, ALL_TO_ALL)

static PyObject *endpoint_entered(Endpoint *self, PyObject *arg) {
    Channel *c = &self->channel;
    long rank = PyLong_AsLong(arg);
    if (PyErr_Occurred()) return NULL;
    if (rank < 0 || rank >= c->size) return PyErr_Format(PyExc_ValueError, "no rank %ld", rank);
    if (!c->board) return refuse("is closed");
    if (!has_arrived(c, (int)rank)) Py_RETURN_NONE;
    const Header *header = header_of(c, (int)rank, c->step);
    int n = sizes_in(c, header->kind);
    PyObject *sizes = PyList_New(n);
    for (int i = 0; sizes && i < n; i++) {
        PyObject *size = PyLong_FromSize_t(header->sizes[i]);
        if (!size || PyList_SetItem(sizes, i, size)) Py_CLEAR(sizes);
    }
    return Py_BuildValue("IIN", header->kind, header->dtype, sizes);
}

static PyObject *endpoint_abandon(Endpoint *self, PyObject *arg) {
    const char *reason = PyUnicode_AsUTF8AndSize(arg, NULL);
    if (!reason) return NULL;
    if (self->channel.board) abandon(&self->channel, reason);
    Py_RETURN_NONE;
}

static PyObject *endpoint_quitter(Endpoint *self, PyObject *Py_UNUSED(args)) {
    Board *board = self->channel.board;
    int quitter = board ? atomic_load(&board->quitter) : 0;
    if (!quitter) Py_RETURN_NONE;
    Py_ssize_t length = (Py_ssize_t)strlen(board->reason);
    return Py_BuildValue("iN", quitter - 1, PyUnicode_DecodeUTF8(board->reason, length, "ignore"));
}

static PyObject *module_mapping_size(PyObject *Py_UNUSED(module), PyObject *args) {
    int size;
    Py_ssize_t capacity;
    if (!PyArg_ParseTuple(args, "in", &size, &capacity) || !valid_shape(size, capacity))
        return NULL;
    return PyLong_FromSize_t(mapping_size(size, (size_t)capacity));
}

#define METHOD(name, flags) {#name, (PyCFunction)(void (*)(void))endpoint_##name, flags, NULL}

static PyMethodDef endpoint_methods[] = {
    METHOD(all_reduce, METH_FASTCALL), METHOD(reduce_scatter, METH_FASTCALL),
    METHOD(all_gather, METH_FASTCALL), METHOD(all_to_all, METH_FASTCALL),
    METHOD(entered, METH_O),           METHOD(abandon, METH_O),
    METHOD(quitter, METH_NOARGS),      METHOD(close, METH_NOARGS),
    METHOD(native_all_reduce, METH_O), METHOD(failure, METH_NOARGS),
    {0},
};

static PyType_Spec endpoint_spec = {
    .name = "shardplug_shm._native.Endpoint",
    .basicsize = sizeof(Endpoint),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, endpoint_new},
                             {Py_tp_dealloc, endpoint_dealloc},
                             {Py_tp_methods, endpoint_methods},
                             {0}},
};

static int module_exec(PyObject *module) {
    PyObject *type = PyType_FromSpec(&endpoint_spec);
    PyObject *sums = type ? PyTuple_New(N_SUMS) : NULL;
    for (int i = 0; sums && i < N_SUMS; i++) {
        PyObject *name = PyUnicode_FromString(SUMS[i].name);
        if (!name || PyTuple_SetItem(sums, i, name)) Py_CLEAR(sums);
    }
    bool failed = !sums || PyModule_AddObjectRef(module, "Endpoint", type) ||
                  PyModule_AddObjectRef(module, "SUMS", sums) ||
                  PyModule_AddIntMacro(module, PROTOCOL) || PyModule_AddIntMacro(module, MAX_RANKS);
    Py_XDECREF(type);
    Py_XDECREF(sums);
    return failed ? -1 : 0;
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "shardplug_shm._native",
    .m_methods = (PyMethodDef[]){{"mapping_size", module_mapping_size, METH_VARARGS, NULL}, {0}},
    .m_slots = (PyModuleDef_Slot[]){{Py_mod_exec, module_exec}, {0}},
};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
