// The ops that compiled code calls with no Python. They are built with inductor's own compiler and
// flags, and so for this CPU. Only torch's C interface is used, which keeps the build short.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <cmath>
#include <cstring>
#include <stdexcept>
#include <vector>

namespace {

void check(AOTITorchError error) {
    if (error) throw std::runtime_error("shardplug: a kernel could not get or allocate a tensor");
}

// A contiguous tensor. The stack of an op hands its arguments over, so they are freed here.
struct Tensor {
    AtenTensorHandle handle;
    char *data;
    int64_t *sizes, ndim, numel;
    int32_t dtype;

    explicit Tensor(StableIValue value) : handle(reinterpret_cast<AtenTensorHandle>(value)) {
        check(aoti_torch_get_data_ptr(handle, reinterpret_cast<void **>(&data)));
        check(aoti_torch_get_sizes(handle, &sizes));
        check(aoti_torch_get_dim(handle, &ndim));
        check(aoti_torch_get_numel(handle, &numel));
        check(aoti_torch_get_dtype(handle, &dtype));
        bool contiguous;
        check(aoti_torch_is_contiguous(handle, &contiguous));
        if (!contiguous) throw std::runtime_error("shardplug: a kernel got a strided tensor");
    }
    Tensor(const Tensor &) = delete;
    ~Tensor() {
        if (handle) aoti_torch_delete_tensor_object(handle);
    }
    StableIValue release() {
        StableIValue value = reinterpret_cast<StableIValue>(handle);
        handle = nullptr;
        return value;
    }
};

StableIValue empty(int64_t ndim, const int64_t *sizes, int32_t dtype) {
    std::vector<int64_t> strides(ndim + 1, 1);
    for (int64_t dim = ndim - 1; dim > 0; dim--) strides[dim - 1] = strides[dim] * sizes[dim];
    AtenTensorHandle handle;
    check(aoti_torch_empty_strided(ndim, sizes, strides.data(), dtype, aoti_torch_device_type_cpu(),
                                   0, &handle));
    return reinterpret_cast<StableIValue>(handle);
}

// The five int64s of the tensor that `native.AllReduces` makes.
struct Route {
    int (*all_reduce)(void *context, int64_t code, void *data, size_t nbytes);
    void *context;
    int64_t code, *turn, *failed;
};

// An exception would lose its class on the way out of the compiled code. So a failure is only
// noted, later calls send nothing, and Python raises before anyone sees a result.
void all_reduce(StableIValue *stack, uint64_t, uint64_t) {
    Tensor term(stack[0]), words(stack[1]), sum(empty(term.ndim, term.sizes, term.dtype));
    Route *route = reinterpret_cast<Route *>(words.data);
    size_t nbytes = term.numel * aoti_torch_dtype_element_size(term.dtype);
    if (nbytes) std::memcpy(sum.data, term.data, nbytes);
    if (!*route->failed) {
        ++*route->turn;
        *route->failed = route->all_reduce(route->context, route->code, sum.data, nbytes);
    }
    stack[0] = sum.release();
}

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX__)
constexpr int LANES = 8, REGISTERS = 16;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif
constexpr int MOST_STREAMS = REGISTERS / 4;  // rows of the weight that are read side by side
constexpr int AHEAD = 512;                   // bytes
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

struct alignas(4 * LANES) Line {
    float values[LANES];
};

struct BFloat16 {
    uint16_t bits;
    operator float() const {
        uint32_t wide = uint32_t(bits) << 16;
        float value;
        std::memcpy(&value, &wide, 4);
        return value;
    }
    BFloat16 &operator=(float value) {
        uint32_t wide;
        std::memcpy(&wide, &value, 4);
        bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // ties to even
        return *this;
    }
};

// How many elements one vector of memory holds.
template <class T>
constexpr int STEP = sizeof(Floats) / sizeof(T);

