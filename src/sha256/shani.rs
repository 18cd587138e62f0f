//! The x86 SHA extensions, with several streams interleaved to hide the latency of the rounds.
#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::__cpuid;

use super::kernel::measured;
use super::{BLOCK, Gear, K, State};

/// The CPU's vendor and its signature, which holds its family.
pub(super) fn identity() -> ([u8; 12], u32) {
    #[allow(unused_unsafe)] // Newer compilers count `__cpuid` as safe.
    // SAFETY: every x86-64 CPU has these two CPUID leaves.
    let (names, version) = unsafe { (__cpuid(0), __cpuid(1)) };
    let words = [names.ebx, names.edx, names.ecx].map(u32::to_le_bytes);
    (std::array::from_fn(|at| words[at / 4][at % 4]), version.eax)
}

/// `costs` are those of one, two and four lanes, where they are known.
pub(super) fn gears(costs: Option<[f64; 3]>) -> Option<Vec<Gear>> {
    let supported = is_x86_feature_detected!("sha") && is_x86_feature_detected!("ssse3");
    supported.then(|| match costs {
        Some(costs) => {
            [ONE, TWO, FOUR].iter().zip(costs).map(|(gear, cost)| Gear { cost, ..*gear }).collect()
        }
        None => measured([ONE, TWO, FOUR]),
    })
}

/// The memory of one lane. The assembly knows its size and offsets.
#[repr(C, align(128))]
struct Lane {
    /// Recent words of the schedule: each quad, of four words, at its number modulo 4.
    earlier: [[u32; 4]; 4],
    /// The state before the current block, in the instructions' order.
    state: State,
}

#[repr(align(16))]
struct Shuffle([u8; 16]);

static BYTE_SWAP: Shuffle = Shuffle([3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8, 15, 14, 13, 12]);

/// The instructions of one step, for one quad of one lane. `$words` holds the words of that quad.
#[rustfmt::skip]
macro_rules! step {
    (start, $quad:tt, ($lane:tt, $abef:tt, $cdgh:tt, $words:tt, $input:tt)) => { concat!(
        "movdqa ", $abef, ", [rdi + 128 * ", $lane, " + 64]\n",
        "movdqa ", $cdgh, ", [rdi + 128 * ", $lane, " + 80]\n",
    ) };
    (read, $quad:tt, ($lane:tt, $abef:tt, $cdgh:tt, $words:tt, $input:tt)) => { concat!(
        "movdqu ", $words, ", [", $input, " + rax + 16 * ", $quad, "]\n",
        "pshufb ", $words, ", [rdx]\n",
    ) };
    (add_constants, $quad:tt, ($lane:tt, $abef:tt, $cdgh:tt, $words:tt, $input:tt)) => { concat!(
        "movdqa xmm0, ", $words, "\n",
        "paddd xmm0, [rcx + 16 * ", $quad, "]\n",
    ) };
    (keep, $quad:tt, ($lane:tt, $abef:tt, $cdgh:tt, $words:tt, $input:tt)) => { concat!(
        "movdqa [rdi + 128 * ", $lane, " + 16 * (", $quad, " & 3)], ", $words, "\n",
    ) };
    (next_words, $quad:tt, ($lane:tt, $abef:tt, $cdgh:tt, $words:tt, $input:tt)) => { concat!(
        "movdqa xmm14, [rdi + 128 * ", $lane, " + 16 * ((", $quad, " - 3) & 3)]\n",
        "sha256msg1 xmm14, [rdi + 128 * ", $lane, " + 16 * ((", $quad, " - 2) & 3)]\n",
        "movdqa xmm13, ", $words, "\n",
        "palignr ", $words, ", [rdi + 128 * ", $lane, " + 16 * ((", $quad, " - 1) & 3)], 4\n",
        "paddd ", $words, ", xmm14\n",
        "sha256msg2 ", $words, ", xmm13\n",
    ) };
    (rounds, $quad:tt, ($lane:tt, $abef:tt, $cdgh:tt, $words:tt, $input:tt)) => { concat!(
        "sha256rnds2 ", $cdgh, ", ", $abef, "\n",
        "punpckhqdq xmm0, xmm0\n",
        "sha256rnds2 ", $abef, ", ", $cdgh, "\n",
    ) };
    (end, $quad:tt, ($lane:tt, $abef:tt, $cdgh:tt, $words:tt, $input:tt)) => { concat!(
        "paddd ", $abef, ", [rdi + 128 * ", $lane, " + 64]\n",
        "paddd ", $cdgh, ", [rdi + 128 * ", $lane, " + 80]\n",
        "movdqa [rdi + 128 * ", $lane, " + 64], ", $abef, "\n",
        "movdqa [rdi + 128 * ", $lane, " + 80], ", $cdgh, "\n",
    ) };
}

