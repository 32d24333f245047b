/* `call_key` and `replay` of replays.py, which says what they mean and stands in where this is not
 * built. They are all that a repeated call runs, and in Python they cost more than a small op. */

#define Py_LIMITED_API 0x030b0000
#include <Python.h>

/* Set once by `configure`, in this order. */
static PyObject *sharded, *tensor, *parameter, *dtype_of, *as_local, *is_tracking, *rare_key;
static PyObject *s_class, *s_dtype, *s_enter, *s_exit, *s_is_contiguous, *s_kind, *s_layout,
    *s_reduce, *s_shape, *s_stride;

/* The fields of `Direct`. */
enum { OP, FIXED, LAYOUT, IF_CONTIGUOUS, FINISH, WHEN_TRACKING };

static PyObject *key_of(PyObject *values, int numbers);

/* Appends a new reference, or passes on the failure to make it. */
static int take(PyObject *key, PyObject *item) {
    int failed = !item || PyList_Append(key, item);
    Py_XDECREF(item);
    return failed;
}

static int add_to_key(PyObject *key, PyObject *value, int numbers) {
    PyObject *kind = (PyObject *)Py_TYPE(value);
    if (kind == sharded)
        return take(key, PyObject_GetAttr(value, s_layout)) ||
               take(key, PyObject_CallFunctionObjArgs(dtype_of, value, NULL));
    if (value == Py_None || value == Py_Ellipsis || PyUnicode_CheckExact(value) ||
        (numbers && PyLong_CheckExact(value)))
        return PyList_Append(key, value);
    if (PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyBool_Check(value))
        return PyList_Append(key, kind) || (numbers && PyList_Append(key, value));
    if (PyTuple_CheckExact(value) || PyList_CheckExact(value))
        return PyList_Append(key, kind) || take(key, key_of(value, numbers));
    if (PySlice_Check(value)) {
        PyObject *reduced = PyObject_CallMethodObjArgs(value, s_reduce, NULL); /* has the fields */
        int failed = !reduced || PyList_Append(key, kind) ||
                     take(key, key_of(PyTuple_GetItem(reduced, 1), 1));
        Py_XDECREF(reduced);
        return failed;
    }
    if (kind == tensor || kind == parameter) {
        PyObject *strides = PyObject_CallMethodObjArgs(value, s_stride, NULL);
        if (strides)
            return take(key, strides) || take(key, PyObject_GetAttr(value, s_shape)) ||
                   take(key, PyObject_GetAttr(value, s_dtype)) ||
                   take(key, PyObject_GetAttr(value, s_kind));
        PyErr_Clear(); /* some sparse tensors have no strides */
    }
    return take(key, PyObject_CallFunctionObjArgs(rare_key, value, NULL));
}

static int add_all(PyObject *key, PyObject *values, int numbers) {
    int is_list = PyList_Check(values), failed = 0;
    if (Py_EnterRecursiveCall(" in a call's arguments")) return 1;
    for (Py_ssize_t i = 0; !failed && i < Py_SIZE(values); i++) {
        PyObject *value = is_list ? PyList_GetItem(values, i) : PyTuple_GetItem(values, i);
        Py_INCREF(value);
        failed = add_to_key(key, value, numbers);
        Py_DECREF(value);
    }
    Py_LeaveRecursiveCall();
    return failed;
}

static PyObject *frozen(PyObject *key, int failed) {
    PyObject *result = failed ? NULL : PyList_AsTuple(key);
    Py_XDECREF(key);
    return result;
}

static PyObject *key_of(PyObject *values, int numbers) {
    PyObject *key = PyList_New(0);
    return frozen(key, !key || add_all(key, values, numbers));
}

