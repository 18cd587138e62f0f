//! Bytes that are made as they are hashed, so that a cast or a transpose needs no second tensor.

use super::{Reader, Span};
use crate::Result;
use crate::values::{Float, Layout, Vectors};

/// Owns or borrows a range of bytes.
pub trait HasSpan: Sync {
    fn span(&self) -> Span<'_>;
}

impl HasSpan for Span<'_> {
    fn span(&self) -> Span<'_> {
        *self
    }
}

pub trait Computed: Sync {
    /// The bytes that it is made from.
    fn source(&self) -> Span<'_>;

    /// Writes its bytes from `offset` on to `out`. Both ends lie between elements.
    fn fill<'a>(&'a self, offset: u64, out: &mut [u8], reader: &mut Reader<'a>) -> Result<()>;

    /// Whether it reads its source in order, so that many small fills cost no more than a large one.
    fn is_sequential(&self) -> bool;
}

/// Its source in another floating dtype.
pub struct Cast<S> {
    pub source: S,
    pub from: Float,
    pub to: Float,
}

impl<S: HasSpan> Computed for Cast<S> {
    fn source(&self) -> Span<'_> {
        self.source.span()
    }

    fn fill<'a>(&'a self, offset: u64, out: &mut [u8], reader: &mut Reader<'a>) -> Result<()> {
        let in_source = |bytes: u64| bytes / self.to.width() as u64 * self.from.width() as u64;
        let mut source = self.source.span();
        let _ = source.take(in_source(offset));
        self.from.cast(Vectors::best(), reader.read(source.take(in_source(out.len() as u64)))?, self.to, out);
        Ok(())
    }

    fn is_sequential(&self) -> bool {
        self.source.span().is_sequential()
    }
}

/// The elements of a strided view of memory.
pub struct Gather<S> {
    pub storage: S,
    pub layout: Layout,
}

impl<S: HasSpan> Computed for Gather<S> {
    fn source(&self) -> Span<'_> {
        self.storage.span()
    }

    fn fill<'a>(&'a self, offset: u64, out: &mut [u8], reader: &mut Reader<'a>) -> Result<()> {
        self.layout.gather(Vectors::best(), reader.read(self.storage.span())?, offset as usize, out);
        Ok(())
    }

    fn is_sequential(&self) -> bool {
        false
    }
}
