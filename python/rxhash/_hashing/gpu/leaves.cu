// SHA-256 of the leaves of many byte ranges, one leaf for each thread.
// It includes nothing, and each intrinsic has a plain twin, so that a host compiler takes it too.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define LEAF 65536u

// `length` counts the bytes that are hashed, which after a cast are fewer than those at `address`.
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

static __device__ inline u32 swap_bytes(u32 x) { return __byte_perm(x, 0, 0x0123); }

// The upper halves of two words, as SHA-256 reads them when they lie in memory one after the other.
static __device__ inline u32 upper_halves(u32 x, u32 y) { return __byte_perm(x, y, 0x2367); }

// Rotations and logic keep the integer ALU full while the multiply pipe is idle. Multiplying by a 1
// that the compiler can't see moves an addition over there.
static __device__ inline u32 add(u32 x, u32 y, u32 one) {
    u32 sum;
    asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(sum) : "r"(x), "r"(one), "r"(y));
    return sum;
}

// A leaf whose bytes are hashed as they lie in memory.
struct Stored {
    static const u32 GROWTH = 1;
    const u8 *bytes;

    __device__ u32 byte(u32 at) const { return bytes[at]; }

    __device__ void load_aligned_block(u32 start, u32 *w, u32) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const Quad quad = ((const Quad *)(bytes + start))[i];
#pragma unroll
            for (int j = 0; j < 4; j++) w[4 * i + j] = swap_bytes(quad.words[j]);
        }
    }

    // Only aligned words are read, and each holds at least one byte of the block.
    __device__ void load_block(u32 start, u32 *w) const {
        const u32 skew = (u64)bytes & 3;
        const u32 *words = (const u32 *)(bytes + start - skew);
        u32 low = words[0];
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const u32 high = i < 15 || skew ? words[i + 1] : 0;
            w[i] = swap_bytes((u32)(((u64)high << 32 | low) >> 8 * skew));
            low = high;
        }
    }
};

// A leaf of bfloat16 values that lie in memory as float32, as a trainer's master weights do.
struct AsBf16 {
    static const u32 GROWTH = 2;
    const u8 *bytes;

    // The upper half of the result is the value, rounded to even. The core gives every NaN all ones.
    static __device__ u32 rounded(u32 bits, u32 one) {
        return (bits & 0x7fffffff) > 0x7f800000 ? 0xffffffff : add(bits >> 16 & 1, add(bits, 0x7fff, one), one);
    }

    __device__ u32 value(u32 index) const { return rounded(((const u32 *)bytes)[index], 1); }

    __device__ u32 byte(u32 at) const { return value(at / 2) >> (at & 1 ? 24 : 16) & 0xff; }

    __device__ void load_aligned_block(u32 start, u32 *w, u32 one) const {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const Quad quad = ((const Quad *)(bytes + 2 * start))[i];
            w[2 * i] = upper_halves(rounded(quad.words[0], one), rounded(quad.words[1], one));
            w[2 * i + 1] = upper_halves(rounded(quad.words[2], one), rounded(quad.words[3], one));
        }
    }

    __device__ void load_block(u32 start, u32 *w) const {
#pragma unroll
        for (int i = 0; i < 16; i++) w[i] = upper_halves(value(start / 2 + 2 * i), value(start / 2 + 2 * i + 1));
    }
};

// A block that holds the end of the leaf, its padding, or both.
template <class Leaf> static __device__ inline void load_padded_block(Leaf leaf, u32 start, u32 length, u32 *w) {
#pragma unroll
    for (int i = 0; i < 16; i++) {
        w[i] = 0;
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const u32 at = start + 4 * i + j;
            w[i] = w[i] << 8 | (at < length ? leaf.byte(at) : at == length ? 0x80 : 0);
        }
    }
    if (start + 64 >= length + 9) w[15] = 8 * length;
}

static __device__ inline void compress(u32 *state, u32 *w, u32 one) {
    u32 a = state[0], b = state[1], c = state[2], d = state[3];
    u32 e = state[4], f = state[5], g = state[6], h = state[7];
#pragma unroll
    for (int t = 0; t < 64; t++) {
        u32 &word = w[t & 15];
        if (t >= 16) {
            const u32 x = w[(t + 1) & 15], y = w[(t + 14) & 15];
            word = add(w[(t + 9) & 15], word, one);
            word = add(rotate(x, 7) ^ rotate(x, 18) ^ x >> 3, word, one);
            word = add(rotate(y, 17) ^ rotate(y, 19) ^ y >> 10, word, one);
        }
        // What does not depend on the last round is added first, which keeps the chain of rounds short.
        u32 t1 = add(h, add(word, K[t], one), one);
        t1 = add((e & f) ^ (~e & g), t1, one);
        t1 = add(rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25), t1, one);
        const u32 t2 = add(rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22), (a & b) ^ (a & c) ^ (b & c), one);
        h = g, g = f, f = e, e = add(t1, d, one), d = c, c = b, b = a, a = add(t1, t2, one);
    }
    const u32 last[8] = {a, b, c, d, e, f, g, h};
#pragma unroll
    for (int i = 0; i < 8; i++) state[i] = add(last[i], state[i], one);
}

// No range is empty, and they are listed in the order of their first leaves.
template <class Leaf>
static __device__ inline void hash_leaf(const Range *ranges, u64 range_count, u64 leaf_count, u32 *digests, u32 one) {
    const u64 number = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    if (number >= leaf_count) return;
    u64 low = 0, high = range_count;
    while (high - low > 1) {
        const u64 middle = (low + high) / 2;
        if (ranges[middle].first_leaf <= number) low = middle;
        else high = middle;
    }
    const Range range = ranges[low];
    const u64 offset = (number - range.first_leaf) * LEAF;
    const Leaf leaf = {(const u8 *)(range.address + offset * Leaf::GROWTH)};
    const u32 length = range.length - offset < LEAF ? (u32)(range.length - offset) : LEAF;

    u32 state[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
    u32 w[16], start = 0;
    // Nearly every block goes through this loop, whose instructions benches/sass.py counts.
    const u32 aligned_end = (u64)leaf.bytes & 15 ? 0 : length & ~63u;
#pragma unroll 1
    for (; start < aligned_end; start += 64) {
        leaf.load_aligned_block(start, w, one);
        compress(state, w, one);
    }
#pragma unroll 1
    for (; start < length + 9; start += 64) {
        if (start + 64 <= length) leaf.load_block(start, w);
        else load_padded_block(leaf, start, length, w);
        compress(state, w, one);
    }
#pragma unroll
    for (int i = 0; i < 8; i++) digests[8 * number + i] = swap_bytes(state[i]);
}

extern "C" __global__ void hash_leaves(const Range *ranges, u64 range_count, u64 leaf_count, u32 *digests, u64 one) {
    hash_leaf<Stored>(ranges, range_count, leaf_count, digests, (u32)one);
}

extern "C" __global__ void hash_leaves_as_bf16(const Range *ranges, u64 range_count, u64 leaf_count, u32 *digests,
                                               u64 one) {
    hash_leaf<AsBf16>(ranges, range_count, leaf_count, digests, (u32)one);
}
