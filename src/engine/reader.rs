//! Brings the bytes of spans into a buffer, unless they are in memory already.

use std::fs::File;
use std::sync::Arc;

use super::file::read_exact_at;
use super::{SourceFile, Span};
use crate::Result;

/// One thread's or lane's means of reading: a buffer that it reuses, and the file it read last.
#[derive(Default)]
pub struct Reader<'a> {
    buffer: Vec<u8>,
    open: Option<(&'a SourceFile, Arc<File>)>,
    /// Reads what computed bytes are made from.
    inner: Option<Box<Self>>,
}

impl<'a> Reader<'a> {
    /// The bytes of a span. Memory is not copied.
    pub fn read(&mut self, span: Span<'a>) -> Result<&[u8]> {
        if let Span::Memory(bytes) = span { Ok(bytes) } else { self.read_all(&[span]) }
    }

    /// The bytes of those spans that are not in memory, end to end. Neighbours take one read.
    pub(super) fn read_all(&mut self, spans: &[Span<'a>]) -> Result<&[u8]> {
        let mut spans = spans.iter().copied().filter(|span| !matches!(span, Span::Memory(_))).peekable();
        let len = spans.clone().map(|span| span.size() as usize).sum::<usize>();
        if len == 0 {
            return Ok(&[]);
        }
        let mut buffer = std::mem::take(&mut self.buffer);
        // Blocks that start on a cache line are copied and loaded faster.
        if buffer.len() < len + 64 {
            buffer = vec![0; len.next_multiple_of(1 << 16) + 64];
        }
        let start = buffer.as_ptr().addr().wrapping_neg() % 64;
        let mut rest = &mut buffer[start..start + len];
        while let Some(mut run) = spans.next() {
            while let Some(longer) = spans.peek().and_then(|next| run.join(next)) {
                (run, _) = (longer, spans.next());
            }
            self.read_into(run, rest.split_off_mut(..run.size() as usize).expect("the buffer holds all"))?;
        }
        self.buffer = buffer;
        Ok(&self.buffer[start..start + len])
    }

    /// Writes the bytes of a span to `out`, which is as long.
    pub fn read_into(&mut self, span: Span<'a>, out: &mut [u8]) -> Result<()> {
        match span {
            Span::Memory(bytes) => out.copy_from_slice(bytes),
            Span::Computed { recipe, offset, .. } => {
                recipe.fill(offset, out, self.inner.get_or_insert_default())?;
            }
            Span::File { file, offset, .. } => {
                let handle = match &mut self.open {
                    Some((last, handle)) if std::ptr::eq(*last, file) => handle,
                    other => &mut other.insert((file, file.open()?)).1,
                };
                read_exact_at(handle, out, offset).map_err(|error| file.failed(error))?;
            }
        }
        Ok(())
    }
}
