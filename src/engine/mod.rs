//! Keeps every lane of every thread busy on byte ranges in memory and in files.

mod backlog;
mod batch;
mod computed;
mod crew;
mod file;
mod leaves;
mod pool;
mod reader;
mod span;
mod statistics;
mod streams;

pub use backlog::{Copies, behind};
pub use computed::{Cast, Computed, Gather, HasSpan};
pub use crew::{Engine, Queue, Watcher};
pub use file::SourceFile;
pub use pool::default_threads;
pub use reader::Reader;
pub use span::Span;
pub use statistics::Elements;

/// The length of a leaf of the `tree` scheme.
pub const LEAF: u64 = 65_536;
