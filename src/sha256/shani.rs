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

/// `costs` are those of one, two and three lanes, where they are known.
pub(super) fn gears(costs: Option<[f64; 3]>) -> Option<Vec<Gear>> {
    let supported = is_x86_feature_detected!("sha") && is_x86_feature_detected!("avx");
    supported.then(|| match costs {
        Some(costs) => GEARS.iter().zip(costs).map(|(gear, cost)| Gear { cost, ..*gear }).collect(),
        None => measured(GEARS),
    })
}

/// The memory of one lane. The assembly knows its size and offsets.
#[repr(C, align(128))]
struct Lane {
    /// The first half of the sum for each coming quad of the schedule, at its number modulo 4.
    begun: [[u32; 4]; 4],
    /// The state before the current block, in the instructions' order.
    state: State,
}

impl Lane {
    fn new(s: &State) -> Self {
        Self { begun: [[0; 4]; 4], state: [s[5], s[4], s[1], s[0], s[7], s[6], s[3], s[2]] }
    }

    fn state(&self) -> State {
        let s = self.state;
        [s[3], s[2], s[7], s[6], s[1], s[0], s[5], s[4]]
    }
}

static BYTE_SWAP: [u8; 16] = [3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8, 15, 14, 13, 12];

/// The instructions of one step, for one lane and one quad of four rounds. `$now` holds that quad's
/// words of the schedule. `$other` holds those of the quad before, and then those of the next.
#[rustfmt::skip]
macro_rules! step {
    (start, $quad:tt, ($lane:tt $abef:tt $cdgh:tt $now:tt $other:tt $input:tt)) => { concat!(
        "vmovdqa ", $abef, ", [rdi + 128 * ", $lane, " + 64]\n",
        "vmovdqa ", $cdgh, ", [rdi + 128 * ", $lane, " + 80]\n",
    ) };
    (read, $quad:tt, ($lane:tt $abef:tt $cdgh:tt $now:tt $other:tt $input:tt)) => { concat!(
        "vmovdqu ", $now, ", [", $input, " + rax + 16 * ", $quad, "]\n",
        "vpshufb ", $now, ", ", $now, ", xmm14\n",
    ) };
    (first_rounds, $quad:tt, ($lane:tt $abef:tt $cdgh:tt $now:tt $other:tt $input:tt)) => { concat!(
        "vpaddd xmm0, ", $now, ", [rcx + 16 * ", $quad, "]\n",
        "sha256rnds2 ", $cdgh, ", ", $abef, "\n",
        "vpunpckhqdq xmm0, xmm0, xmm0\n",
    ) };
    (align, $quad:tt, ($lane:tt $abef:tt $cdgh:tt $now:tt $other:tt $input:tt)) => { concat!(
        "vpalignr xmm13, ", $now, ", ", $other, ", 4\n",
    ) };
    (begin_words, $quad:tt, ($lane:tt $abef:tt $cdgh:tt $now:tt $other:tt $input:tt)) => { concat!(
        "sha256msg1 ", $other, ", ", $now, "\n",
        "vmovdqa [rdi + 128 * ", $lane, " + 16 * ((", $quad, " + 3) & 3)], ", $other, "\n",
    ) };
    (next_words, $quad:tt, ($lane:tt $abef:tt $cdgh:tt $now:tt $other:tt $input:tt)) => { concat!(
        "vpaddd ", $other, ", xmm13, [rdi + 128 * ", $lane, " + 16 * ((", $quad, " + 1) & 3)]\n",
        "sha256msg2 ", $other, ", ", $now, "\n",
    ) };
    (last_rounds, $quad:tt, ($lane:tt $abef:tt $cdgh:tt $now:tt $other:tt $input:tt)) => { concat!(
        "sha256rnds2 ", $abef, ", ", $cdgh, "\n",
    ) };
    (end, $quad:tt, ($lane:tt $abef:tt $cdgh:tt $now:tt $other:tt $input:tt)) => { concat!(
        "vpaddd ", $abef, ", ", $abef, ", [rdi + 128 * ", $lane, " + 64]\n",
        "vpaddd ", $cdgh, ", ", $cdgh, ", [rdi + 128 * ", $lane, " + 80]\n",
        "vmovdqa [rdi + 128 * ", $lane, " + 64], ", $abef, "\n",
        "vmovdqa [rdi + 128 * ", $lane, " + 80], ", $cdgh, "\n",
    ) };
}

/// For each quad, for each of its lanes, each step.
macro_rules! steps {
    ([$($quad:tt $lanes:tt)*], $steps:tt) => { concat!($(steps!(@quad $quad, $lanes, $steps)),*) };
    (@quad $quad:tt, [$($lane:tt)*], $steps:tt) => { concat!($(steps!(@lane $quad, $lane, $steps)),*) };
    (@lane $quad:tt, $lane:tt, [$($step:tt)*]) => { concat!($(step!($step, $quad, $lane)),*) };
}

/// A gear for lanes that are each given as a number, four vector registers and a pointer register.
///
/// The loop is all assembly because the compiler spills the states. A fourth lane would need more
/// registers than there are, and the loads that replace them cost more than it gains.
macro_rules! gear {
    ($(($lane:tt $abef:tt $cdgh:tt $a:tt $b:tt $input:tt))*) => {
        gear!([$(($lane $abef $cdgh $a $b $input))*], [$(($lane $abef $cdgh $b $a $input))*], $($lane $input)*)
    };
    ($even:tt, $odd:tt, $($lane:tt $input:tt)*) => {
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
                // and `BYTE_SWAP`, and writes only `lanes`, which is aligned for it.
                unsafe {
                    asm!(
                        // The SHA instructions are slow while wider registers are in use.
                        "vzeroupper",
                        "vmovdqu xmm14, [rdx]",
                        steps!([0 $even], [start]),
                        ".p2align 6",
                        "2:",
                        steps!([0 $even], [read first_rounds last_rounds]),
                        steps!([1 $odd 2 $even], [read first_rounds begin_words last_rounds]),
                        steps!([3 $odd], [read first_rounds align begin_words next_words last_rounds]),
                        steps!(
                            [4 $even 5 $odd 6 $even 7 $odd 8 $even 9 $odd 10 $even 11 $odd 12 $even],
                            [first_rounds align begin_words next_words last_rounds]
                        ),
                        steps!([13 $odd 14 $even], [first_rounds align next_words last_rounds]),
                        steps!([15 $odd], [first_rounds last_rounds end]),
                        "add rax, 64",
                        "cmp rax, rsi",
                        "jb 2b",
                        inout("rax") 0usize => _,
                        in("rsi") len,
                        in("rdi") lanes.as_mut_ptr(),
                        in("rcx") K.0.as_ptr(),
                        in("rdx") BYTE_SWAP.as_ptr(),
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

#[rustfmt::skip]
const GEARS: [Gear; 3] = [
    gear!((0 "xmm1" "xmm2" "xmm3" "xmm4" "r8")),
    gear!((0 "xmm1" "xmm2" "xmm3" "xmm4" "r8") (1 "xmm5" "xmm6" "xmm7" "xmm8" "r9")),
    gear!(
        (0 "xmm1" "xmm2" "xmm3" "xmm4" "r8")
        (1 "xmm5" "xmm6" "xmm7" "xmm8" "r9")
        (2 "xmm9" "xmm10" "xmm11" "xmm12" "r10")
    ),
];
