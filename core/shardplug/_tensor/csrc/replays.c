/* `call_key` and `replay` of replays.py, which says what they mean and stands in where this is not
 * built. They are all that a repeated call runs, and in Python they cost more than a small op. */

#define Py_LIMITED_API 0x030b0000
#include <Python.h>

/* Set once by `configure`, in this order. */
static PyObject *sharded, *tensor, *parameter;
static PyObject *dtype_of, *shape_of, *kind_of, *strides_of, *is_contiguous;
static PyObject *dispatching, *has_modes, *tracking;
static PyObject *dispatch_off, *dispatch_on, *learnt, *rare_key, *failed_call;
static descrgetfunc read_attribute;
static PyObject *s_class, *s_layout, *s_local_shape, *s_start, *s_stop, *s_step;

/* The fields of `Direct`, and of `_Learnt`. */
enum { OP, FIXED, LAYOUT, VERIFY, FINISH, WHEN_TRACKING };
enum { RUNNERS, NUMBERS };

#define CALL(...) PyObject_CallFunctionObjArgs(__VA_ARGS__, NULL)

/* A key in the making. It is flat, as every tuple costs an allocation. Functions that add to it
 * return nonzero, with an error set, if they fail. */
enum { ROOM = 64 };
typedef struct {
    PyObject *items[ROOM];
    int count;
} Key;

/* Moves the items to a new tuple, or drops them. */
static PyObject *emptied(Key *key, int failed) {
    PyObject *tuple = failed ? NULL : PyTuple_New(key->count);
    for (int i = 0; i < key->count; i++) {
        if (tuple) PyTuple_SetItem(tuple, i, key->items[i]);
        else Py_DECREF(key->items[i]);
    }
    key->count = 0;
    return tuple;
}

/* Adds a new reference, or passes on the failure to make it. A full key becomes its first item. */
static int take(Key *key, PyObject *item) {
    if (!item) return 1;
    key->items[key->count++] = item;
    return key->count == ROOM && take(key, emptied(key, 0));
}

static int add(Key *key, PyObject *item) { return take(key, Py_NewRef(item)); }

static int add_value(Key *key, PyObject *value, int numbers);

static int take_value(Key *key, PyObject *value, int numbers) {
    int failed = !value || add_value(key, value, numbers);
    Py_XDECREF(value);
    return failed;
}

/* Adds the items of a list or tuple, and a mark that no value gives. */
static int add_items(Key *key, PyObject *values, int numbers) {
    if (Py_EnterRecursiveCall(" in a call's arguments")) return 1;
    int is_list = PyList_CheckExact(values), failed = 0;
    for (Py_ssize_t i = 0; !failed && i < Py_SIZE(values); i++) {
        PyObject *value = is_list ? PyList_GetItem(values, i) : PyTuple_GetItem(values, i);
        failed = take_value(key, Py_NewRef(value), numbers);
    }
    Py_LeaveRecursiveCall();
    return failed || add(key, Py_NotImplemented);
}

static int add_value(Key *key, PyObject *value, int numbers) {
    PyObject *kind = (PyObject *)Py_TYPE(value);
    if (kind == sharded)
        return take(key, PyObject_GetAttr(value, s_layout)) ||
               take(key, read_attribute(dtype_of, value, kind));
    if (value == Py_None || value == Py_Ellipsis || PyUnicode_CheckExact(value) ||
        (numbers && PyLong_CheckExact(value)))
        return add(key, value);
    if (PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyBool_Check(value))
        return add(key, kind) || ((numbers || PyBool_Check(value)) && add(key, value));
    if (PyTuple_CheckExact(value) || PyList_CheckExact(value))
        return add(key, kind) || add_items(key, value, numbers);
    if (PySlice_Check(value))
        return add(key, kind) || take_value(key, PyObject_GetAttr(value, s_start), 1) ||
               take_value(key, PyObject_GetAttr(value, s_stop), 1) ||
               take_value(key, PyObject_GetAttr(value, s_step), 1);
    if (kind == tensor || kind == parameter) {
        PyObject *strides = CALL(strides_of, value);
        if (strides)
            return take(key, strides) || take(key, read_attribute(shape_of, value, kind)) ||
                   take(key, read_attribute(dtype_of, value, kind)) ||
                   take(key, read_attribute(kind_of, value, kind));
        PyErr_Clear(); /* some sparse tensors have no strides */
    }
    return take(key, CALL(rare_key, value));
}

