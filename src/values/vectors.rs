//! The choice between a loop's portable form and the same loop compiled for wider vectors.
#![allow(unsafe_code)]

/// A set of instructions. Holding one proves that the CPU supports it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Vectors {
    has_avx2: bool,
}

impl Vectors {
    pub const PORTABLE: Self = Self { has_avx2: false };

    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        return Self { has_avx2: is_x86_feature_detected!("avx2") };
        #[cfg(not(target_arch = "x86_64"))]
        Self::PORTABLE
    }

    /// Calls `work`, which must be inlined, with all that it calls, to gain from the vectors.
    #[inline(always)]
    pub(super) fn run<T>(self, work: impl FnOnce() -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        if self.has_avx2 {
            #[target_feature(enable = "avx2")]
            fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            // SAFETY: `has_avx2` is set only where the CPU has been asked.
            return unsafe { with_avx2(work) };
        }
        work()
    }
}
