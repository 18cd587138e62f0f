//! Files that may change under us.
//!
//! Files are read, never mapped: a mapped file that shrinks kills the process with SIGBUS.

use std::fs::{File, Metadata};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::SystemTime;

use super::Span;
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

    pub(super) fn failed(&self, source: io::Error) -> Error {
        match source.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::NotFound => self.changed(),
            _ => Error::Io { path: self.path.clone(), source },
        }
    }

    pub(super) fn open(&self) -> Result<Arc<File>> {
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
pub(super) fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset)
}

#[cfg(windows)]
pub(super) fn read_exact_at(file: &File, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
    while !buffer.is_empty() {
        match std::os::windows::fs::FileExt::seek_read(file, buffer, offset)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => (buffer, offset) = (&mut buffer[count..], offset + count as u64),
        }
    }
    Ok(())
}

/// Checks, once each, the files that the spans were read from.
pub(super) fn check_files<'a>(spans: impl Iterator<Item = &'a Span<'a>>) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    let mut last = std::ptr::null();
    for file in spans.filter_map(Span::file) {
        let address = std::ptr::from_ref(file);
        if std::mem::replace(&mut last, address) != address && seen.insert(address) {
            file.check_unchanged()?;
        }
    }
    Ok(())
}