static PyObject *key_of(PyObject *args, PyObject *kwargs, PyObject *numbers) {
    Key key;
    key.count = 0;
    PyObject *name, *value;
    int failed = add_items(&key, args, numbers == Py_True);
    for (Py_ssize_t at = 0; !failed && PyDict_Next(kwargs, &at, &name, &value);)
        failed = add(&key, name) || take_value(&key, Py_NewRef(value), numbers == Py_True);
    return emptied(&key, failed);
}

/* Whether a new reference is to True. -1 passes on the failure to make it. */
static int holds(PyObject *answer) {
    int result = answer ? answer == Py_True : -1;
    Py_XDECREF(answer);
    return result;
}

static PyObject *call_fixed(PyObject *op, PyObject *first, PyObject *fixed) {
    PyObject *args = PyTuple_New(1 + Py_SIZE(fixed));
    if (!args) return NULL;
    for (Py_ssize_t i = 0; i <= Py_SIZE(fixed); i++)
        PyTuple_SetItem(args, i, Py_NewRef(i ? PyTuple_GetItem(fixed, i - 1) : first));
    PyObject *out = PyObject_Call(op, args, NULL);
    Py_DECREF(args);
    return out;
}

/* Whether a result is contiguous and has the layout's local shape. -1 passes on a failure. */
static int fits(PyObject *out, PyObject *layout) {
    int result = holds(CALL(is_contiguous, out));
    if (result <= 0) return result;
    PyObject *shape = read_attribute(shape_of, out, tensor);
    PyObject *wanted = shape ? PyObject_GetAttr(layout, s_local_shape) : NULL;
    result = wanted ? PyObject_RichCompareBool(shape, wanted, Py_EQ) : -1;
    Py_XDECREF(shape);
    Py_XDECREF(wanted);
    return result;
}

static PyObject *run_direct(PyObject *direct, PyObject *args, PyObject *kwargs) {
    PyObject *other = PyTuple_GetItem(direct, WHEN_TRACKING);
    int tracked = other == Py_None ? 0 : holds(PyObject_CallNoArgs(tracking));
    if (tracked) return tracked < 0 ? NULL : CALL(other, args, kwargs);

    PyObject *op = PyTuple_GetItem(direct, OP), *fixed = PyTuple_GetItem(direct, FIXED);
    PyObject *out = fixed == Py_None ? PyObject_Call(op, args, PyDict_Size(kwargs) ? kwargs : NULL)
                                     : call_fixed(op, PyTuple_GetItem(args, 0), fixed);
    if (!out) return NULL;
    PyObject *layout = PyTuple_GetItem(direct, LAYOUT), *result = NULL;
    int ready = layout != Py_None && (PyObject *)Py_TYPE(out) == tensor;
    if (ready && PyTuple_GetItem(direct, VERIFY) == Py_True) ready = fits(out, layout);
    if (!ready)
        result = CALL(PyTuple_GetItem(direct, FINISH), out, args, kwargs);
    else if (ready > 0 && !PyObject_SetAttr(out, s_class, sharded) &&
             !PyObject_SetAttr(out, s_layout, layout))
        result = Py_NewRef(out);
    Py_DECREF(out);
    return result;
}

