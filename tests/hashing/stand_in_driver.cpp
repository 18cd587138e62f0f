// A stand-in for libcuda.so.1, which runs the kernels' own source on the CPU. NVIDIA's bindings load it.

#include <cstring>

#define __global__
#define __device__
#define __constant__ const
static struct {
    unsigned x;
} blockIdx, blockDim, gridDim, threadIdx;

#include "kernels.cu"

static int depth;

extern "C" {
// The tests read and set these.
int launches, load_status, capture_mode;
bool spoils_digests;
u64 unmapped_from = ~0ull, unmapped_to;

int cuInit(unsigned) { return 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxRetain(void **context, int) { return *context = &depth, 0; }
int cuCtxPushCurrent(void *context) { return depth++, context != &depth; }
int cuCtxPopCurrent(void **) { return depth--, 0; }

int cuModuleLoadData(void **module, const char *image) {
    *module = &launches;
    return depth != 1 || std::memcmp(image, "\177ELF", 4) ? 1 : load_status;
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
    *function = !std::strcmp(name, "hash_leaves")           ? (void *)hash_leaves
                : !std::strcmp(name, "hash_leaves_as_bf16") ? (void *)hash_leaves_as_bf16
                : !std::strcmp(name, "cast_values")         ? (void *)cast_values
                                                            : nullptr;
    return module != &launches || !*function;
}

int cuPointerGetAttribute(bool *is_mapped, int attribute, u64 address) {
    return *is_mapped = address < unmapped_from || address >= unmapped_to, attribute != 13;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    const int before = capture_mode;
    return capture_mode = *mode, *mode = before, 0;
}

int cuLaunchKernel(void *function, unsigned blocks, unsigned y, unsigned z, unsigned threads, unsigned ty, unsigned tz,
                   unsigned shared, void *stream, u64 **a, void **extra) {
    if (depth != 1 || !blocks || y * z * ty * tz != 1 || shared || extra || stream != (void *)0x123456789a) return 1;
    launches++;
    gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
            if (function == (void *)cast_values)
                cast_values((void *)*a[0], *a[1], (void *)*a[2], *a[3], *a[4], (void *)*a[5]);
            else ((decltype(&hash_leaves))function)((Range *)*a[0], *a[1], *a[2], (u32 *)*a[3], *a[4]);
    if (spoils_digests && function != (void *)cast_values) *(u32 *)*a[3] ^= 1;
    return 0;
}

int cuGetProcAddress_v2(const char *name, void **function, int, u64, int *) {
    *function = nullptr;
#define OFFER(each) if (!std::strcmp(name, #each)) *function = (void *)each;
    OFFER(cuInit) OFFER(cuDeviceGet) OFFER(cuDevicePrimaryCtxRetain) OFFER(cuCtxPushCurrent) OFFER(cuCtxPopCurrent)
    OFFER(cuModuleLoadData) OFFER(cuModuleGetFunction) OFFER(cuPointerGetAttribute) OFFER(cuLaunchKernel)
    OFFER(cuThreadExchangeStreamCaptureMode)
    return 0;
}
}
