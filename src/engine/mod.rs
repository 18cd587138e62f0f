//! Keeps every lane of every thread busy on byte ranges in memory and in files.

mod batch;
mod crew;
mod file;
mod leaves;
mod pool;
mod streams;

pub use crew::{Engine, Queue, Watcher};
pub use file::{Reader, SourceFile, Span};
pub use pool::default_threads;

/// The length of a leaf of the `tree` scheme.
pub const LEAF: u64 = 65_536;