static PyObject *look_up_and_run(PyObject *known, PyObject *args, PyObject *kwargs) {
    PyObject *key = key_of(args, kwargs, PyTuple_GetItem(known, NUMBERS));
    if (!key) return NULL;
    PyObject *run = Py_XNewRef(PyDict_GetItemWithError(PyTuple_GetItem(known, RUNNERS), key));
    Py_DECREF(key);
    if (run && PyList_CheckExact(run)) { /* a Watcher, the Runner, and a count of ops to skip */
        PyObject *entry = run, *skip = PyList_GetItem(entry, 2);
        long left = PyLong_AsLong(PyList_GetItem(skip, 0));
        int failed = left > 0 ? PyList_SetItem(skip, 0, PyLong_FromLong(left - 1))
                              : holds(CALL(PyList_GetItem(entry, 0), args, kwargs)) < 0;
        run = failed ? NULL : Py_NewRef(PyList_GetItem(entry, 1));
        Py_DECREF(entry);
    }
    PyObject *result;
    if (!run || run == Py_None) result = PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);
    else result = PyTuple_Check(run) ? run_direct(run, args, kwargs) : CALL(run, args, kwargs);
    Py_XDECREF(run);
    return result;
}

static PyObject *run_as_local(PyObject *known, PyObject *args, PyObject *kwargs) {
    if (holds(PyObject_CallNoArgs(dispatch_off)) < 0) return NULL;
    PyObject *result = look_up_and_run(known, args, kwargs), *kind, *error, *trace;
    PyErr_Fetch(&kind, &error, &trace);
    holds(PyObject_CallNoArgs(dispatch_on)); /* it only restores a flag */
    if (kind && PyErr_GivenExceptionMatches(kind, PyExc_Exception)) {
        PyErr_NormalizeException(&kind, &error, &trace);
        holds(CALL(failed_call, error, args, kwargs));
    }
    PyErr_Restore(kind, error, trace);
    return result;
}

static int is_call(PyObject *const *given, Py_ssize_t count, int at) {
    if (count == 3 && sharded && PyTuple_Check(given[at]) && PyDict_Check(given[at + 1])) return 1;
    PyErr_SetString(PyExc_TypeError, "a call's arguments are a tuple and a dict");
    return 0;
}

/* Takes (args, kwargs, numbers). */
static PyObject *call_key(PyObject *Py_UNUSED(module), PyObject *const *given, Py_ssize_t count) {
    return is_call(given, count, 0) ? key_of(given[0], given[1], given[2]) : NULL;
}

/* Takes (func, args, kwargs). */
static PyObject *replay(PyObject *Py_UNUSED(module), PyObject *const *given, Py_ssize_t count) {
    if (!is_call(given, count, 1)) return NULL;
    PyObject *known = Py_XNewRef(PyDict_GetItemWithError(learnt, given[0])), *result;
    if (known && holds(PyObject_CallNoArgs(dispatching)) > 0 &&
        holds(PyObject_CallNoArgs(has_modes)) == 0)
        result = run_as_local(known, given[1], given[2]);
    else
        result = PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);
    Py_XDECREF(known);
    return result;
}

static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_UnpackTuple(args, "configure", 16, 16, &sharded, &tensor, &parameter, &dtype_of,
                           &shape_of, &kind_of, &strides_of, &is_contiguous, &dispatching,
                           &has_modes, &tracking, &dispatch_off, &dispatch_on, &learnt, &rare_key,
                           &failed_call))
        return NULL;
    Py_INCREF(args); /* keeps them for the life of the process */
    read_attribute = (descrgetfunc)PyType_GetSlot(Py_TYPE(dtype_of), Py_tp_descr_get);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"call_key", (PyCFunction)(void (*)(void))call_key, METH_FASTCALL, NULL},
    {"replay", (PyCFunction)(void (*)(void))replay, METH_FASTCALL, NULL},
    {"configure", configure, METH_VARARGS, NULL},
    {0},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1,
                                    .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject **names[] = {&s_class, &s_layout, &s_local_shape, &s_start, &s_stop, &s_step};
    const char *texts[] = {"__class__", "_layout", "local_shape", "start", "stop", "step"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (!(*names[i] = PyUnicode_InternFromString(texts[i]))) return NULL;
    return PyModule_Create(&module);
}
