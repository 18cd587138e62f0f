//! Reads the numbers, strings and metadata values that a GGUF header is made of.

use super::{MAX_HEADER, Stop, damaged};
use crate::scheme::hex;
use crate::sha256::Stream;

/// A longer array, such as a vocabulary, is kept only as a description with its digest.
pub(super) const MAX_ITEMS: u64 = 256;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "python", derive(pyo3::IntoPyObject))]
pub enum Value {
    Unsigned(u64),
    Signed(i64),
    Float(f64),
    Bool(bool),
    Text(String),
    Items(Vec<Value>),
}

pub(super) struct Cursor<'a> {
    bytes: &'a [u8],
    pub position: usize,
}

/// Stands for bytes that are too many to keep, or are no text, so that they can still be compared.
fn described(what: &str, bytes: &[u8]) -> Value {
    let mut stream = Stream::default();
    stream.update(bytes);
    Value::Text(format!("<{what}, SHA-256 {}>", hex(&stream.digest())))
}

/// The bytes of one value of a type whose values are all equally long.
fn width(kind: u32) -> Result<u64, Stop> {
    match kind {
        0 | 1 | 7 => Ok(1),
        2 | 3 => Ok(2),
        4..=6 => Ok(4),
        10..=12 => Ok(8),
        _ => Err(damaged(format!("its metadata has a value of the unknown type {kind}"))),
    }
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    pub fn take(&mut self, count: u64) -> Result<&'a [u8], Stop> {
        let end = (self.position as u64).saturating_add(count);
        if end > MAX_HEADER {
            return Err(damaged(format!("its header is longer than the limit of {MAX_HEADER} bytes")));
        }
        let taken = self.bytes.get(self.position..end as usize).ok_or(Stop::NeedsMore)?;
        self.position = end as usize;
        Ok(taken)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Stop> {
        Ok(self.take(N as u64)?.try_into().expect("N bytes were taken"))
    }

    pub fn u32(&mut self) -> Result<u32, Stop> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Stop> {
        self.array().map(u64::from_le_bytes)
    }

    fn string(&mut self) -> Result<&'a [u8], Stop> {
        let len = self.u64()?;
        self.take(len)
    }

    /// The name of a key or of a tensor.
    pub fn name(&mut self) -> Result<&'a str, Stop> {
        str::from_utf8(self.string()?).map_err(|_| damaged("a name in its header is not UTF-8"))
    }

    /// A value with its type in front. An array of more than `max_items` is only described.
    pub fn value(&mut self, max_items: u64) -> Result<Value, Stop> {
        match self.u32()? {
            ARRAY => self.items(max_items),
            kind => self.single(kind),
        }
    }

    fn single(&mut self, kind: u32) -> Result<Value, Stop> {
        if kind == STRING {
            let bytes = self.string()?;
            let text = str::from_utf8(bytes).map(|text| Value::Text(text.into()));
            return Ok(text.unwrap_or_else(|_| described("bytes", bytes)));
        }
        let (mut padded, width) = ([0; 8], width(kind)?);
        padded[..width as usize].copy_from_slice(self.take(width)?);
        let (bits, unused) = (u64::from_le_bytes(padded), 64 - 8 * width);
        Ok(match kind {
            0 | 2 | 4 | 10 => Value::Unsigned(bits),
            1 | 3 | 5 | 11 => Value::Signed((bits << unused).cast_signed() >> unused),
            // The way through text gives the 0.00001 that was meant, and not 0.000009999999747.
            6 => Value::Float(f32::from_bits(bits as u32).to_string().parse().expect("it is a float's text")),
            7 => Value::Bool(bits != 0),
            _ => Value::Float(f64::from_bits(bits)),
        })
    }

    fn items(&mut self, max_items: u64) -> Result<Value, Stop> {
        let start = self.position;
        let (kind, count) = (self.u32()?, self.u64()?);
        if kind == ARRAY {
            let text = "its metadata has an array of arrays, which llama.cpp does not read either. \
                        Write the file again without that key.";
            return Err(Stop::Invalid(text.into()));
        }
        if count <= max_items {
            return (0..count).map(|_| self.single(kind)).collect::<Result<_, _>>().map(Value::Items);
        }
        if kind == STRING {
            (0..count).try_for_each(|_| self.string().map(drop))?;
        } else {
            self.take(count.saturating_mul(width(kind)?))?;
        }
        Ok(described(&format!("{count} items"), &self.bytes[start..self.position]))
    }
}
