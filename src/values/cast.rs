//! Casts between floating dtypes that give the bits of torch's `.to()`.
//!
//! torch goes through float32 and rounds to nearest, ties to even. The bits of a NaN differ among
//! torch's own back ends; these are the bits of its vectorised x86 code.

use super::Vectors;
use super::prefetch::prefetched_chunks;
use crate::error::quoted;
use crate::{Error, Result};

/// A binary float of at most 16 bits.
#[derive(Clone, Copy, PartialEq)]
struct Small {
    exponent_bits: u32,
    mantissa_bits: u32,
    special: Special,
}

#[derive(Clone, Copy, PartialEq)]
enum Special {
    /// The top exponent holds infinity and NaN.
    Ieee,
    /// No infinity. All ones is NaN, and what is too large saturates.
    Finite,
    /// No infinity and no negative zero, whose bits are NaN. The bias is one more.
    UnsignedZero,
}

impl Small {
    const F16: Self = Self { exponent_bits: 5, mantissa_bits: 10, special: Special::Ieee };

    #[inline(always)]
    fn bias(self) -> u32 {
        (1 << (self.exponent_bits - 1)) - u32::from(self.special != Special::UnsignedZero)
    }

    #[inline(always)]
    fn sign_bit(self) -> u32 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    #[inline(always)]
    fn infinity(self) -> u32 {
        self.sign_bit() - (1 << self.mantissa_bits)
    }

    /// A float32 whose last place is worth one subnormal step of this format.
    #[inline(always)]
    fn subnormal_ruler(self) -> f32 {
        f32::from_bits((127 + 24 - self.bias() - self.mantissa_bits) << 23)
    }

    #[inline(always)]
    fn decode(self, bits: u32) -> u32 {
        let (sign, size) =
            (if bits & self.sign_bit() == 0 { 0 } else { 1 << 31 }, bits & (self.sign_bit() - 1));
        let aligned = size << (23 - self.mantissa_bits);
        let ruler = self.subnormal_ruler();
        match self.special {
            Special::UnsignedZero if bits == self.sign_bit() => 0x7f80_0001,
            Special::Finite if size == self.sign_bit() - 1 => sign | 0x7f80_0000 | aligned,
            Special::Ieee if size > self.infinity() => sign | 0x7fc0_0000 | aligned,
            Special::Ieee if size == self.infinity() => sign | 0x7f80_0000,
            _ if size >> self.mantissa_bits == 0 => {
                sign | (f32::from_bits(ruler.to_bits() + size) - ruler).to_bits()
            }
            _ => sign | (aligned + ((127 - self.bias()) << 23)),
        }
    }

    #[inline(always)]
    fn encode(self, bits: u32) -> u32 {
        let (sign, size) = (if bits >> 31 == 0 { 0 } else { self.sign_bit() }, bits & 0x7fff_ffff);
        let (dropped, ones, is_nan) = (23 - self.mantissa_bits, self.sign_bit() - 1, size > 0x7f80_0000);
        let rounded = if size < (128 - self.bias()) << 23 {
            let ruler = self.subnormal_ruler();
            (f32::from_bits(size) + ruler).to_bits() - ruler.to_bits()
        } else {
            round_off(size - ((127 - self.bias()) << 23), dropped)
        };
        match self.special {
            Special::UnsignedZero if rounded > ones => self.sign_bit(),
            Special::UnsignedZero if rounded == 0 => 0,
            Special::UnsignedZero => sign | rounded,
            Special::Ieee if is_nan && self.mantissa_bits == 10 => sign | 0x7e00 | (size >> dropped & 0x3ff),
            _ if is_nan => sign | ones,
            Special::Ieee => sign | rounded.min(self.infinity()),
            Special::Finite => sign | rounded.min(ones - 1),
        }
    }
}

