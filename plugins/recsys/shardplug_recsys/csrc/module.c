/* The Python face of the kernels. It takes NumPy arrays, and so does not link torch. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <string.h>

#ifdef __linux__
#include <sys/mman.h>
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* since Linux 6.1 */
#endif
#endif

#include "kernels.h"

/* The buffers that one call has borrowed. After a failure, further steps do nothing. */
typedef struct {
    Py_buffer views[6];
    int count, failed;
} Call;

static void require(Call *call, int holds, const char *rule) {
    if (!call->failed && !holds) {
        PyErr_SetString(PyExc_ValueError, rule);
        call->failed = 1;
    }
}

static PyObject *finish(Call *call, PyObject *result) {
    while (call->count) PyBuffer_Release(&call->views[--call->count]);
    return call->failed ? NULL : Py_XNewRef(result);
}

/* The memory of a contiguous array of float32, or else of int64. Fills in its shape. */
static void *borrow(Call *call, PyObject *array, int floats, int ndim, int64_t *shape) {
    Py_buffer *view = &call->views[call->count];
    int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | PyBUF_WRITABLE;
    if (call->failed || (call->failed = PyObject_GetBuffer(array, view, flags) < 0)) return NULL;
    call->count++;
    int typed = view->itemsize == (floats ? 4 : 8) && strchr(floats ? "f" : "lq", *view->format);
    require(call, typed && view->ndim == ndim, "an array has the wrong dtype or number of dims");
    for (int dim = 0; dim < ndim && !call->failed; dim++) shape[dim] = view->shape[dim];
    return view->buf;
}

static Matrix matrix_of(Call *call, PyObject *array) {
    int64_t shape[2] = {0, 0};
    float *data = borrow(call, array, 1, 2, shape);
    return (Matrix){data, shape[0], shape[1]};
}

/* From (ids, offsets, weights or None). */
static Bags bags_of(Call *call, PyObject *const *arrays) {
    Bags bags = {0};
    int64_t offsets = 0, weights = 0;
    bags.ids = borrow(call, arrays[0], 0, 1, &bags.size);
    bags.offsets = borrow(call, arrays[1], 0, 1, &offsets);
    bags.count = offsets - 1;
    require(call, offsets > 0, "there must be one offset more than there are bags");
    if (arrays[2] != Py_None) {
        bags.weights = borrow(call, arrays[2], 1, 1, &weights);
        require(call, weights == bags.size, "there must be a weight for each id");
    }
    return bags;
}

static void check_offsets(Call *call, Bags bags) {
    require(call, call->failed || offsets_fit(bags), "offsets must rise from 0 to the ids' end");
}

/* What the kernels share: a table, bags of its rows, and a gradient for each bag. */
typedef struct {
    Matrix table;
    Bags bags;
    Matrix grads;
} Operands;

static Operands operands_of(Call *call, PyObject *const *arrays) {
    Operands x;
    x.table = matrix_of(call, arrays[0]);
    x.bags = bags_of(call, arrays + 1);
    x.grads = matrix_of(call, arrays[4]);
    check_offsets(call, x.bags);
    require(call, call->failed || ids_fit(x.bags, x.table.rows), "an id is outside the table");
    require(call, x.grads.rows == x.bags.count, "there must be a gradient for each bag");
    return x;
}

#define WITHOUT_GIL(call, statement)                                                               \
    if (!(call).failed) {                                                                          \
        Py_BEGIN_ALLOW_THREADS statement;                                                          \
        Py_END_ALLOW_THREADS                                                                       \
    }

static PyObject *py_select(PyObject *self, PyObject *args) {
    PyObject *a[6];
    long long start, stop, skip, kept = 0;
    if (!PyArg_ParseTuple(args, "(OOO)(OOO)LLL", a, a + 1, a + 2, a + 3, a + 4, a + 5, &start,
                          &stop, &skip))
        return NULL;
    Call call = {0};
    Bags bags = bags_of(&call, a), out = bags_of(&call, a + 3);
    check_offsets(&call, bags);
    int alike = out.size == bags.size && out.count == bags.count;
    require(&call, alike && (a[2] == Py_None) == (a[5] == Py_None), "out must be like the input");
    WITHOUT_GIL(call, kept = select_ids(bags, out, start, stop, skip))
    finish(&call, NULL);
    return call.failed ? NULL : PyLong_FromLongLong(kept);
}

static PyObject *py_add(PyObject *self, PyObject *args) {
    PyObject *a[5];
    float scale;
    if (!PyArg_ParseTuple(args, "O(OOO)Of", a, a + 1, a + 2, a + 3, a + 4, &scale)) return NULL;
    Call call = {0};
    Operands x = operands_of(&call, a);
    require(&call, x.grads.width == x.table.width, "grads must be as wide as the table");
    WITHOUT_GIL(call, add(x.table, x.bags, x.grads, scale))
    return finish(&call, Py_None);
}

static PyObject *py_adagrad(PyObject *self, PyObject *args) {
    PyObject *a[6];
    int by_row, done = 1;
    long long first;
    float scale, lr, eps;
    if (!PyArg_ParseTuple(args, "O(OOO)OOpLfff", a, a + 1, a + 2, a + 3, a + 4, a + 5, &by_row,
                          &first, &scale, &lr, &eps))
        return NULL;
    Call call = {0};
    Operands x = operands_of(&call, a);
    int64_t shape[2] = {0, x.table.width};
    float *sums = borrow(&call, a[5], 1, by_row ? 1 : 2, shape);
    require(&call, shape[0] == x.table.rows && shape[1] == x.table.width, "sums do not fit");
    require(&call, first >= 0 && first <= x.grads.width - x.table.width, "grads are too narrow");
    WITHOUT_GIL(call, done = adagrad(x.table, x.bags, x.grads, sums, by_row, first, scale, lr, eps))
    return finish(&call, done ? Py_None : PyErr_NoMemory());
}

/* Only advice: where the system declines it, nothing changes. */
static PyObject *py_prefer_huge_pages(PyObject *self, PyObject *array) {
    Call call = {0};
    Py_buffer *view = call.views;
    if (PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS) < 0) return NULL;
    call.count++;
#ifdef __linux__
    uintptr_t page = 1 << 21, start = ((uintptr_t)view->buf + page - 1) & -page;
    uintptr_t stop = ((uintptr_t)view->buf + view->len) & -page;
    if (start < stop && madvise((void *)start, stop - start, MADV_HUGEPAGE) == 0)
        WITHOUT_GIL(call, madvise((void *)start, stop - start, MADV_COLLAPSE))
#endif
    return finish(&call, Py_None);
}

static PyMethodDef functions[] = {
    {"select", py_select, METH_VARARGS, NULL},
    {"add", py_add, METH_VARARGS, NULL},
    {"adagrad", py_adagrad, METH_VARARGS, NULL},
    {"prefer_huge_pages", py_prefer_huge_pages, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = functions};

__attribute__((visibility("default"))) PyObject *PyInit__native(void) {
    return PyModuleDef_Init(&module);
}
