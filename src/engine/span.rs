//! Ranges of bytes, wherever they lie.

use super::{Computed, SourceFile};

#[derive(Clone, Copy)]
pub enum Span<'a> {
    Memory(&'a [u8]),
    File { file: &'a SourceFile, offset: u64, len: u64 },
    Computed { recipe: &'a dyn Computed, offset: u64, len: u64 },
}

impl<'a> Span<'a> {
    pub fn size(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File { len, .. } | Self::Computed { len, .. } => *len,
        }
    }

    /// Cuts off and returns the first `most` bytes, or all if there are fewer.
    #[must_use]
    pub fn take(&mut self, most: u64) -> Self {
        let (count, mut head) = (most.min(self.size()), *self);
        match self {
            Self::Memory(bytes) => *bytes = &bytes[count as usize..],
            Self::File { offset, len, .. } | Self::Computed { offset, len, .. } => {
                (*offset, *len) = (*offset + count, *len - count);
            }
        }
        match &mut head {
            Self::Memory(bytes) => *bytes = &bytes[..count as usize],
            Self::File { len, .. } | Self::Computed { len, .. } => *len = count,
        }
        head
    }

    /// One range that covers both, if `next` starts where this one ends and neither is in memory.
    pub(super) fn join(&self, next: &Span<'a>) -> Option<Self> {
        match (*self, *next) {
            (Self::File { file, offset, len }, Self::File { file: other, offset: start, len: more })
                if std::ptr::eq(file, other) && offset + len == start =>
            {
                Some(Self::File { file, offset, len: len + more })
            }
            (
                Self::Computed { recipe, offset, len },
                Self::Computed { recipe: other, offset: start, len: more },
            ) if std::ptr::addr_eq(recipe, other) && offset + len == start => {
                Some(Self::Computed { recipe, offset, len: len + more })
            }
            _ => None,
        }
    }

    /// The file that its bytes come from, in the end.
    pub(super) fn file(&self) -> Option<&'a SourceFile> {
        match self {
            Self::Memory(_) => None,
            Self::File { file, .. } => Some(file),
            Self::Computed { recipe, .. } => recipe.source().file(),
        }
    }

    pub(super) fn is_sequential(&self) -> bool {
        !matches!(self, Self::Computed { recipe, .. } if !recipe.is_sequential())
    }
}
