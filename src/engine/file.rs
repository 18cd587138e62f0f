//! Byte ranges, and reading them from files that may change under us.
//!
//! Files are read, never mapped: a mapped file that shrinks kills the process with SIGBUS.

use std::fs::{File, Metadata};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::SystemTime;

use crate::{Error, Result};

/// What a write to a file, or its replacement, would alter.
#[derive(PartialEq)]
struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    /// The inode and its change time, which a writer can't set back.
    #[cfg(unix)]
    inode: (u64, i64, i64),
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;
        Self {
            len: metadata.len(),
            modified: metadata.modified().ok(),
            #[cfg(unix)]
            inode: (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

/// A regular file as it was when first seen. It is open only while a [`Reader`] uses it, so a
/// checkpoint may have more shards than a process has descriptors.
pub struct SourceFile {
    path: PathBuf,
    stamp: Stamp,
    handle: Mutex<Weak<File>>,
}

impl SourceFile {
    pub fn new(path: PathBuf) -> Result<Self> {
        // Opening a named pipe would block, so look before opening.
        let opened = std::fs::metadata(&path)
            .and_then(|found| if found.is_file() { File::open(&path)?.metadata() } else { Ok(found) });
        match opened {
            Ok(found) if found.is_file() => {
                Ok(Self { path, stamp: Stamp::of(&found), handle: Mutex::default() })
            }
            Ok(_) => Err(Error::Format("it is not a regular file. Give the path of a file.".into())
                .about(&path.to_string_lossy())),
            Err(source) => Err(Error::Io { path, source }),
        }
    }

    pub fn size(&self) -> u64 {
        self.stamp.len
    }

    pub fn name(&self) -> std::borrow::Cow<'_, str> {
        self.path.to_string_lossy()
    }

    /// Fails if the file is no longer as it was. Call it after reading, before trusting the bytes.
    pub fn check_unchanged(&self) -> Result<()> {
        // Opening makes a network file system drop the attributes that it has cached.
        let now = File::open(&self.path).and_then(|file| file.metadata());
        match now {
            Ok(metadata) if Stamp::of(&metadata) == self.stamp => Ok(()),
            Ok(_) => Err(self.changed()),
            Err(error) => Err(self.failed(error)),
        }
    }

    fn changed(&self) -> Error {
        let text =
            "the file changed while it was being read. Wait until its writer has finished, then try again.";
        Error::Format(text.into()).about(&self.name())
    }

    fn failed(&self, source: io::Error) -> Error {
        match source.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::NotFound => self.changed(),
            _ => Error::Io { path: self.path.clone(), source },
        }
    }

    fn open(&self) -> Result<Arc<File>> {
        let mut shared = self.handle.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(file) = shared.upgrade() {
            return Ok(file);
        }
        let file = Arc::new(File::open(&self.path).map_err(|error| self.failed(error))?);
        if Stamp::of(&file.metadata().map_err(|error| self.failed(error))?) != self.stamp {
            return Err(self.changed());
        }
        // With the usual read-ahead, a cold disk idles while the threads hash, which halves the rate.
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fadvise(&*file, 0, None, rustix::fs::Advice::Sequential);
        *shared = Arc::downgrade(&file);
        Ok(file)
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
    while !buffer.is_empty() {
        match std::os::windows::fs::FileExt::seek_read(file, buffer, offset)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => (buffer, offset) = (&mut buffer[count..], offset + count as u64),
        }
    }
    Ok(())
}

/// A range of bytes.
#[derive(Clone, Copy)]
pub enum Span<'a> {
    Memory(&'a [u8]),
    File { file: &'a SourceFile, offset: u64, len: u64 },
}

impl<'a> Span<'a> {
    pub fn size(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File { len, .. } => *len,
        }
    }

    /// Cuts off and returns the first `most` bytes, or all if there are fewer.
    #[must_use]
    pub fn take(&mut self, most: u64) -> Self {
        let count = most.min(self.size());
        match self {
            Self::Memory(bytes) => {
                let (head, rest) = bytes.split_at(count as usize);
                *bytes = rest;
                Self::Memory(head)
            }
            Self::File { file, offset, len } => {
                let head = Self::File { file, offset: *offset, len: count };
                (*offset, *len) = (*offset + count, *len - count);
                head
            }
        }
    }

    /// One range of a file that covers both, if `next` starts where this one ends.
    pub(super) fn join(&self, next: &Span<'a>) -> Option<Self> {
        match (*self, *next) {
            (Self::File { file, offset, len }, Self::File { file: other, offset: start, len: more })
                if std::ptr::eq(file, other) && offset + len == start =>
            {
                Some(Self::File { file, offset, len: len + more })
            }
            _ => None,
        }
    }
}

/// One thread's or lane's means of reading: a buffer that it reuses, and the file it read last.
#[derive(Default)]
pub struct Reader<'a> {
    buffer: Vec<u8>,
    open: Option<(&'a SourceFile, Arc<File>)>,
}

impl<'a> Reader<'a> {
    /// The bytes of a span. Memory is not copied.
    pub fn read(&mut self, span: Span<'a>) -> Result<&[u8]> {
        let (file, offset, len) = match span {
            Span::Memory(bytes) => return Ok(bytes),
            Span::File { file, offset, len } => (file, offset, len as usize),
        };
        // Blocks that start on a cache line are copied and loaded faster.
        if self.buffer.len() < len + 64 {
            self.buffer = vec![0; (len + 64).next_multiple_of(1 << 16)];
        }
        let start = self.buffer.as_ptr().addr().wrapping_neg() % 64;
        let mut buffer = std::mem::take(&mut self.buffer);
        let outcome = self.read_into(file, offset, &mut buffer[start..start + len]);
        self.buffer = buffer;
        outcome.map(|()| &self.buffer[start..start + len])
    }

    pub fn read_into(&mut self, file: &'a SourceFile, offset: u64, out: &mut [u8]) -> Result<()> {
        let handle = match &mut self.open {
            Some((last, handle)) if std::ptr::eq(*last, file) => handle,
            other => &mut other.insert((file, file.open()?)).1,
        };
        read_exact_at(handle, out, offset).map_err(|error| file.failed(error))
    }
}

/// Checks, once each, the files that the spans were read from.
pub(super) fn check_files<'a>(spans: impl Iterator<Item = &'a Span<'a>>) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    let mut last = std::ptr::null();
    for span in spans {
        if let Span::File { file, .. } = span {
            let address = std::ptr::from_ref(*file);
            if std::mem::replace(&mut last, address) != address && seen.insert(address) {
                file.check_unchanged()?;
            }
        }
    }
    Ok(())
}
