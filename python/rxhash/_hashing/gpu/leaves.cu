// SHA-256 of the leaves of many byte ranges, one leaf for each thread.
// It includes nothing and uses no intrinsics, so NVRTC and a host compiler both take it as it is.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

#define LEAF 65536u

struct Range {
    u64 address, length, first_leaf;
};

struct alignas(16) Quad {
    u32 words[4];
};

__constant__ u32 K[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static __device__ inline u32 rotate(u32 x, int bits) { return x >> bits | x << (32 - bits); }

static __device__ inline u32 swap_bytes(u32 x) { return x << 24 | (x & 0xff00) << 8 | (x >> 8 & 0xff00) | x >> 24; }

static __device__ inline void load_whole_block(const u8 *bytes, u32 *w) {
    const u32 skew = (u64)bytes & 3;
    if (((u64)bytes & 15) == 0) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const Quad quad = ((const Quad *)bytes)[i];
#pragma unroll
            for (int j = 0; j < 4; j++) w[4 * i + j] = swap_bytes(quad.words[j]);
        }
        return;
    }
    // Only aligned words are read, and each holds at least one byte of the block.
    const u32 *words = (const u32 *)(bytes - skew);
    u32 low = words[0];
#pragma unroll
    for (int i = 0; i < 16; i++) {
        const u32 high = i < 15 || skew ? words[i + 1] : 0;
        w[i] = swap_bytes((u32)(((u64)high << 32 | low) >> 8 * skew));
        low = high;
    }
}

// A block that holds the end of the leaf, its padding, or both.
static __device__ inline void load_padded_block(const u8 *leaf, u32 start, u32 length, u32 *w) {
#pragma unroll
    for (int i = 0; i < 16; i++) {
        w[i] = 0;
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const u32 at = start + 4 * i + j;
            w[i] = w[i] << 8 | (at < length ? leaf[at] : at == length ? 0x80 : 0);
        }
    }
    if (start + 64 >= length + 9) w[15] = 8 * length;
}

static __device__ inline void compress(u32 *state, u32 *w) {
    u32 a = state[0], b = state[1], c = state[2], d = state[3];
    u32 e = state[4], f = state[5], g = state[6], h = state[7];
#pragma unroll
    for (int t = 0; t < 64; t++) {
        if (t >= 16) {
            const u32 x = w[(t + 1) & 15], y = w[(t + 14) & 15];
            w[t & 15] += (rotate(x, 7) ^ rotate(x, 18) ^ x >> 3) + w[(t + 9) & 15] +
                         (rotate(y, 17) ^ rotate(y, 19) ^ y >> 10);
        }
        const u32 t1 = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + ((e & f) ^ (~e & g)) + K[t] + w[t & 15];
        const u32 t2 = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
        h = g, g = f, f = e, e = d + t1, d = c, c = b, b = a, a = t1 + t2;
    }
    state[0] += a, state[1] += b, state[2] += c, state[3] += d;
    state[4] += e, state[5] += f, state[6] += g, state[7] += h;
}

// No range is empty, and they are listed in the order of their first leaves.
extern "C" __global__ void hash_leaves(const Range *ranges, u64 range_count, u64 leaf_count, u32 *digests) {
    const u64 leaf = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    if (leaf >= leaf_count) return;
    u64 low = 0, high = range_count;
    while (high - low > 1) {
        const u64 middle = (low + high) / 2;
        if (ranges[middle].first_leaf <= leaf) low = middle;
        else high = middle;
    }
    const Range range = ranges[low];
    const u64 offset = (leaf - range.first_leaf) * LEAF;
    const u8 *bytes = (const u8 *)(range.address + offset);
    const u32 length = range.length - offset < LEAF ? (u32)(range.length - offset) : LEAF;

    u32 state[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
#pragma unroll 1
    for (u32 start = 0; start < length + 9; start += 64) {
        u32 w[16];
        if (start + 64 <= length) load_whole_block(bytes + start, w);
        else load_padded_block(bytes, start, length, w);
        compress(state, w);
    }
#pragma unroll
    for (int i = 0; i < 8; i++) digests[8 * leaf + i] = swap_bytes(state[i]);
}
