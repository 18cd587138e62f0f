//! What a digest's pass can learn of bytes while they are in the cache, whatever their dtype is.

use super::Vectors;

#[derive(Clone, Copy, Default, Debug, PartialEq)]
pub struct Glance {
    /// For each place in eight bytes, the largest 16-bit word without its sign. Those hold the exponents.
    top: [u16; 4],
    /// The sum of all nibbles, which no order of the elements or of packed codes can change.
    pub sum: u64,
}

impl Glance {
    /// The bytes start at an element.
    pub fn at(vectors: Vectors, bytes: &[u8]) -> Self {
        vectors.run(
            #[inline(always)]
            || {
                let (mut tops, mut sum) = ([0u16; 32], 0);
                let mut see = |blocks: &[[u8; 64]]| {
                    // Each byte adds at most 30, so the 16-bit sums of a part can't overflow.
                    let mut sums = [0u16; 32];
                    for block in blocks {
                        for (lane, pair) in block.as_chunks().0.iter().enumerate() {
                            let word = u16::from_le_bytes(*pair);
                            tops[lane] = tops[lane].max(word & 0x7fff);
                            let nibbles = (word & 0x0f0f) + (word >> 4 & 0x0f0f);
                            sums[lane] = sums[lane].wrapping_add(nibbles.wrapping_mul(0x0101) >> 8);
                        }
                    }
                    sum += sums.iter().map(|&each| u64::from(each)).sum::<u64>();
                };
                let (blocks, rest) = bytes.as_chunks();
                let mut last = [0; 64];
                last[..rest.len()].copy_from_slice(rest);
                for part in blocks.chunks(1024).chain([std::slice::from_ref(&last)]) {
                    see(part);
                }
                let top = |place| tops.iter().skip(place).step_by(4).copied().max().unwrap_or(0);
                Self { top: std::array::from_fn(top), sum }
            },
        )
    }

    pub fn add(&mut self, other: Self) {
        self.top = std::array::from_fn(|place| self.top[place].max(other.top[place]));
        self.sum += other.sum;
    }

    /// Whether it proves that elements of this dtype hold no NaN and no infinity.
    pub fn is_finite(&self, dtype: &str) -> bool {
        let [first, second, third, fourth] = self.top;
        match dtype {
            "BF16" => first.max(second).max(third).max(fourth) < 0x7f80,
            "F16" => first.max(second).max(third).max(fourth) < 0x7c00,
            "F32" => second.max(fourth) < 0x7f80,
            "F64" => fourth < 0x7ff0,
            _ => matches!(dtype, "BOOL" | "U8" | "I8" | "U16" | "I16" | "U32" | "I32" | "U64" | "I64"),
        }
    }
}