#[inline(always)]
fn round_off(bits: u32, dropped: u32) -> u32 {
    bits.wrapping_add((1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    F64,
    F32,
    Bf16,
    F16,
    Byte(Small),
    /// A bare exponent.
    E8M0,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Float(Format);

impl Float {
    pub const NAMES: [&str; 9] =
        ["F64", "F32", "BF16", "F16", "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0"];

    pub fn named(name: &str) -> Result<Self> {
        let byte = |exponent_bits, special| {
            Format::Byte(Small { exponent_bits, mantissa_bits: 7 - exponent_bits, special })
        };
        Ok(Self(match name {
            "F64" => Format::F64,
            "F32" => Format::F32,
            "BF16" => Format::Bf16,
            "F16" => Format::F16,
            "F8_E4M3" => byte(4, Special::Finite),
            "F8_E5M2" => byte(5, Special::Ieee),
            "F8_E4M3FNUZ" => byte(4, Special::UnsignedZero),
            "F8_E5M2FNUZ" => byte(5, Special::UnsignedZero),
            "F8_E8M0" => Format::E8M0,
            _ => return Err(Error::Setting(format!("{} is not a dtype that can be cast.", quoted(name)))),
        }))
    }

    pub fn width(self) -> usize {
        match self.0 {
            Format::F64 => 8,
            Format::F32 => 4,
            Format::Bf16 | Format::F16 => 2,
            Format::Byte(_) | Format::E8M0 => 1,
        }
    }

    /// Writes what `finish` makes of the bits of each value as a float32.
    #[inline(always)]
    pub(super) fn decode<T>(self, input: &[u8], out: &mut [T], finish: impl Fn(u32) -> T) {
        #[inline(always)]
        fn each<T, const N: usize>(
            input: &[u8],
            (out, finish): (&mut [T], impl Fn(u32) -> T),
            decode: impl Fn([u8; N]) -> u32,
        ) {
            for (value, bytes) in out.iter_mut().zip(input.as_chunks().0) {
                *value = finish(decode(*bytes));
            }
        }
        let singles = (out, finish);
        match self.0 {
            Format::F64 => each(input, singles, |bytes| (f64::from_le_bytes(bytes) as f32).to_bits()),
            Format::F32 => each(input, singles, u32::from_le_bytes),
            Format::Bf16 => each(input, singles, |bytes| u32::from(u16::from_le_bytes(bytes)) << 16),
            Format::F16 => each(input, singles, |bytes| Small::F16.decode(u16::from_le_bytes(bytes).into())),
            Format::Byte(small) => each(input, singles, |[byte]| small.decode(byte.into())),
            Format::E8M0 => each(input, singles, |[byte]| match byte {
                0 => 0x0040_0000,
                255 => 0x7f80_0001,
                _ => u32::from(byte) << 23,
            }),
        }
    }

    #[inline(always)]
    fn encode(self, singles: &[[u8; 4]], output: &mut [u8], bf16_nan: u16) {
        #[inline(always)]
        fn each<const N: usize>(singles: &[[u8; 4]], output: &mut [u8], encode: impl Fn(u32) -> [u8; N]) {
            for (bytes, single) in output.as_chunks_mut().0.iter_mut().zip(singles) {
                *bytes = encode(u32::from_le_bytes(*single));
            }
        }
        match self.0 {
            Format::F64 => each(singles, output, |bits| f64::from(f32::from_bits(bits)).to_le_bytes()),
            Format::F32 => each(singles, output, u32::to_le_bytes),
            Format::Bf16 => each(singles, output, |bits| {
                (if f32::from_bits(bits).is_nan() { bf16_nan } else { round_off(bits, 16) as u16 })
                    .to_le_bytes()
            }),
            Format::F16 => each(singles, output, |bits| (Small::F16.encode(bits) as u16).to_le_bytes()),
            Format::Byte(small) => each(singles, output, |bits| [small.encode(bits) as u8]),
            Format::E8M0 => each(singles, output, |bits| {
                let size = bits & 0x7fff_ffff;
                let half = if size >> 23 == 0 { 0x3f_ffff } else { 0x40_0000 };
                [((size + half) >> 23).min(255) as u8]
            }),
        }
    }

    /// Writes `input`, which holds values of this dtype, to `output` as values of dtype `to`.
    pub fn cast(self, vectors: Vectors, input: &[u8], to: Self, output: &mut [u8]) {
        const STEP: usize = 1024;
        assert_eq!(input.len() * to.width(), output.len() * self.width());
        let bf16_nan = if matches!(self.0, Format::F32 | Format::F64) { 0xffff } else { 0x7fc0 };
        vectors.run(
            #[inline(always)]
            || match (self.0, to.0) {
                (Format::F64, Format::F64) => output.copy_from_slice(input),
                (Format::F32, _) => {
                    for (input, output) in
                        prefetched_chunks(input, STEP).zip(output.chunks_mut(STEP / 4 * to.width()))
                    {
                        to.encode(input.as_chunks().0, output, bf16_nan);
                    }
                }
                _ => {
                    let mut singles = [[0; 4]; STEP];
                    let outputs = output.chunks_mut(STEP * to.width());
                    for (input, output) in input.chunks(STEP * self.width()).zip(outputs) {
                        self.decode(input, &mut singles, u32::to_le_bytes);
                        to.encode(&singles, output, bf16_nan);
                    }
                }
            },
        );
    }
}
