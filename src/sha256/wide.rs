//! SHA-256 with one stream in each 32-bit element of a vector, written once for every width.

use std::hint::black_box;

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
    fn subtract(self, a: Self::V, b: Self::V) -> Self::V;
    fn xor3(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    fn choose(self, e: Self::V, f: Self::V, g: Self::V) -> Self::V;
    fn majority(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    fn rotate(self, vector: Self::V, bits: i32) -> Self::V;
    fn shift(self, vector: Self::V, bits: i32) -> Self::V;
    /// Asks for the cache line at an address, which need not be valid.
    fn prefetch(self, address: *const u8);
}

/// The word of the message schedule that comes 16 after `w[t]`, from a ring of the last 16.
#[inline(always)]
#[allow(clippy::many_single_char_names)] // The names are the standard's.
pub(super) fn next_word<const LANES: usize, S: Vectors<LANES>>(s: S, w: &[S::V; 16], t: usize) -> S::V {
    let (x, y) = (w[(t + 1) % 16], w[(t + 14) % 16]);
    let sigma0 = s.xor3(s.rotate(x, 7), s.rotate(x, 18), s.shift(x, 3));
    let sigma1 = s.xor3(s.rotate(y, 17), s.rotate(y, 19), s.shift(y, 10));
    s.add(s.add(w[t], sigma0), s.add(w[(t + 9) % 16], sigma1))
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
    for index in 0..count {
        let mut w = s.transpose(std::array::from_fn(|lane| &blocks[lane][index]));
        let [mut a, mut b, mut c, mut d, mut e, mut f, mut g, mut h] = state;
        macro_rules! rounds {
            ($constants:ident, $quarter:expr, $extend:literal; $($round:literal)*) => {$(
                let t: usize = $round;
                if t % (64 / LANES) == 0 {
                    let lane = inputs[$quarter * LANES / 4 + t / (64 / LANES)];
                    s.prefetch(lane.as_ptr().wrapping_add(index * BLOCK + AHEAD));
                }
                let early = s.add_first(h, s.add_first(w[t], s.pack([$constants[t]; LANES])));
                let (choice, majority) = (s.choose(e, f, g), s.majority(a, b, c));
                let sum1 = s.xor3(s.rotate(e, 6), s.rotate(e, 11), s.rotate(e, 25));
                let sum0 = s.xor3(s.rotate(a, 2), s.rotate(a, 13), s.rotate(a, 22));
                // The rounds are bound by latency. One more operation than the standard's form leaves
                // only a rotation, an xor and an addition between one `e` or `a` and the next.
                let new_e = s.add_first(s.add_first(s.add_first(early, d), choice), sum1);
                let new_a = s.add_first(s.add_first(s.subtract(new_e, d), majority), sum0);
                (h, g, f, e, d, c, b, a) = (g, f, e, new_e, c, b, a, new_a);
                if $extend {
                    w[t] = next_word(s, &w, t);
                }
            )*};
        }
        // The opaque values keep the constants as operands, and keep this a loop: unrolled, the code
        // is too large to be fetched at full speed.
        let quarters = black_box(&K.0).as_chunks::<16>().0;
        for (quarter, constants) in quarters[..black_box(3)].iter().enumerate() {
            rounds!(constants, quarter, true; 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        }
        let constants = &quarters[3];
        rounds!(constants, 3, false; 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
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
