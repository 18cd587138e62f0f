//! Asks for memory before it is read. The CPU's own look-ahead stops at the end of each page.
#![allow(unsafe_code)]

const LINE: usize = 64;
const AHEAD: usize = 8192;

/// Asks for the cache line of a byte that will soon be read, if there is such a byte.
#[inline(always)]
pub(super) fn prefetch(bytes: &[u8], at: usize) {
    #[cfg(target_arch = "x86_64")]
    if let Some(byte) = bytes.get(at) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 CPU has the instruction, and it reads nothing into the program.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(byte).cast()) };
    }
    let _ = (bytes, at);
}

/// The same as `bytes.chunks(size)`, but taking a chunk asks for as much memory further on.
#[inline(always)]
pub(super) fn prefetched_chunks(bytes: &[u8], size: usize) -> impl Iterator<Item = &[u8]> {
    bytes.chunks(size).enumerate().map(move |(number, chunk)| {
        for line in (0..size).step_by(LINE) {
            prefetch(bytes, number * size + AHEAD + line);
        }
        chunk
    })
}
