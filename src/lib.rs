//! The core of rxhash. Data goes one way: byte ranges, engine, table of digests.

pub mod dtype;
pub mod engine;
mod error;
pub mod gguf;
#[cfg(feature = "python")]
mod python;
pub mod safetensors;
pub mod scheme;
pub mod sha256;
pub mod tokens;
pub mod values;

pub use error::{Cause, Error, Result};
