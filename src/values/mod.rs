//! Work on the values of tensors, where the rest of the core sees only bytes.
//!
//! Each loop is written once, and runs either as it is or compiled for wider vectors: see [`Vectors`].

mod cast;
mod compare;
mod decode;
mod gather;
mod glance;
mod locate;
mod prefetch;
mod singles;
mod survey;
mod transpose;
mod vectors;

pub use cast::Float;
pub use compare::{Comparison, compare};
pub use decode::Number;
pub use gather::Layout;
pub use glance::Glance;
pub use locate::{Locator, MAP};
pub use survey::{LONG_RUN, Survey, survey, zero_runs};
pub use vectors::Vectors;