// A row of the input in float32, in the order in which `products` widens a row of the weight: of
// each vector of bfloat16s, first those in the low halves of its words, and then the others.
template <class T>
void widen(float *out, const T *row, int64_t width) {
    constexpr int PARTS = STEP<T> / LANES, SWAP = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? PARTS - 1 : 0;
    int64_t at = 0;
    for (; at + STEP<T> <= width; at += STEP<T>)
        for (int part = 0; part < PARTS; part++)
            for (int lane = 0; lane < LANES; lane++)
                out[at + part * LANES + lane] = row[at + lane * PARTS + (part ^ SWAP)];
    for (; at < width; at++) out[at] = row[at];
}

template <int N>
inline float add_lanes(const float *lanes) {
    if constexpr (N == 1) {
        return lanes[0];
    } else {
        float half[N / 2];
        for (int lane = 0; lane < N / 2; lane++) half[lane] = lanes[lane] + lanes[lane + N / 2];
        return add_lanes<N / 2>(half);
    }
}

// ROWS rows of the input times STREAMS rows of the weight, which are `gap` rows apart. Memory is
// fastest when it is read as several long streams, and asked for well ahead.
template <class T, int ROWS, int STREAMS>
inline void products(T *out, const float *x, const T *weight, int64_t width, int64_t height,
                     int64_t gap) {
    Floats sums[STREAMS][ROWS] = {};
    int64_t at = 0;
    for (; at + STEP<T> <= width; at += STEP<T>) {
#pragma GCC unroll 8
        for (int stream = 0; stream < STREAMS; stream++) {
            const T *next = weight + stream * gap * width + at;
            __builtin_prefetch(reinterpret_cast<const char *>(next) + AHEAD);
            Words bits = *reinterpret_cast<const Words *>(next);
#pragma GCC unroll 8
            for (int row = 0; row < ROWS; row++) {
                const Floats *values = reinterpret_cast<const Floats *>(x + row * width + at);
                if constexpr (sizeof(T) == 4) {
                    sums[stream][row] += Floats(bits) * values[0];
                } else {
                    sums[stream][row] += Floats(bits << 16) * values[0];
                    sums[stream][row] += Floats(bits & 0xffff0000) * values[1];
                }
            }
        }
    }
    for (int stream = 0; stream < STREAMS; stream++)
        for (int row = 0; row < ROWS; row++) {
            Floats sum = sums[stream][row];
            float total = add_lanes<LANES>(reinterpret_cast<const float *>(&sum));
            for (int64_t rest = at; rest < width; rest++)
                total += x[row * width + rest] * float(weight[stream * gap * width + rest]);
            out[row * height + stream * gap] = total;
        }
}

template <class T, int STREAMS>
inline void products_for_all_rows(T *out, const float *x, const T *weight, int64_t rows,
                                  int64_t width, int64_t height, int64_t gap) {
    constexpr int MOST = 2;  // half of the registers then hold sums
    int64_t row = 0;
    for (; row + MOST <= rows; row += MOST)
        products<T, MOST, STREAMS>(out + row * height, x + row * width, weight, width, height, gap);
    for (; row < rows; row++)
        products<T, 1, STREAMS>(out + row * height, x + row * width, weight, width, height, gap);
}

template <class T>
void multiply(const Tensor &result, const Tensor &input, const Tensor &matrix) {
    int64_t rows = input.sizes[0], width = input.sizes[1], height = matrix.sizes[0];
    T *out = reinterpret_cast<T *>(result.data);
    const T *weight = reinterpret_cast<const T *>(matrix.data);
    std::vector<Line> lines(rows * width / LANES + 1);
    float *x = lines[0].values;
    for (int64_t row = 0; row < rows; row++)
        widen(x + row * width, reinterpret_cast<const T *>(input.data) + row * width, width);
    int64_t gap = height / MOST_STREAMS;
#pragma omp parallel for if (matrix.numel > 1 << 15)
    for (int64_t at = 0; at < gap; at++)
        products_for_all_rows<T, MOST_STREAMS>(out + at, x, weight + at * width, rows, width, height, gap);
    for (int64_t at = gap * MOST_STREAMS; at < height; at++)
        products_for_all_rows<T, 1>(out + at, x, weight + at * width, rows, width, height, 0);
}

