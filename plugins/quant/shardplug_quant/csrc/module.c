/* Makes product.c the CPU kernel of the op shardplug_quant::product, through torch's stable C
   interface. Compiled graphs then call it without Python, and it is built without torch's headers. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <dlfcn.h>
#include <stdlib.h>

#include "product.h"

/* The multiplications that are worth waking another thread for. */
#define WORK_PER_THREAD 131072
/* What the kernel keeps of a wider row might not fit on a thread's stack. */
#define MAX_WIDTH (1 << 16)

typedef void *Handle;
typedef void (*BoxedKernel)(uint64_t *stack, uint64_t inputs, uint64_t outputs);

/* What is used of libtorch. The functions that return a status give 0 for success. */
#define FUNCTIONS(X)                                                                               \
    X(int32_t, aoti_torch_library_init_impl, const char *, const char *, const char *, uint32_t,   \
      Handle *)                                                                                    \
    X(int32_t, aoti_torch_library_impl, Handle, const char *, BoxedKernel)                         \
    X(int32_t, aoti_torch_get_dim, Handle, int64_t *)                                              \
    X(int32_t, aoti_torch_get_sizes, Handle, int64_t **)                                           \
    X(int32_t, aoti_torch_get_dtype, Handle, int32_t *)                                            \
    X(int32_t, aoti_torch_get_data_ptr, Handle, void **)                                           \
    X(int32_t, aoti_torch_is_contiguous, Handle, bool *)                                           \
    X(int32_t, aoti_torch_empty_strided, int64_t, const int64_t *, const int64_t *, int32_t,       \
      int32_t, int32_t, Handle *)                                                                  \
    X(int32_t, aoti_torch_delete_tensor_object, Handle)                                            \
    X(int32_t, aoti_torch_device_type_cpu, void)                                                   \
    X(int32_t, aoti_torch_dtype_int8, void)                                                        \
    X(int32_t, aoti_torch_dtype_uint8, void)                                                       \
    X(int32_t, aoti_torch_dtype_float32, void)                                                     \
    X(int32_t, aoti_torch_dtype_bfloat16, void)                                                    \
    X(int32_t, torch_parallel_for, int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void *),  \
      void *)                                                                                      \
    X(void, aoti_torch_check, bool, const char *, const char *, uint32_t, const char *)

#define DECLARE(result, name, ...) static result (*name)(__VA_ARGS__);
FUNCTIONS(DECLARE)

static const Kernel *kernel;

typedef struct {
    void *data;
    int64_t *sizes;
    int32_t dtype;
} Matrix;

/* False unless the tensor is a contiguous matrix. */
static bool read_matrix(Handle tensor, Matrix *out) {
    int64_t ndim;
    bool contiguous;
    return !aoti_torch_get_dim(tensor, &ndim) && ndim == 2 &&
           !aoti_torch_is_contiguous(tensor, &contiguous) && contiguous &&
           !aoti_torch_get_sizes(tensor, &out->sizes) && !aoti_torch_get_dtype(tensor, &out->dtype) &&
           !aoti_torch_get_data_ptr(tensor, &out->data);
}

/* False unless the arguments are as the kernel needs them. */
static bool read_arguments(const uint64_t *stack, Product *p) {
    Matrix x, integers, scales;
    if (!read_matrix((Handle)stack[0], &x) || !read_matrix((Handle)stack[1], &integers) ||
        !read_matrix((Handle)stack[2], &scales))
        return false;
    *p = (Product){
        .x = x.data, .tokens = x.sizes[0], .width = x.sizes[1],
        .integers = integers.data, .rows = integers.sizes[0],
        .int4 = integers.dtype == aoti_torch_dtype_uint8(),
        .scales = scales.data, .groups = scales.sizes[1],
        .bfloat16_scales = scales.dtype == aoti_torch_dtype_bfloat16(),
    };
    return x.dtype == aoti_torch_dtype_float32() &&
           (p->int4 || integers.dtype == aoti_torch_dtype_int8()) &&
           (p->bfloat16_scales || scales.dtype == aoti_torch_dtype_float32()) &&
           integers.sizes[1] * (p->int4 ? 2 : 1) == p->width && scales.sizes[0] == p->rows &&
           p->groups && p->width && p->width <= MAX_WIDTH && p->width % (p->groups * BLOCK) == 0;
}

/* The result, or NULL if memory runs out. */
static Handle multiply(Product *p) {
    const int64_t sizes[] = {p->tokens, p->rows}, strides[] = {p->rows, 1};
    const int64_t count = p->tokens * p->width;
    float *reordered = NULL;
    const bool direct = p->int4 && p->tokens == 1 && kernel->int4_token;
    if (p->int4 && count && !direct) {
        if (!(reordered = aligned_alloc(64, count * sizeof(float)))) return NULL;
        deinterleave(p->x, reordered, count, kernel->lanes);
        p->x = reordered;
    }
    Handle out = NULL;
    const int32_t dtype = aoti_torch_dtype_float32(), cpu = aoti_torch_device_type_cpu();
    if (!aoti_torch_empty_strided(2, sizes, strides, dtype, cpu, -1, &out) && count) {
        aoti_torch_get_data_ptr(out, (void **)&p->out);
        const int64_t tiles = (p->rows + TILE - 1) / TILE;
        const int64_t grain = 1 + WORK_PER_THREAD / (TILE * count);
        torch_parallel_for(0, tiles, grain, direct ? kernel->int4_token : kernel->run, p);
    }
    free(reordered);
    return out;
}

/* The kernel owns the arguments on the stack, and leaves its result there. */
static void product(uint64_t *stack, uint64_t inputs, uint64_t outputs) {
    Product p;
    const bool valid = read_arguments(stack, &p);
    const Handle out = valid ? multiply(&p) : NULL;
    for (uint64_t i = 0; i < inputs; i++) aoti_torch_delete_tensor_object((Handle)stack[i]);
    const char *problem = valid ? "shardplug_quant::product ran out of memory"
                                : "shardplug_quant::product cannot take these shapes, strides or "
                                  "dtypes. Call shardplug_quant.linear, which takes any";
    if (!out) aoti_torch_check(false, __func__, __FILE__, __LINE__, problem);
    stack[0] = (uint64_t)out;
}

static PyObject *register_kernel(PyObject *self, PyObject *args) {
    const char *path;
    if (!PyArg_ParseTuple(args, "s", &path)) return NULL;
    void *libtorch = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!libtorch) return PyErr_Format(PyExc_ImportError, "%s is not loaded", path);
#define FIND(result, name, ...)                                                                    \
    if (!(name = dlsym(libtorch, #name)))                                                          \
        return PyErr_Format(PyExc_ImportError, "this torch has no " #name);
    FUNCTIONS(FIND)
    kernel = kernel_for("");
    Handle library; /* never freed, as that would remove the kernel */
    if (aoti_torch_library_init_impl("shardplug_quant", "CPU", __FILE__, __LINE__, &library) ||
        aoti_torch_library_impl(library, "product", product))
        return PyErr_Format(PyExc_ImportError, "torch refused the kernel");
    Py_RETURN_NONE;
}

static PyObject *select_kernel(PyObject *self, PyObject *args) {
    const char *capability;
    if (!PyArg_ParseTuple(args, "s", &capability)) return NULL;
    kernel = kernel_for(capability);
    return PyUnicode_FromString(kernel->name);
}

static PyMethodDef methods[] = {
    {"register", register_kernel, METH_VARARGS, "Give the op its kernel, in this libtorch."},
    {"select", select_kernel, METH_VARARGS, "Use this CPU capability. Returns the kernel's name."},
    {NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }
