//! The digests of a set of tensors, and the one digest that stands for them all.

use std::sync::OnceLock;

use super::{Scheme, Tensor, field};
use crate::error::quoted;
use crate::sha256::{Digest, Stream};
use crate::{Error, Result};

/// What the digest's pass has seen of a tensor's values.
#[derive(Clone, Copy)]
pub struct Clues {
    /// False says nothing.
    pub is_finite: bool,
    pub sum: Option<u64>,
}

#[derive(Clone)]
pub struct Table {
    pub scheme: Scheme,
    pub tensors: Vec<Tensor>,
    pub digests: Vec<Digest>,
    pub clues: Vec<Option<Clues>>,
    /// It is found when first needed, so no tensor may be added after that.
    order: OnceLock<Vec<usize>>,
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

impl Table {
    pub fn new(scheme: Scheme) -> Self {
        Self { scheme, tensors: Vec::new(), digests: Vec::new(), clues: Vec::new(), order: OnceLock::new() }
    }

    pub fn push(&mut self, tensor: Tensor, digest: Digest, clues: Option<Clues>) {
        self.tensors.push(tensor);
        self.digests.push(digest);
        self.clues.push(clues);
    }

    /// The tensors' positions, sorted by the UTF-8 bytes of their names.
    pub fn name_order(&self) -> &[usize] {
        self.order.get_or_init(|| {
            let mut order: Vec<_> = (0..self.tensors.len()).collect();
            // Files are mostly in name order within each dtype, and this sort gains from such runs.
            order.sort_by_key(|&at| &self.tensors[at].name);
            order
        })
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        let order = self.name_order();
        order.binary_search_by_key(&name, |&at| &self.tensors[at].name).ok().map(|found| order[found])
    }

    pub(super) fn repeated_name(&self) -> Option<&str> {
        let names = self.name_order().iter().map(|&at| self.tensors[at].name.as_str());
        names.clone().zip(names.skip(1)).find(|(name, next)| name == next).map(|(name, _)| name)
    }

    /// The positions of its tensors that the other lacks or has otherwise, in the order of their names.
    pub fn unlike(&self, other: &Self) -> impl Iterator<Item = usize> {
        let mut theirs = other.name_order().iter().copied().peekable();
        self.name_order().iter().copied().filter(move |&at| {
            let tensor = &self.tensors[at];
            while theirs.next_if(|&next| other.tensors[next].name < tensor.name).is_some() {}
            theirs
                .next_if(|&next| other.tensors[next] == *tensor && other.digests[next] == self.digests[at])
                .is_none()
        })
    }

    pub fn aggregate(&self) -> Result<Digest> {
        let (mut stream, mut pending) = (Stream::default(), Vec::new());
        if self.scheme != Scheme::Strict {
            field(&mut pending, &format!("rxhash/1/{}", self.scheme.name()));
            pending.extend((self.tensors.len() as u64).to_le_bytes());
        }
        if let Some(name) = self.repeated_name().map(quoted) {
            return Err(Error::Format(format!("two tensors are named {name}. Give each its own name.")));
        }
        for &at in self.name_order() {
            let tensor = &self.tensors[at];
            if self.scheme == Scheme::Strict {
                pending.extend(tensor.name.as_bytes());
                pending.extend(hex_digits(&self.digests[at]));
            } else {
                tensor.describe(&mut pending);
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
