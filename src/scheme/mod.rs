//! The digest definitions: `tree`, `flat` and `strict`.

mod hasher;
mod json;
mod table;

use std::borrow::Cow;
use std::fmt::Write;

pub use hasher::Hasher;
use smallvec::SmallVec;
pub use table::{Clues, Table, from_hex, hex};

use crate::error::quoted;
use crate::{Error, Result, dtype};

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Scheme {
    Tree,
    Flat,
    Strict,
}

impl Scheme {
    pub const ALL: [Self; 3] = [Self::Tree, Self::Flat, Self::Strict];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tree => "tree",
            Self::Flat => "flat",
            Self::Strict => "strict",
        }
    }

    pub fn named(name: &str) -> Result<Self> {
        let unknown =
            || Error::Setting(format!("{} is not a scheme. Use tree, flat or strict.", quoted(name)));
        Self::ALL.into_iter().find(|scheme| scheme.name() == name).ok_or_else(unknown)
    }
}

pub type Shape = SmallVec<[u64; 2]>;

/// What a digest says of a tensor apart from its bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub name: String,
    pub dtype: Cow<'static, str>,
    pub shape: Shape,
    pub nbytes: u64,
}

fn field(out: &mut Vec<u8>, text: &str) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

impl Tensor {
    /// Writes its name, dtype and shape as the digest of a whole table has them.
    pub fn describe(&self, out: &mut Vec<u8>) {
        field(out, &self.name);
        field(out, &self.dtype);
        out.extend((self.shape.len() as u64).to_le_bytes());
        for size in &self.shape {
            out.extend(size.to_le_bytes());
        }
    }

    /// torch packs two F4 values into each element of the last axis, which must then be of even length.
    pub fn torch_shape(&self) -> Option<Shape> {
        let mut shape = self.shape.clone();
        if self.dtype == "F4" {
            *shape.last_mut().filter(|last| last.is_multiple_of(2))? /= 2;
        }
        Some(shape)
    }

    /// Writes what `strict` hashes ahead of the bytes. `dtype_text` is torch's when not given.
    fn strict_prefix(&self, dtype_text: Option<&str>, out: &mut String) -> Result<()> {
        let no_torch_type = || {
            Error::Format(format!(
                "tensor {} of dtype {} has no torch equivalent, which the strict scheme needs. Use the tree or flat scheme.",
                quoted(&self.name),
                quoted(&self.dtype)
            ))
        };
        out.push_str(&self.name);
        if let Some(text) = dtype_text {
            out.push_str(text);
        } else {
            out.push_str("torch.");
            out.push_str(dtype::find(&self.dtype).and_then(|dtype| dtype.torch).ok_or_else(no_torch_type)?);
        }
        let shape = self.torch_shape().ok_or_else(no_torch_type)?;
        out.push('(');
        for (axis, size) in shape.iter().enumerate() {
            let _ = write!(out, "{}{size}", if axis == 0 { "" } else { ", " });
        }
        out.push_str(if shape.len() == 1 { ",)" } else { ")" });
        Ok(())
    }
}
