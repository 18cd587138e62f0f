use std::io;
use std::path::PathBuf;

pub type Result<T> = std::result::Result<T, Error>;

/// Why input was refused, where a caller acts on the reason. Each has its own class in Python.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// The fault is one that `lenient` tolerates.
    NeedsLenient,
    /// The file may be intact, but its format is not one that rxhash reads.
    UnreadFormat,
    /// The file stands where weights should be, as an error page or a Git LFS pointer does.
    Placeholder,
    /// A token id does not fit in int64.
    IdTooLarge,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    /// Input that can't be read. The text gives the cause and the remedy.
    #[error("{0}")]
    Format(String),
    /// As `Format`, with the cause as data too.
    #[error("{1}")]
    Refused(Cause, String),
    /// A setting that can't be honoured.
    #[error("{0}")]
    Setting(String),
    #[error("cancelled")]
    Cancelled,
}

impl Error {
    /// Puts the name of the input in front of a diagnosis.
    #[must_use]
    pub fn about(self, input: &str) -> Self {
        match self {
            Self::Format(text) => Self::Format(format!("{}: {text}", printable(input))),
            Self::Refused(cause, text) => Self::Refused(cause, format!("{}: {text}", printable(input))),
            other => other,
        }
    }
}

/// Text from a file, made safe for a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut out = String::new();
    for c in text.chars() {
        match c {
            '\\' | '\'' | '"' => out.push(c),
            _ => out.extend(c.escape_debug()),
        }
    }
    out
}

/// A name from a file: quoted, safe for a terminal and of bounded length.
pub(crate) fn quoted(name: &str) -> String {
    match name.char_indices().nth(200) {
        Some((end, _)) => format!("'{}...'", printable(&name[..end])),
        None => format!("'{}'", printable(name)),
    }
}
