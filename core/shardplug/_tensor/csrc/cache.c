/* `call_key` and `repeat` of cache.py, which says what they mean and stands in where this is not
 * built. They are all that a repeated call runs, and in Python they cost more than a small op. */

#define Py_LIMITED_API 0x030b0000
#include <Python.h>

/* Set once by `configure`, in this order. */
static PyObject *sharded, *tensor, *parameter;
static PyObject *dtype_of, *shape_of, *kind_of, *strides_of, *is_contiguous;
static PyObject *dispatching, *has_function_modes, *autograd_is_on;
static PyObject *dispatch_off, *dispatch_on, *cache, *repeated, *observers, *is_observed;
static PyObject *value_key, *note_writes, *report;
static descrgetfunc read_attribute;
static PyObject *s_class, *s_layout, *s_local_shape, *s_start, *s_stop, *s_step;
static PyObject *s_run, *s_wrap, *s_op, *s_fixed, *s_must_move, *s_replicated, *s_result, *s_verify;

/* The fields of `_Repeat`. */
enum { RUNNER, WATCHER, SKIP, MAY_WRITE };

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
    return take(key, CALL(value_key, value));
}

static PyObject *key_of(PyObject *owner, PyObject *args, PyObject *kwargs, PyObject *numbers) {
    Key key;
    key.count = 0;
    PyObject *name, *value;
    int failed = add(&key, owner) || add_items(&key, args, numbers == Py_True);
    for (Py_ssize_t at = 0; !failed && PyDict_Next(kwargs, &at, &name, &value);)
        failed = add(&key, name) || take_value(&key, Py_NewRef(value), numbers == Py_True);
    return emptied(&key, failed);
}

/* The truth of a new reference, which it releases. -1 passes on the failure to make it. */
static int holds(PyObject *answer) {
    int result = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return result;
}

/* `Runner._call_op`. */
static PyObject *call_op(PyObject *runner, PyObject *args, PyObject *kwargs) {
    PyObject *op = PyObject_GetAttr(runner, s_op), *out = NULL, *all = NULL;
    PyObject *fixed = op ? PyObject_GetAttr(runner, s_fixed) : NULL;
    if (fixed == Py_None) out = PyObject_Call(op, args, PyDict_Size(kwargs) ? kwargs : NULL);
    else if (fixed && (all = PyTuple_New(1 + Py_SIZE(fixed)))) {
        for (Py_ssize_t i = 0; i <= Py_SIZE(fixed); i++)
            PyTuple_SetItem(all, i, Py_NewRef(PyTuple_GetItem(i ? fixed : args, i ? i - 1 : 0)));
        out = PyObject_Call(op, all, NULL);
    }
    Py_XDECREF(all);
    Py_XDECREF(fixed);
    Py_XDECREF(op);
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

/* `Runner.run`, which is left to Python if an operand has to move. */
static PyObject *run(PyObject *runner, PyObject *args, PyObject *kwargs) {
    int moves = holds(PyObject_GetAttr(runner, s_must_move));
    if (!moves && (moves = holds(PyObject_GetAttr(runner, s_replicated))) > 0)
        moves = holds(PyObject_CallNoArgs(autograd_is_on));
    if (moves < 0) return NULL;
    if (moves) return PyObject_CallMethodObjArgs(runner, s_run, args, kwargs, NULL);

    PyObject *out = call_op(runner, args, kwargs), *result = NULL, *call = NULL;
    PyObject *layout = out ? PyObject_GetAttr(runner, s_result) : NULL;
    int ready = !layout ? -1 : layout != Py_None && (PyObject *)Py_TYPE(out) == tensor;
    int verify = ready > 0 ? holds(PyObject_GetAttr(runner, s_verify)) : 0;
    if (verify) ready = verify < 0 ? -1 : fits(out, layout);
    if (!ready && (call = PyTuple_Pack(2, args, kwargs)))
        result = PyObject_CallMethodObjArgs(runner, s_wrap, out, call, call, NULL);
    else if (ready > 0 && !PyObject_SetAttr(out, s_class, sharded) &&
             !PyObject_SetAttr(out, s_layout, layout))
        result = Py_NewRef(out);
    Py_XDECREF(call);
    Py_XDECREF(layout);
    Py_XDECREF(out);
    return result;
}

/* Calls the watcher of a `_Repeat`, or runs down its countdown. Nonzero passes on a failure. */
static int watch(PyObject *found, PyObject *args, PyObject *kwargs) {
    PyObject *skip = PyTuple_GetItem(found, SKIP);
    if (skip == Py_None) return 0;
    long left = PyLong_AsLong(PyList_GetItem(skip, 0));
    if (left > 0) return PyList_SetItem(skip, 0, PyLong_FromLong(left - 1));
    return holds(CALL(PyTuple_GetItem(found, WATCHER), args, kwargs));
}

static PyObject *look_up_and_run(PyObject *func, PyObject *args, PyObject *kwargs,
                                 PyObject *numbers) {
    PyObject *key = key_of(func, args, kwargs, numbers);
    PyObject *found = key ? Py_XNewRef(PyDict_GetItemWithError(cache, key)) : NULL;
    Py_XDECREF(key);
    if (!found) return PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);
    PyObject *runner = PyTuple_GetItem(found, RUNNER);
    PyObject *result = watch(found, args, kwargs) ? NULL : run(runner, args, kwargs);
    int wrote = result && PyTuple_GetItem(found, MAY_WRITE) == Py_True;
    if (wrote && holds(CALL(note_writes, func, args, kwargs))) Py_CLEAR(result);
    Py_DECREF(found);
    return result;
}

