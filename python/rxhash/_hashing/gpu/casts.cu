// Casts between floating dtypes, with the bits that the CPU core gives. It is compiled after leaves.cu.
// A GPU's own conversions give other NaNs, so results are looked up in a table that the core has made.

// A float32 is looked up by its upper 21 bits. That is 2 more than float16 keeps: one to round by, and
// one that is set if any lower bit is.
#define DROPPED_BITS 11

union Single {
    float value;
    u32 bits;
};

union Double {
    double value;
    u64 bits;
};

// Between float32 and float64, a NaN keeps its sign and the top of its payload, and becomes quiet.
static __device__ inline u32 narrowed(u64 bits) {
    if (bits << 1 > 0x7ffull << 53) return (u32)(bits >> 63) << 31 | 0x7fc00000 | ((u32)(bits >> 29) & 0x7fffff);
    Double wide;
    wide.bits = bits;
    return Single{(float)wide.value}.bits;
}

static __device__ inline u64 widened(u32 bits) {
    if (bits << 1 > 0xffu << 24) return (u64)(bits >> 31) << 63 | 0xfffull << 51 | (u64)(bits & 0x7fffff) << 29;
    Single narrow;
    narrow.bits = bits;
    return Double{narrow.value}.bits;
}

static __device__ inline u64 element(const void *values, u64 width, u64 index) {
    if (width == 1) return ((const u8 *)values)[index];
    if (width == 2) return ((const u16 *)values)[index];
    return width == 4 ? ((const u32 *)values)[index] : ((const u64 *)values)[index];
}

extern "C" __global__ void cast_values(const void *input, u64 input_width, void *output, u64 output_width, u64 count,
                                       const void *table) {
    const u64 threads = (u64)gridDim.x * blockDim.x;
    for (u64 index = (u64)blockIdx.x * blockDim.x + threadIdx.x; index < count; index += threads) {
        u64 bits = element(input, input_width, index);
        if (input_width == 8) bits = narrowed(bits);
        if (input_width <= 2) bits = element(table, output_width, bits);
        else if (output_width == 8) bits = widened((u32)bits);
        else if (output_width <= 2)
            bits = element(table, output_width, bits >> DROPPED_BITS | (bits % (1 << DROPPED_BITS) != 0));

        if (output_width == 1) ((u8 *)output)[index] = (u8)bits;
        else if (output_width == 2) ((u16 *)output)[index] = (u16)bits;
        else if (output_width == 4) ((u32 *)output)[index] = (u32)bits;
        else ((u64 *)output)[index] = bits;
    }
}
