//! SHA-256 with one stream in each 32-bit element of a vector, written once for every width.

use super::{BLOCK, K, State};

/// The operations of one instruction set, on vectors of `LANES` words.
///
/// A value of an implementing type proves that the CPU has those instructions, so its methods
/// are safe.
pub(super) trait Vectors<const LANES: usize>: Copy {
    type V: Copy;

    fn pack(self, words: [u32; LANES]) -> Self::V;
    fn unpack(self, vector: Self::V) -> [u32; LANES];
    /// Word `i` of every lane's block, read as big-endian, in vector `i`.
    fn transpose(self, blocks: [&[u8; BLOCK]; LANES]) -> [Self::V; 16];
    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    /// The same sum, but the compiler may not regroup it with the sums around it.
    fn add_first(self, a: Self::V, b: Self::V) -> Self::V;
    fn xor3(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    fn choose(self, e: Self::V, f: Self::V, g: Self::V) -> Self::V;
    fn majority(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    fn rotate(self, vector: Self::V, bits: i32) -> Self::V;
    fn shift(self, vector: Self::V, bits: i32) -> Self::V;
    /// Asks for the cache line at an address, which need not be valid.
    fn prefetch(self, address: *const u8);
}

/// How far ahead of each lane to fetch. Hardware prefetchers don't keep up with this many streams.
const AHEAD: usize = 6 * BLOCK;

#[inline(always)]
#[allow(clippy::many_single_char_names)] // The names are the standard's.
pub(super) fn compress<const LANES: usize, S: Vectors<LANES>>(s: S, states: &mut [State], inputs: &[&[u8]]) {
    let count = inputs[0].len() / BLOCK;
    let blocks: [&[[u8; BLOCK]]; LANES] = std::array::from_fn(|lane| &inputs[lane].as_chunks().0[..count]);
    let mut state = [s.pack([0; LANES]); 8];
    for (word, vector) in state.iter_mut().enumerate() {
        *vector = s.pack(std::array::from_fn(|lane| states[lane][word]));
    }
    // Read through an opaque reference, a constant is an operand of its addition. Otherwise the
    // compiler builds all 64 vectors ahead of the loop and keeps them on the stack.
    let constants = std::hint::black_box(&K.0);
    for index in 0..count {
        let mut w = s.transpose(std::array::from_fn(|lane| &blocks[lane][index]));
        let [mut a, mut b, mut c, mut d, mut e, mut f, mut g, mut h] = state;
        macro_rules! rounds {
            ($($round:literal)*) => {$(
                let t: usize = $round;
                if t % (64 / LANES) == 0 {
                    s.prefetch(blocks[t / (64 / LANES)][index].as_ptr().wrapping_add(AHEAD));
                }
                let early = s.add_first(h, s.add_first(w[t % 16], s.pack([constants[t]; LANES])));
                let chosen = s.add_first(early, s.choose(e, f, g));
                let t1 = s.add_first(chosen, s.xor3(s.rotate(e, 6), s.rotate(e, 11), s.rotate(e, 25)));
                let t2 = s.add_first(s.majority(a, b, c), s.xor3(s.rotate(a, 2), s.rotate(a, 13), s.rotate(a, 22)));
                (h, g, f, e, d, c, b, a) = (g, f, e, s.add(d, t1), c, b, a, s.add(t1, t2));
                if t < 48 {
                    let (x, y) = (w[(t + 1) % 16], w[(t + 14) % 16]);
                    let sigma0 = s.xor3(s.rotate(x, 7), s.rotate(x, 18), s.shift(x, 3));
                    let sigma1 = s.xor3(s.rotate(y, 17), s.rotate(y, 19), s.shift(y, 10));
                    w[t % 16] = s.add(s.add(w[t % 16], sigma0), s.add(w[(t + 9) % 16], sigma1));
                }
            )*};
        }
        rounds!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);
        rounds!(32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63);
        for (total, new) in state.iter_mut().zip([a, b, c, d, e, f, g, h]) {
            *total = s.add(*total, new);
        }
    }
    for (word, vector) in state.into_iter().enumerate() {
        for (state, value) in states.iter_mut().zip(s.unpack(vector)) {
            state[word] = value;
        }
    }
}
