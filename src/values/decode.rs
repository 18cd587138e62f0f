//! Reads a tensor's elements as float32 or float64, a cache-sized chunk at a time.

use super::cast::Float;
use crate::error::quoted;
use crate::{Error, Result};

/// How many elements are decoded at once.
pub(super) const CHUNK: usize = 1024;
/// How many sums run side by side, so that they fill vectors.
pub(super) const LANES: usize = 8;
/// The squares of smaller values may underflow, so those take the slow way.
pub(super) const TINY: f64 = 1e-140;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Float(Float),
    Signed,
    Unsigned,
    Complex(Float),
}

/// A dtype whose elements are numbers.
#[derive(Clone, Copy, PartialEq)]
pub struct Number {
    kind: Kind,
    pub width: usize,
}

/// One element, with nothing lost.
#[derive(Clone, Copy)]
pub(super) enum Exact {
    Integer(i128),
    Complex(f64, f64),
}

impl Exact {
    pub fn parts(self) -> (f64, f64) {
        match self {
            Self::Integer(value) => (value as f64, 0.0),
            Self::Complex(real, imaginary) => (real, imaginary),
        }
    }

    pub fn is_nan(self) -> bool {
        self.parts().0.is_nan() || self.parts().1.is_nan()
    }

    pub fn is_infinite(self) -> bool {
        self.parts().0.is_infinite() || self.parts().1.is_infinite()
    }

    pub fn magnitude(self) -> f64 {
        self.parts().0.hypot(self.parts().1)
    }

    pub fn distance(self, other: Self) -> f64 {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => (a - b).abs() as f64,
            _ => (self.parts().0 - other.parts().0).hypot(self.parts().1 - other.parts().1),
        }
    }
}

impl Number {
    pub fn named(name: &str) -> Result<Self> {
        let (kind, width) = match name {
            "BOOL" | "U8" => (Kind::Unsigned, 1),
            "U16" => (Kind::Unsigned, 2),
            "U32" => (Kind::Unsigned, 4),
            "U64" => (Kind::Unsigned, 8),
            "I8" => (Kind::Signed, 1),
            "I16" => (Kind::Signed, 2),
            "I32" => (Kind::Signed, 4),
            "I64" => (Kind::Signed, 8),
            "C32" => (Kind::Complex(Float::named("F16")?), 4),
            "C64" => (Kind::Complex(Float::named("F32")?), 8),
            "C128" => (Kind::Complex(Float::named("F64")?), 16),
            _ => {
                let unknown = |_| Error::Setting(format!("{} is not a dtype of numbers.", quoted(name)));
                let float = Float::named(name).map_err(unknown)?;
                (Kind::Float(float), float.width())
            }
        };
        Ok(Self { kind, width })
    }

    /// Whether float64 holds each value exactly, which the vector loops rely on.
    pub(super) fn is_narrow(self) -> bool {
        match self.kind {
            Kind::Float(_) => true,
            Kind::Signed | Kind::Unsigned => self.width <= 4,
            Kind::Complex(_) => false,
        }
    }

    /// Whether float32 holds each value exactly.
    pub(super) fn is_single(self) -> bool {
        matches!(self.kind, Kind::Float(_)) && self.width <= 4
    }

    /// As [`Self::decode`], for a dtype that [`Self::is_single`].
    #[inline(always)]
    pub(super) fn decode_singles(self, input: &[u8], out: &mut [f32; CHUNK]) {
        let Kind::Float(float) = self.kind else { unreachable!("only floats are singles") };
        float.decode(input, out, f32::from_bits);
        out[input.len() / self.width..].fill(0.0);
    }

    /// Writes the values of a narrow dtype to the start of `out`, and zeros to the rest.
    #[inline(always)]
    pub(super) fn decode(self, input: &[u8], out: &mut [f64; CHUNK]) {
        #[inline(always)]
        fn each<const N: usize>(input: &[u8], out: &mut [f64], value: impl Fn([u8; N]) -> f64) {
            for (out, bytes) in out.iter_mut().zip(input.as_chunks().0) {
                *out = value(*bytes);
            }
        }
        match (self.kind, self.width) {
            (Kind::Float(_), 8) => each(input, out, f64::from_le_bytes),
            (Kind::Float(float), _) => float.decode(input, out, |bits| f32::from_bits(bits).into()),
            (Kind::Signed, 1) => each(input, out, |bytes| i8::from_le_bytes(bytes).into()),
            (Kind::Signed, 2) => each(input, out, |bytes| i16::from_le_bytes(bytes).into()),
            (Kind::Signed, _) => each(input, out, |bytes| i32::from_le_bytes(bytes).into()),
            (_, 1) => each(input, out, |bytes| u8::from_le_bytes(bytes).into()),
            (_, 2) => each(input, out, |bytes| u16::from_le_bytes(bytes).into()),
            _ => each(input, out, |bytes| u32::from_le_bytes(bytes).into()),
        }
        out[input.len() / self.width..].fill(0.0);
    }

    /// One element of any dtype.
    pub(super) fn exact(self, bytes: &[u8]) -> Exact {
        let real = |float: Float, bytes: &[u8]| {
            let mut out = [0.0];
            float.decode(bytes, &mut out, |bits| f32::from_bits(bits).into());
            bytes.try_into().map_or(out[0], f64::from_le_bytes)
        };
        match self.kind {
            Kind::Float(float) => Exact::Complex(real(float, bytes), 0.0),
            Kind::Complex(float) => {
                let (first, second) = bytes.split_at(float.width());
                Exact::Complex(real(float, first), real(float, second))
            }
            Kind::Signed | Kind::Unsigned => {
                let mut wide =
                    [if self.kind == Kind::Signed && bytes[self.width - 1] > 127 { 255 } else { 0 }; 16];
                wide[..self.width].copy_from_slice(bytes);
                Exact::Integer(i128::from_le_bytes(wide))
            }
        }
    }
}
