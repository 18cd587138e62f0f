// A stand-in for the CUDA driver, which runs the leaf kernel's own source on the CPU.

#include <cstring>

#define __global__
#define __device__
#define __constant__ const
static struct {
    unsigned x;
} blockIdx, blockDim, threadIdx;

#include "leaves.cu"

static int depth, launches;

extern "C" {
int cuInit(unsigned) { return 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxRetain(void **context, int) { return *context = &depth, 0; }
int cuCtxPushCurrent_v2(void *context) { return depth++, context != &depth; }
int cuCtxPopCurrent_v2(void **) { return depth--, 0; }
int cuModuleLoadData(void **module, const char *) { return *module = &launches, depth != 1; }

int cuModuleGetFunction(void **function, void *module, const char *name) {
    *function = (void *)hash_leaves;
    return module != &launches || std::strcmp(name, "hash_leaves");
}

int cuLaunchKernel(void *function, unsigned blocks, unsigned y, unsigned z, unsigned threads, unsigned ty, unsigned tz,
                   unsigned shared, void *stream, void **arguments, void **extra) {
    if (depth != 1 || function != (void *)hash_leaves || y * z * ty * tz != 1 || shared || extra) return 1;
    if (stream != (void *)0x123456789a) return 2;
    launches++;
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
            hash_leaves(*(Range **)arguments[0], *(u64 *)arguments[1], *(u64 *)arguments[2], *(u32 **)arguments[3]);
    return 0;
}

int launch_count() { return launches; }
}
