/* What the stand-ins for NVIDIA's libraries do. `fake_<name>` serves the function <name>, and one
 * that is missing here only reports success. The numbers are those of NVIDIA's enumerations. */
#include <pthread.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ALIAS(name, of) extern typeof(fake_##of) fake_##name __attribute__((alias("fake_" #of)));
enum { OUT_OF_MEMORY = 2, NOT_WHILE_CAPTURING = 900, NOT_SUPPORTED = 3000 };

/* Python reads and sets these. */
long log_file, full, device_bytes, pinned_bytes;

static __thread int device;
static __thread char detail[512]; /* What the call's line in the log ends with. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
#define DESCRIBE(...) (log_file && snprintf(detail, sizeof detail, __VA_ARGS__))

void record(char *name, long stream, long size, int direction) {
    if (log_file)
        dprintf(log_file, "%s %d %ld %ld %d %s\n", name, device, stream, size, direction, detail);
    *detail = 0;
}

/* Address ranges, and the one that holds an address. */
typedef struct { char *start; long size; void *value; } Range;

static int compare(const void *left, const void *right) {
    const Range *a = left, *b = right;
    return a->start + a->size <= b->start ? -1 : b->start + b->size <= a->start;
}

static void remember(void **ranges, void *start, long size, void *value) {
    Range *range = malloc(sizeof *range);
    *range = (Range){start, size, value};
    pthread_mutex_lock(&lock);
    tsearch(range, ranges, compare);
    pthread_mutex_unlock(&lock);
}

static Range *find(void **ranges, void *address) {
    pthread_mutex_lock(&lock);
    Range **found = tfind(&(Range){address, 1}, ranges, compare), *range = found ? *found : 0;
    pthread_mutex_unlock(&lock);
    return range;
}

/* Devices: two A100s with 8 GiB each. */

long fake_cudaGetDeviceCount(int *count) { *count = 2; return 0; }
long fake_cudaGetDevice(int *current) { *current = device; return 0; }
long fake_cudaSetDevice(int chosen) { device = chosen; return 0; }
long fake_cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
ALIAS(cudaRuntimeGetVersion, cudaDriverGetVersion)
ALIAS(cuDriverGetVersion, cudaDriverGetVersion)
char *fake_cudaGetErrorString(void) { return "stand-in"; }
ALIAS(cudaGetErrorName, cudaGetErrorString)
ALIAS(cudnnGetErrorString, cudaGetErrorString)
long fake_cuGetErrorString(int error, char **text) { *text = "stand-in"; return 0; }
ALIAS(cuGetErrorName, cuGetErrorString)
long fake_cudaMemGetInfo(long *unused, long *total) { *unused = *total = 1L << 33; return 0; }
ALIAS(cuMemGetInfo_v2, cudaMemGetInfo)

/* The offsets are those of cudaDeviceProp, as far as CUDA 12 and 13 agree. */
static void describe_device(char *properties) {
    int *ints = (int *)properties;
    memset(properties, 0, 900);
    for (int i = 76; i < 200; i++) ints[i] = 1024;
    strcpy(properties, "stand-in");
    *(long *)(properties + 288) = 1L << 33, *(long *)(properties + 296) = 49152;
    ints[77] = 32, ints[84] = 1 << 30, ints[85] = ints[86] = 65535, ints[90] = 8, ints[91] = 0;
}

long fake_cudaGetDeviceProperties(char *properties) { describe_device(properties); return 0; }
ALIAS(cudaGetDeviceProperties_v2, cudaGetDeviceProperties)

long fake_cudaDeviceGetAttribute(int *value, int which) {
    enum { SHARED = 8, WARP = 10, MAJOR = 75, MINOR = 76, SHARED_PER_SM = 81, SHARED_MOST = 97 };
    switch (which) {
        case SHARED: *value = 49152; break;
        case SHARED_PER_SM: case SHARED_MOST: *value = 166912; break;
        case WARP: *value = 32; break;
        case MAJOR: *value = 8; break;
        case MINOR: *value = 0; break;
        default: *value = 1024;
    }
    return 0;
}
ALIAS(cuDeviceGetAttribute, cudaDeviceGetAttribute)