// `F.linear` for a few rows. Its time is that of reading the weight, which BLAS does slowly.
void linear(StableIValue *stack, uint64_t, uint64_t) {
    Tensor input(stack[0]), weight(stack[1]);
    int64_t sizes[] = {input.sizes[0], weight.sizes[0]};
    Tensor out(empty(2, sizes, input.dtype));
    (input.dtype == aoti_torch_dtype_float32() ? multiply<float> : multiply<BFloat16>)(out, input, weight);
    stack[0] = out.release();
}

inline Floats load(const float *values) { return *reinterpret_cast<const Floats *>(values); }

inline Floats load(const BFloat16 *values) {
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
    return Floats(__builtin_convertvector(*reinterpret_cast<const Halves *>(values), Words) << 16);
}

template <class T>
float dot(const float *x, const T *y, int64_t width) {
    Floats sum = {};
    int64_t at = 0;
    for (; at + LANES <= width; at += LANES) sum += load(x + at) * load(y + at);
    float total = add_lanes<LANES>(reinterpret_cast<const float *>(&sum));
    for (; at < width; at++) total += x[at] * float(y[at]);
    return total;
}

template <class T>
void add_scaled(float *sum, float factor, const T *y, int64_t width) {
    int64_t at = 0;
    for (; at + LANES <= width; at += LANES)
        *reinterpret_cast<Floats *>(sum + at) += factor * load(y + at);
    for (; at < width; at++) sum[at] += factor * float(y[at]);
}

template <class T>
void attend_with(const Tensor &result, const Tensor &query, const Tensor &keys,
                 const Tensor &values, const Tensor &mask) {
    int64_t length = keys.sizes[2], width = keys.sizes[3], heads = query.sizes[0] * query.sizes[1];
    int64_t sharing = query.sizes[1] / keys.sizes[1];
#pragma omp parallel for if (keys.numel > 1 << 15)
    for (int64_t head = 0; head < heads; head++) {
        const float *x = reinterpret_cast<float *>(query.data) + head * width;
        const float *bias = reinterpret_cast<float *>(mask.data) + head * length;
        const T *key = reinterpret_cast<T *>(keys.data) + head / sharing * length * width;
        const T *value = reinterpret_cast<T *>(values.data) + head / sharing * length * width;
        float *out = reinterpret_cast<float *>(result.data) + head * width;
        std::vector<float> scores(bias, bias + length);
        float most = -INFINITY, total = 0;
        for (int64_t at = 0; at < length; at++)
            if (bias[at] != -INFINITY) {
                scores[at] += dot(x, key + at * width, width);
                if (scores[at] > most) most = scores[at];
            }
        for (float &score : scores) total += score = score == -INFINITY ? 0 : std::exp(score - most);
        std::memset(out, 0, width * sizeof(float));  // as torch gives for a query that sees nothing
        for (int64_t at = 0; at < length; at++)
            if (scores[at] != 0) add_scaled(out, scores[at] / total, value + at * width, width);
    }
}

// Attention for one scaled query a head. It reads no masked key, and most of a static cache is that.
void attend(StableIValue *stack, uint64_t, uint64_t) {
    Tensor query(stack[0]), keys(stack[1]), values(stack[2]), mask(stack[3]);
    Tensor out(empty(4, query.sizes, query.dtype));
    (keys.dtype == query.dtype ? attend_with<float> : attend_with<BFloat16>)(out, query, keys, values, mask);
    stack[0] = out.release();
}

}  // namespace

extern "C" __attribute__((visibility("default"))) int register_kernels() {
    TorchLibraryHandle library;
    return aoti_torch_library_init_impl("shardplug_compile", "CPU", __FILE__, __LINE__, &library) ||
           aoti_torch_library_impl(library, "all_reduce", all_reduce) ||
           aoti_torch_library_impl(library, "linear", linear) ||
           aoti_torch_library_impl(library, "attend", attend);
}
