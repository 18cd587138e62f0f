// A stand-in for libcuda.so.1, which runs the kernels' PTX as ptx.py has translated it. NVIDIA's bindings load it.

#include <cstdint>
#include <cstring>

using u64 = uint64_t;
using Thread = void(u64 **parameters, u64 blocks, u64 threads, u64 block, u64 thread);
extern "C" Thread hash_leaves, hash_leaves_as_bf16, cast_values;
extern "C" void *checked(u64 address, u64 size);

static thread_local int depth;
static int context_and_module;

extern "C" {
// The tests read and set these.
int launches, load_status, capture_mode;
u64 spoils_digests, unmapped_from, unmapped_to;

int cuInit(unsigned) { return 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxRetain(void **context, int) { return *context = &context_and_module, 0; }
int cuCtxPushCurrent(void *context) { return depth++, context != &context_and_module; }
int cuCtxPopCurrent(void **) { return depth--, 0; }

int cuModuleLoadData(void **module, const char *image) {
    *module = &context_and_module;
    return depth != 1 || std::memcmp(image, "\177ELF", 4) ? 1 : load_status;
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
    *function = !std::strcmp(name, "hash_leaves")           ? (void *)hash_leaves
                : !std::strcmp(name, "hash_leaves_as_bf16") ? (void *)hash_leaves_as_bf16
                : !std::strcmp(name, "cast_values")         ? (void *)cast_values
                                                            : nullptr;
    return module != &context_and_module || !*function;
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
    for (u64 at = 0; at < (u64)blocks * threads; at++) ((Thread *)function)(a, blocks, threads, at / threads, at % threads);
    if (spoils_digests && function != (void *)cast_values) *(char *)checked(*a[3], 1) ^= 1;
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