long fake_cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0, *greatest = -1;
    return 0;
}

/* A device's context is its number plus one. */
static __thread int outer_devices[16], depth;
long fake_cuDeviceGet(int *handle, int number) { *handle = number; return 0; }
long fake_cuDevicePrimaryCtxRetain(long *context, int number) { *context = number + 1; return 0; }
long fake_cuDevicePrimaryCtxGetState(int n, int *flags, int *active) { *active = 1; return 0; }
long fake_cuCtxGetCurrent(long *context) { *context = device + 1; return 0; }

long fake_cuCtxPushCurrent_v2(long context) {
    outer_devices[depth++] = device, device = context - 1;
    return 0;
}

long fake_cuCtxPopCurrent_v2(long *context) {
    if (context) *context = device + 1;
    device = outer_devices[--depth];
    return 0;
}

/* Streams, and their capture into a graph. */

typedef struct { long stream, math_mode; } Handle;
static long captured; /* The stream, if any. */

long fake_cudaStreamCreate(void **handle) { *handle = calloc(1, sizeof(Handle)); return 0; }
ALIAS(cudaStreamCreateWithFlags, cudaStreamCreate)
ALIAS(cudaStreamCreateWithPriority, cudaStreamCreate)
ALIAS(cublasCreate_v2, cudaStreamCreate)
ALIAS(cublasLtCreate, cudaStreamCreate)
ALIAS(cudnnCreate, cudaStreamCreate)
ALIAS(cuModuleLoadData, cudaStreamCreate)
ALIAS(cuModuleLoadDataEx, cudaStreamCreate)
long fake_cudaEventCreate(long *event) { *event = 1; return 0; }
ALIAS(cudaEventCreateWithFlags, cudaEventCreate)
ALIAS(cudaGraphInstantiate, cudaEventCreate)
ALIAS(cudaGraphInstantiateWithFlags, cudaEventCreate)
long fake_cudaLaunchHostFunc(long stream, void (*run)(long), long with) { run(with); return 0; }

long fake_cudaStreamBeginCapture(long stream) { captured = stream; return 0; }
long fake_cudaStreamEndCapture(long stream, long *graph) { captured = 0, *graph = 1; return 0; }
long fake_cudaGraphGetNodes(long graph, long nodes, long *count) { *count = 1; return 0; }
long fake_cudaDeviceSynchronize(void) { return captured ? NOT_WHILE_CAPTURING : 0; }

long fake_cudaStreamIsCapturing(long stream, int *status) {
    *status = captured && stream == captured;
    return 0;
}

long fake_cudaStreamGetCaptureInfo(long stream, int *status, long *id, long *graph) {
    if (id) *id = 1;
    if (graph) *graph = 1;
    return fake_cudaStreamIsCapturing(stream, status);
}
ALIAS(cudaStreamGetCaptureInfo_v2, cudaStreamGetCaptureInfo)

/* Memory is the host's, and starts as zeros. There is none while `full`, which a free ends. */

static void *device_blocks, *pinned_blocks;

static long allocate(void **blocks, long *live, void **result, long size) {
    if (full) return OUT_OF_MEMORY;
    char *block = calloc(size + 1024, 1);
    *result = (void *)((long)block + 512 & -512L);
    remember(blocks, *result, size ? size : 1, block);
    __sync_fetch_and_add(live, size ? size : 1);
    return 0;
}

static long release(void **blocks, long *live, void *start) {
    Range *range = find(blocks, start);
    full = 0;
    if (!range) return 0;
    pthread_mutex_lock(&lock);
    tdelete(range, blocks, compare);
    pthread_mutex_unlock(&lock);
    __sync_fetch_and_sub(live, range->size);
    free(range->value), free(range);
    return 0;
}