/// For each quad, for each lane, each step.
macro_rules! steps {
    ([$($quad:tt)*], $lanes:tt, $steps:tt) => { concat!($(steps!(@quad $quad, $lanes, $steps)),*) };
    (@quad $quad:tt, [$($lane:tt)*], $steps:tt) => { concat!($(steps!(@lane $quad, $lane, $steps)),*) };
    (@lane $quad:tt, $lane:tt, [$($step:tt)*]) => { concat!($(step!($step, $quad, $lane)),*) };
}

/// A gear for the lanes given as `(number, state, state, words, input)`, the last four being
/// registers.
///
/// Four lanes leave room in the registers for only their states and newest words. The loop is all
/// assembly because the compiler spills the wrong ones, which costs a seventh of the speed.
macro_rules! gear {
    ($(($lane:tt, $abef:tt, $cdgh:tt, $words:tt, $input:tt)),*) => {
        gear!([$(($lane, $abef, $cdgh, $words, $input))*], $($lane $input)*)
    };
    ($lanes:tt, $($lane:tt $input:tt)*) => {
        Gear {
            lanes: [$($lane),*].len(),
            cost: 1.0,
            run: |states, inputs| {
                let len = inputs[0].len() / BLOCK * BLOCK;
                if len == 0 {
                    return;
                }
                let mut lanes = [$(Lane::new(&states[$lane])),*];
                // SAFETY: `gears` hands out a gear only where the CPU has these instructions. The
                // loop reads `len` bytes of each input, which the slicing checks. It also reads `K`
                // and `BYTE_SWAP`, and writes only `lanes`; all three are aligned for it.
                unsafe {
                    asm!(
                        steps!([0], $lanes, [start]),
                        ".p2align 6",
                        "2:",
                        steps!([0 1 2], $lanes, [read add_constants keep rounds]),
                        steps!([3], $lanes, [read add_constants keep next_words rounds]),
                        steps!([4 5 6 7 8 9 10 11 12 13], $lanes, [add_constants keep next_words rounds]),
                        steps!([14], $lanes, [add_constants next_words rounds]),
                        steps!([15], $lanes, [add_constants rounds end]),
                        "add rax, 64",
                        "cmp rax, rsi",
                        "jb 2b",
                        inout("rax") 0usize => _,
                        in("rsi") len,
                        in("rdi") lanes.as_mut_ptr(),
                        in("rcx") K.0.as_ptr(),
                        in("rdx") BYTE_SWAP.0.as_ptr(),
                        $(in($input) inputs[$lane][..len].as_ptr(),)*
                        // Unlike that of Windows, this convention gives up every vector register.
                        clobber_abi("sysv64"),
                        options(nostack),
                    );
                }
                $(states[$lane] = lanes[$lane].state();)*
            },
        }
    };
}

const ONE: Gear = gear!((0, "xmm1", "xmm2", "xmm3", "r8"));
const TWO: Gear = gear!((0, "xmm1", "xmm2", "xmm3", "r8"), (1, "xmm4", "xmm5", "xmm6", "r9"));
const FOUR: Gear = gear!(
    (0, "xmm1", "xmm2", "xmm3", "r8"),
    (1, "xmm4", "xmm5", "xmm6", "r9"),
    (2, "xmm7", "xmm8", "xmm9", "r10"),
    (3, "xmm10", "xmm11", "xmm12", "r11")
);

impl Lane {
    fn new(s: &State) -> Self {
        Self { earlier: [[0; 4]; 4], state: [s[5], s[4], s[1], s[0], s[7], s[6], s[3], s[2]] }
    }

    fn state(&self) -> State {
        let s = self.state;
        [s[3], s[2], s[7], s[6], s[1], s[0], s[5], s[4]]
    }
}
