//! One stream through the `sha2` crate, which runs on every CPU.

use super::{Gear, State};

pub(super) const GEAR: Gear =
    Gear { lanes: 1, cost: 1.0, run: |states, inputs| compress(&mut states[0], inputs[0]) };

pub(super) fn compress(state: &mut State, blocks: &[u8]) {
    sha2::block_api::compress256(state, blocks.as_chunks().0);
}
