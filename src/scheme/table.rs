//! The digests of a set of tensors, and the one digest that stands for them all.

use super::{Scheme, Tensor};
use crate::error::quoted;
use crate::sha256::{Digest, Stream};
use crate::{Error, Result};

pub struct Table {
    pub scheme: Scheme,
    pub tensors: Vec<Tensor>,
    pub digests: Vec<Digest>,
}

fn hex_digits(digest: &Digest) -> [u8; 64] {
    let digit = |nibble: u8| nibble + if nibble < 10 { b'0' } else { b'a' - 10 };
    let mut digits = [0; 64];
    for (pair, byte) in digits.as_chunks_mut().0.iter_mut().zip(digest) {
        *pair = [digit(byte >> 4), digit(byte & 15)];
    }
    digits
}

pub fn hex(digest: &Digest) -> String {
    String::from_utf8(hex_digits(digest).into()).expect("hex digits are ASCII")
}

pub fn from_hex(text: &str) -> Option<Digest> {
    let (pairs, []) = text.as_bytes().as_chunks::<2>() else { return None };
    let pairs: &[_; 32] = pairs.try_into().ok()?;
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let mut digest = [0; 32];
    for (byte, [high, low]) in digest.iter_mut().zip(pairs) {
        *byte = (digit(*high)? << 4 | digit(*low)?) as u8;
    }
    Some(digest)
}

fn field(out: &mut Vec<u8>, text: &str) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

impl Table {
    /// The tensors' positions, sorted by the UTF-8 bytes of their names.
    fn name_order(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.tensors.len()).collect();
        // Files are mostly in name order within each dtype, and this sort gains from such runs.
        order.sort_by_key(|&at| &self.tensors[at].name);
        order
    }

    pub fn aggregate(&self) -> Result<Digest> {
        let (mut stream, mut pending) = (Stream::default(), Vec::new());
        if self.scheme != Scheme::Strict {
            field(&mut pending, &format!("rxhash/1/{}", self.scheme.name()));
            pending.extend((self.tensors.len() as u64).to_le_bytes());
        }
        let mut previous = None;
        for at in self.name_order() {
            let tensor = &self.tensors[at];
            if previous.replace(&tensor.name) == Some(&tensor.name) {
                let name = quoted(&tensor.name);
                return Err(Error::Format(format!("two tensors are named {name}. Give each its own name.")));
            }
            if self.scheme == Scheme::Strict {
                pending.extend(tensor.name.as_bytes());
                pending.extend(hex_digits(&self.digests[at]));
            } else {
                field(&mut pending, &tensor.name);
                field(&mut pending, &tensor.dtype);
                pending.extend((tensor.shape.len() as u64).to_le_bytes());
                for size in &tensor.shape {
                    pending.extend(size.to_le_bytes());
                }
                pending.extend(self.digests[at]);
            }
            if pending.len() >= 1 << 14 {
                stream.update(&pending);
                pending.clear();
            }
        }
        stream.update(&pending);
        Ok(stream.digest())
    }
}