/* Takes (args, kwargs, numbers). */
static PyObject *call_key(PyObject *Py_UNUSED(module), PyObject *const *given, Py_ssize_t count) {
    if (count != 3 || !sharded || !PyTuple_Check(given[0]) || !PyDict_Check(given[1]))
        return PyErr_Format(PyExc_TypeError, "expected a tuple, a dict and a bool");
    PyObject *key = PyList_New(0), *name, *value;
    int numbers = given[2] == Py_True, failed = !key || add_all(key, given[0], numbers);
    for (Py_ssize_t at = 0; !failed && PyDict_Next(given[1], &at, &name, &value);)
        failed = PyList_Append(key, (PyObject *)&PyDict_Type) || PyList_Append(key, name) ||
                 add_to_key(key, value, numbers);
    return frozen(key, failed);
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

static PyObject *run_direct(PyObject *direct, PyObject *args, PyObject *kwargs) {
    PyObject *other = PyTuple_GetItem(direct, WHEN_TRACKING);
    int tracking = other == Py_None ? 0 : holds(PyObject_CallNoArgs(is_tracking));
    if (tracking)
        return tracking < 0 ? NULL : PyObject_CallFunctionObjArgs(other, args, kwargs, NULL);

    PyObject *op = PyTuple_GetItem(direct, OP), *fixed = PyTuple_GetItem(direct, FIXED);
    PyObject *out = fixed == Py_None ? PyObject_Call(op, args, kwargs)
                                     : call_fixed(op, PyTuple_GetItem(args, 0), fixed);
    if (!out) return NULL;
    PyObject *layout = PyTuple_GetItem(direct, LAYOUT), *finish = PyTuple_GetItem(direct, FINISH);
    PyObject *result = NULL;
    int ready = layout != Py_None && (PyObject *)Py_TYPE(out) == tensor;
    if (ready && PyTuple_GetItem(direct, IF_CONTIGUOUS) == Py_True)
        ready = holds(PyObject_CallMethodObjArgs(out, s_is_contiguous, NULL));
    if (!ready)
        result = PyObject_CallFunctionObjArgs(finish, out, args, kwargs, NULL);
    else if (ready > 0 && !PyObject_SetAttr(out, s_class, sharded) &&
             !PyObject_SetAttr(out, s_layout, layout))
        result = Py_NewRef(out);
    Py_DECREF(out);
    return result;
}

static PyObject *look_up_and_run(PyObject *const *given) {
    PyObject *key = call_key(NULL, given + 1, 3);
    if (!key) return NULL;
    PyObject *run = Py_XNewRef(PyDict_GetItemWithError(given[0], key)), *result;
    Py_DECREF(key);
    if (!run || run == Py_None)
        result = PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);
    else if (PyTuple_Check(run))
        result = run_direct(run, given[1], given[2]);
    else
        result = PyObject_CallFunctionObjArgs(run, given[1], given[2], NULL);
    Py_XDECREF(run);
    return result;
}

/* Takes (runners, args, kwargs, numbers). */
static PyObject *replay(PyObject *Py_UNUSED(module), PyObject *const *given, Py_ssize_t count) {
    if (count != 4 || !sharded || !PyDict_Check(given[0]))
        return PyErr_Format(PyExc_TypeError, "expected a dict, a tuple, a dict and a bool");
    PyObject *context = PyObject_CallNoArgs(as_local), *result = NULL, *kind, *error, *trace;
    if (context && holds(PyObject_CallMethodObjArgs(context, s_enter, NULL)) >= 0) {
        result = look_up_and_run(given);
        PyErr_Fetch(&kind, &error, &trace);
        holds(PyObject_CallMethodObjArgs(context, s_exit, NULL)); /* it only restores a flag */
        PyErr_Restore(kind, error, trace);
    }
    Py_XDECREF(context);
    return result;
}

static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_UnpackTuple(args, "configure", 7, 7, &sharded, &tensor, &parameter, &dtype_of,
                           &as_local, &is_tracking, &rare_key))
        return NULL;
    Py_INCREF(args); /* keeps them for the life of the process */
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
    const struct {
        PyObject **name;
        const char *text;
    } names[] = {{&s_class, "__class__"},   {&s_dtype, "dtype"},
                 {&s_enter, "__enter__"},   {&s_exit, "__exit__"},
                 {&s_reduce, "__reduce__"}, {&s_is_contiguous, "is_contiguous"},
                 {&s_layout, "_layout"},    {&s_kind, "layout"},
                 {&s_shape, "shape"},       {&s_stride, "stride"}};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (!(*names[i].name = PyUnicode_InternFromString(names[i].text))) return NULL;
    return PyModule_Create(&module);
}
