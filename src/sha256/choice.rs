//! Which kernels this CPU can run, and which one is used.

use std::sync::OnceLock;

use super::{BLOCK, Gear, INITIAL, Kernel, MAX_LANES, State, portable};
use crate::error::quoted;
use crate::{Error, Result};

struct Candidate {
    kernel: Kernel,
    sound: OnceLock<bool>,
}

impl Candidate {
    fn checked(&self) -> Option<&Kernel> {
        let check = || self.kernel.gears().iter().all(knows_the_answer);
        self.sound.get_or_init(check).then_some(&self.kernel)
    }
}

/// Fastest first.
fn candidates() -> &'static [Candidate] {
    static ALL: OnceLock<Vec<Candidate>> = OnceLock::new();
    ALL.get_or_init(|| {
        let mut kernels = accelerated();
        kernels.push(Kernel::new("portable", vec![portable::GEAR]));
        let candidate = |kernel| Candidate { kernel, sound: OnceLock::new() };
        kernels.into_iter().map(candidate).collect()
    })
}

#[cfg(target_arch = "x86_64")]
fn accelerated() -> Vec<Kernel> {
    use super::{avx2, avx512, serial, shani};

    let (vendor, signature) = shani::identity();
    let amd = vendor == *b"AuthenticAMD" || vendor == *b"HygonGenuine";
    let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    // Known costs are better than measured ones, which a busy sibling thread can skew. These are
    // Zen 3's.
    let narrow = shani::gears((amd && family == 0x19).then_some([1.0, 1.02, 1.3]));
    // A step of sixteen lanes takes as long as about 5 blocks of one SHA-NI stream on Zen 5, 7 on
    // Intel, and 2.7 of a scalar stream. Zen 4 runs AVX-512 at half width, so SHA-NI wins there.
    let cost = match (&narrow, amd) {
        (None, _) => 2.7,
        (Some(_), true) => 5.0,
        (Some(_), false) => 7.0,
    };
    let scalar = serial::gear().unwrap_or(portable::GEAR);
    let sixteen = avx512::gear(cost).map(|wide| {
        let mut gears =
            narrow.clone().unwrap_or_else(|| [scalar].into_iter().chain(avx512::half_gear()).collect());
        gears.push(wide);
        Kernel::new("avx512", gears)
    });
    let eight = avx2::gear().map(|wide| Kernel::new("avx2", vec![scalar, wide]));
    let sha = narrow.map(|gears| Kernel::new("sha-ni", gears));
    let order = if amd && family < 0x1a { [sha, sixteen, eight] } else { [sixteen, sha, eight] };
    order.into_iter().flatten().collect()
}

#[cfg(target_arch = "aarch64")]
fn accelerated() -> Vec<Kernel> {
    let kernel = super::arm::gears().map(|gears| Kernel::new("arm-sha2", gears));
    kernel.into_iter().collect()
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn accelerated() -> Vec<Kernel> {
    Vec::new()
}

/// Runs NIST's two-block example through each lane in turn. The other lanes hold other data, so
/// lanes that leak into each other fail too.
fn knows_the_answer(gear: &Gear) -> bool {
    const MESSAGE: &[u8] = b"abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq";
    #[allow(clippy::unreadable_literal)]
    const ANSWER: State =
        [0x248d6a61, 0xd20638b8, 0xe5c02693, 0x0c3e6039, 0xa33ce459, 0x64ff2167, 0xf6ecedd4, 0x19db06c1];
    let mut padded = [0; 2 * BLOCK];
    padded[..MESSAGE.len()].copy_from_slice(MESSAGE);
    padded[MESSAGE.len()] = 0x80;
    padded[2 * BLOCK - 8..].copy_from_slice(&(8 * MESSAGE.len() as u64).to_be_bytes());
    (0..gear.lanes).all(|lane| {
        let mut states = [[7; 8]; MAX_LANES];
        let mut inputs: [&[u8]; MAX_LANES] = [&[0x5a; 2 * BLOCK]; MAX_LANES];
        (states[lane], inputs[lane]) = (INITIAL, &padded);
        gear.compress(&mut states[..gear.lanes], &inputs[..gear.lanes]);
        states[lane] == ANSWER
    })
}

/// Every kernel that this CPU can run and that passes its known-answer check, fastest first.
pub fn available() -> impl Iterator<Item = &'static Kernel> {
    candidates().iter().filter_map(Candidate::checked)
}

pub fn named(name: &str) -> Result<&'static Kernel> {
    let found = candidates().iter().find(|each| each.kernel.name() == name);
    found.and_then(Candidate::checked).ok_or_else(|| {
        let cause = match found {
            Some(_) => "failed its known-answer check",
            None => "is not a kernel that this CPU can run",
        };
        let names: Vec<_> = available().map(Kernel::name).collect();
        Error::Setting(format!(
            "RXHASH_KERNEL: {} {cause}. Unset it, or choose one of: {}.",
            quoted(name),
            names.join(", ")
        ))
    })
}

/// The kernel that `RXHASH_KERNEL` names, or else the fastest.
pub fn chosen() -> Result<&'static Kernel> {
    match std::env::var_os("RXHASH_KERNEL").filter(|name| !name.is_empty()) {
        Some(name) => named(&name.to_string_lossy().trim().to_lowercase()),
        None => available().next().ok_or_else(|| {
            Error::Setting("No SHA-256 kernel passed its known-answer check. Reinstall rxhash, and test this machine's CPU and memory.".into())
        }),
    }
}

/// Advances a stream that has no others beside it. `sha2` is as fast as any gear for that, and needs
/// no kernel to be chosen, except on x86 without the SHA extensions.
pub(super) fn compress_alone(state: &mut State, blocks: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if !is_x86_feature_detected!("sha") {
        static GEAR: OnceLock<Gear> = OnceLock::new();
        // A bad `RXHASH_KERNEL` is reported where an engine is made.
        let gear = GEAR.get_or_init(|| chosen().map_or(portable::GEAR, |kernel| kernel.gears()[0]));
        return gear.compress(std::slice::from_mut(state), &[blocks]);
    }
    portable::compress(state, blocks);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_kernel_is_refused() {
        let swapped = Gear {
            lanes: 2,
            cost: 1.0,
            run: |states, inputs| {
                portable::compress(&mut states[0], inputs[0]);
                portable::compress(&mut states[1], inputs[0]);
            },
        };
        assert!(!knows_the_answer(&swapped));
    }

    #[test]
    fn no_kernel_is_dropped_by_its_check() {
        assert_eq!(available().count(), candidates().len());
    }
}