long fake_cudaMalloc(void **p, long size) { return allocate(&device_blocks, &device_bytes, p, size); }
long fake_cudaFree(void *p) { return release(&device_blocks, &device_bytes, p); }
long fake_cudaHostAlloc(void **p, long n) { return allocate(&pinned_blocks, &pinned_bytes, p, n); }
ALIAS(cudaMallocHost, cudaHostAlloc)
long fake_cudaFreeHost(void *p) { return release(&pinned_blocks, &pinned_bytes, p); }
long fake_cudaMemset(void *to, int byte, long size) { memset(to, byte, size); return 0; }
ALIAS(cudaMemsetAsync, cudaMemset)

long fake_cudaMemcpy(void *to, void *from, long size) {
    if (log_file && find(&pinned_blocks, from)) DESCRIBE("pinned");
    memmove(to, from, size);
    return 0;
}
ALIAS(cudaMemcpyAsync, cudaMemcpy)

/* Kernels do not run. The log has their names. */

static void *kernel_names;
static __thread long launch_stream;

void *fake___cudaRegisterFatBinary(void) { return malloc(8); }
long fake___cudaGetKernel(void **kernel, void *function) { *kernel = function; return 0; }

long fake___cudaRegisterFunction(long binary, void *function, char *entry, char *name) {
    remember(&kernel_names, function, 1, name);
    return 0;
}

long fake_cuModuleGetFunction(void **function, long module, char *name) {
    *function = strdup(name);
    return fake___cudaRegisterFunction(module, *function, name, *function);
}

long fake_cudaLaunchKernel(void *function) {
    Range *found = log_file ? find(&kernel_names, function) : 0;
    if (found) DESCRIBE("%s", (char *)found->value);
    return 0;
}
ALIAS(__cudaLaunchKernel, cudaLaunchKernel)
ALIAS(cuLaunchKernel, cudaLaunchKernel)
long fake_cudaLaunchKernelExC(long config, void *kernel) { return fake_cudaLaunchKernel(kernel); }

/* A dim3 takes two registers. */
long fake___cudaPushCallConfiguration(long a, long b, long c, long d, long shared, long stream) {
    launch_stream = stream;
    return 0;
}

long fake___cudaPopCallConfiguration(long grid, long block, long shared, long *stream) {
    *stream = launch_stream;
    return 0;
}

long fake_cudaFuncGetAttributes(int *attributes) {
    memset(attributes, 0, 56);
    attributes[6] = 1024, attributes[8] = attributes[9] = 80; /* Threads, and the architecture. */
    return 0;
}

long fake_cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { *blocks = 1; return 0; }
ALIAS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags,
      cudaOccupancyMaxActiveBlocksPerMultiprocessor)

/* cuBLAS. The log tells which float32 products may round their operands to TF32. */

long fake_cublasSetStream_v2(Handle *handle, long stream) { handle->stream = stream; return 0; }
long fake_cublasSetMathMode(Handle *handle, int mode) { handle->math_mode = mode; return 0; }
long fake_cublasGetMathMode(Handle *handle, int *mode) { *mode = handle->math_mode; return 0; }
long fake_cublasSgemm_v2(Handle *h) { DESCRIBE(h->math_mode == 3 ? "tf32" : "float32"); return 0; }
ALIAS(cublasSgemmBatched, cublasSgemm_v2)
ALIAS(cublasSgemmStridedBatched, cublasSgemm_v2)

long fake_cublasLtMatmulAlgoGetHeuristic(
    long a, long b, long c, long d, long e, long f, long g, long h, void *results, int *count
) {
    memset(results, 0, 96), *count = 1;
    return 0;
}

/* cuDNN's graph API. It offers three engines, best first. The log tells which ran, on what type,
 * and by which heuristic it was found. */

enum { ENGINES = 3, TENSOR_CORE = 0, NONDETERMINISTIC = 4 };
static char *engine_names[] = {"tensor-cores nondeterministic", "tensor-cores", "plain"};
static char *heuristic_names[] = {"instant", "B", "fallback", "A"};
static char *type_names[32] = {"float32", "float64", "float16", [9] = "bfloat16"};
typedef struct { int type, engine, heuristic; } Backend; /* The type is one more than cuDNN's. */