static PyObject *run_as_local(PyObject *func, PyObject *args, PyObject *kwargs, PyObject *numbers) {
    if (holds(PyObject_CallNoArgs(dispatch_off)) < 0) return NULL;
    PyObject *result = look_up_and_run(func, args, kwargs, numbers), *kind, *error, *trace;
    PyErr_Fetch(&kind, &error, &trace);
    holds(PyObject_CallNoArgs(dispatch_on)); /* it only restores a flag */
    if (kind && PyErr_GivenExceptionMatches(kind, PyExc_Exception)) {
        PyErr_NormalizeException(&kind, &error, &trace);
        holds(CALL(report, error, args, kwargs));
    }
    PyErr_Restore(kind, error, trace);
    return result;
}

/* Whether `given` has the wanted length, with a call's arguments in second and third place. */
static int is_call(PyObject *const *given, Py_ssize_t count, Py_ssize_t wanted) {
    if (count == wanted && sharded && PyTuple_Check(given[1]) && PyDict_Check(given[2])) return 1;
    PyErr_SetString(PyExc_TypeError, "a call's arguments are a tuple and a dict");
    return 0;
}

/* Takes (owner, args, kwargs, numbers). */
static PyObject *call_key(PyObject *Py_UNUSED(module), PyObject *const *given, Py_ssize_t count) {
    return is_call(given, count, 4) ? key_of(given[0], given[1], given[2], given[3]) : NULL;
}

/* Takes (func, args, kwargs). */
static PyObject *repeat(PyObject *Py_UNUSED(module), PyObject *const *given, Py_ssize_t count) {
    if (!is_call(given, count, 3)) return NULL;
    PyObject *numbers = PyDict_GetItemWithError(repeated, given[0]); /* a bool, which never dies */
    if (numbers && holds(PyObject_CallNoArgs(dispatching)) > 0 &&
        !holds(PyObject_CallNoArgs(has_function_modes)) &&
        !(Py_SIZE(observers) && holds(PyObject_CallNoArgs(is_observed))))
        return run_as_local(given[0], given[1], given[2], numbers);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);
}

static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_UnpackTuple(args, "configure", 20, 20, &sharded, &tensor, &parameter, &dtype_of,
                           &shape_of, &kind_of, &strides_of, &is_contiguous, &dispatching,
                           &has_function_modes, &autograd_is_on, &dispatch_off, &dispatch_on,
                           &cache, &repeated, &observers, &is_observed, &value_key, &note_writes,
                           &report))
        return NULL;
    Py_INCREF(args); /* keeps them for the life of the process */
    read_attribute = (descrgetfunc)PyType_GetSlot(Py_TYPE(dtype_of), Py_tp_descr_get);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"call_key", (PyCFunction)(void (*)(void))call_key, METH_FASTCALL, NULL},
    {"repeat", (PyCFunction)(void (*)(void))repeat, METH_FASTCALL, NULL},
    {"configure", configure, METH_VARARGS, NULL},
    {0},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1,
                                    .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject **names[] = {&s_class, &s_layout, &s_local_shape, &s_start, &s_stop, &s_step, &s_run,
                          &s_wrap, &s_op, &s_fixed, &s_must_move, &s_replicated, &s_result,
                          &s_verify};
    const char *texts[] = {"__class__", "_layout", "local_shape", "start", "stop", "step", "run",
                           "_wrap", "_op", "_fixed_args", "_must_move", "replicated",
                           "_result_layout", "_verify"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (!(*names[i] = PyUnicode_InternFromString(texts[i]))) return NULL;
    return PyModule_Create(&module);
}