ALIAS(cudnnSetStream, cublasSetStream_v2)
long fake_cudnnGetStream(Handle *handle, long *stream) { *stream = handle->stream; return 0; }
long fake_cudnnGetVersion(void) { return 99900; }
long fake_cudnnGetProperty(int which, int *value) { *value = which ? 99 : 9; return 0; }
long fake_cudnnGetCudartVersion(void) { return 13000; }
long fake_cudnnGetLastErrorString(char *text) { *text = 0; return 0; }
long fake_cudnnBackendCreateDescriptor(int kind, Backend **p) { *p = calloc(1, sizeof **p); return 0; }
long fake_cudnnBackendDestroyDescriptor(Backend *descriptor) { free(descriptor); return 0; }

long fake_cudnnBackendSetAttribute(Backend *to, int name, int type, long count, void *values) {
    enum { HEURISTIC = 200, TENSOR_TYPE = 901, ENGINE_INDEX = 1301, DESCRIPTOR = 15 };
    if (name == HEURISTIC) to->heuristic = *(int *)values;
    if (name == TENSOR_TYPE) to->type = *(int *)values + 1;
    if (name == ENGINE_INDEX) to->engine = *(long *)values % ENGINES;
    /* A descriptor takes after the first of its parts that has a type. */
    for (Backend **part = values; type == DESCRIPTOR && count--; part++)
        if (*part && (*part)->type && !to->type)
            *to = (Backend){(*part)->type, to->engine | (*part)->engine,
                            to->heuristic | (*part)->heuristic};
    return 0;
}

long fake_cudnnBackendGetAttribute(
    Backend *of, int name, int type, long wanted, long *count, void *values
) {
    enum { RESULTS = 202, ENGINE = 300, CONFIG = 401, ENGINE_COUNT = 802, ENGINE_INDEX = 1301 };
    enum { NOTES = 1303, INT64 = 3, INT32 = 23 };
    long found = name == RESULTS ? ENGINES
               : name == NOTES   ? ENGINES - 1 - of->engine
                                 : name == ENGINE || name == CONFIG || type == INT64;
    if (count) *count = wanted && wanted < found ? wanted : found;
    if (values && wanted && type == INT32) *(int *)values = 0;
    for (int i = 0; values && i < wanted && i < found; i++)
        if (name == NOTES) ((int *)values)[i] = i ? NONDETERMINISTIC : TENSOR_CORE;
        else if (type == INT64)
            *(long *)values = name == ENGINE_INDEX ? of->engine : name == ENGINE_COUNT ? ENGINES : 0;
        else *((Backend **)values)[i] = (Backend){of->type, of->engine + i, of->heuristic};
    return 0;
}

long fake_cudnnBackendExecute(Handle *handle, Backend *plan) {
    char *type = plan->type ? type_names[plan->type - 1] : 0;
    DESCRIBE("%s %s heuristic-%s", type ? type : "other", engine_names[plan->engine],
             heuristic_names[plan->heuristic]);
    return 0;
}

/* cuDNN's older descriptors, from which PyTorch learns where a recurrent layer's weights lie. */

typedef struct { int type, rank, sizes[8]; } Tensor;
typedef struct { int type, gates, biases, directions, inputs, hidden, projected, layers; } Rnn;

long fake_cudnnCreateTensorDescriptor(void **p) { *p = calloc(1, sizeof(Tensor)); return 0; }
ALIAS(cudnnCreateFilterDescriptor, cudnnCreateTensorDescriptor)
long fake_cudnnCreateRNNDescriptor(void **p) { *p = calloc(1, sizeof(Rnn)); return 0; }
long fake_cudnnDestroyTensorDescriptor(void *descriptor) { free(descriptor); return 0; }
ALIAS(cudnnDestroyFilterDescriptor, cudnnDestroyTensorDescriptor)
ALIAS(cudnnDestroyRNNDescriptor, cudnnDestroyTensorDescriptor)

long fake_cudnnSetTensorNdDescriptor(Tensor *x, int type, int rank) {
    return rank > 8 ? NOT_SUPPORTED : 0;
}

long fake_cudnnGetTensorNdDescriptor(Tensor *x, int most, int *type, int *rank, int *sizes) {
    *type = x->type, *rank = x->rank;
    memcpy(sizes, x->sizes, sizeof(int) * (most < x->rank ? most : x->rank));
    return 0;
}

long fake_cudnnSetRNNDescriptor_v8(
    Rnn *rnn, int algorithm, int cell, int biases, int two_way, int input_mode, int type,
    int precision, int math, int inputs, int hidden, int projected, int layers
) {
    int gates[] = {1, 1, 4, 3};
    *rnn = (Rnn){type, gates[cell], biases, two_way + 1, inputs, hidden, projected, layers};
    return 0;
}

/* A layer has the input's matrices, the state's, a projection if any, and then the biases. */
static long matrix_size(Rnn *rnn, int layer, int matrix) {
    long inputs = layer < rnn->directions ? rnn->inputs : rnn->projected * rnn->directions;
    if (matrix == 2 * rnn->gates && rnn->projected == rnn->hidden) return 0;
    return rnn->hidden * (matrix < rnn->gates ? inputs : rnn->projected);
}

static long weight_offset(Rnn *rnn, int layer, int matrix, int bias) {
    long offset = (long)bias * rnn->hidden;
    for (int i = 0; i < matrix; i++) offset += matrix_size(rnn, layer, i);
    offset *= rnn->type == 0 ? 4 : rnn->type == 1 ? 8 : 2;
    int matrices = 2 * rnn->gates + 1, biases = rnn->biases ? 2 * rnn->gates : 0;
    return layer ? offset + weight_offset(rnn, layer - 1, matrices, biases) : offset;
}

long fake_cudnnGetRNNWeightSpaceSize(Handle *handle, Rnn *rnn, long *size) {
    *size = weight_offset(rnn, rnn->layers * rnn->directions, 0, 0);
    return 0;
}

long fake_cudnnGetRNNWeightParams(
    Handle *handle, Rnn *rnn, int layer, long size, char *weights, int which, Tensor *matrix,
    char **matrix_start, Tensor *bias, char **bias_start
) {
    int columns = matrix_size(rnn, layer, which) / rnn->hidden;
    if (matrix) *matrix = (Tensor){rnn->type, 3, {1, rnn->hidden, columns}};
    if (matrix_start) *matrix_start = weights + weight_offset(rnn, layer, which, 0);
    if (bias) *bias = (Tensor){rnn->type, 3, {1, rnn->hidden, 1}};
    if (bias_start) *bias_start = weights + weight_offset(rnn, layer, 2 * rnn->gates + 1, which);
    return 0;
}

/* Every workspace has the same small size. */

#define SIZE_AFTER(name, ...) long fake_##name(__VA_ARGS__, long *size) { *size = 256; return 0; }
#define FIVE(x) long x##1, long x##2, long x##3, long x##4, long x##5
SIZE_AFTER(cudnnDropoutGetStatesSize, long a)
SIZE_AFTER(cudnnGetReductionIndicesSize, long a, long b, long c, long d)
SIZE_AFTER(cudnnGetReductionWorkspaceSize, long a, long b, long c, long d)
SIZE_AFTER(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, FIVE(a))
SIZE_AFTER(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, FIVE(a), long b, long c, long d)
SIZE_AFTER(cudnnGetBatchNormalizationBackwardExWorkspaceSize, FIVE(a), FIVE(b))
SIZE_AFTER(cudnnGetCTCLossWorkspaceSize, FIVE(a), long b, long c, long d)
SIZE_AFTER(cudnnGetCTCLossWorkspaceSize_v8, FIVE(a))
SIZE_AFTER(cufftXtMakePlanMany, FIVE(a), FIVE(b), long c, long d)

long fake_cudnnGetRNNTempSpaceSizes(long a, long b, int training, long d, long *work, long *kept) {
    *work = 256;
    if (kept) *kept = training ? 256 : 0;
    return 0;
}
