//! The contract that every kernel meets.

use std::hint::black_box;
use std::time::Instant;

use super::{BLOCK, INITIAL, State};

pub const MAX_LANES: usize = 16;

/// One compression loop, for a fixed number of lanes.
///
/// A back end hands out gears only on a CPU that can run them, so holding one proves support.
#[derive(Clone, Copy)]
pub struct Gear {
    pub lanes: usize,
    /// Roughly the time to advance all lanes by a block, where one stream alone takes 1.
    pub cost: f64,
    /// Takes exactly `lanes` states and inputs. The inputs have one length, in whole blocks.
    pub(super) run: fn(&mut [State], &[&[u8]]),
}

impl Gear {
    /// Advances each state by its input. With fewer inputs than lanes, the spare lanes idle.
    pub fn compress(&self, states: &mut [State], inputs: &[&[u8]]) {
        let busy = states.len();
        assert!(busy == inputs.len() && (1..=self.lanes).contains(&busy));
        let len = inputs[0].len();
        assert!(len.is_multiple_of(BLOCK) && inputs.iter().all(|input| input.len() == len));
        if busy == self.lanes {
            return (self.run)(states, inputs);
        }
        let mut all_states = [INITIAL; MAX_LANES];
        let mut all_inputs = [inputs[0]; MAX_LANES];
        all_states[..busy].copy_from_slice(states);
        all_inputs[..busy].copy_from_slice(inputs);
        (self.run)(&mut all_states[..self.lanes], &all_inputs[..self.lanes]);
        states.copy_from_slice(&all_states[..busy]);
    }

    /// The time of one run of a few microseconds.
    fn time(&self) -> f64 {
        let (mut states, inputs) = ([INITIAL; MAX_LANES], [&[0; 4096][..]; MAX_LANES]);
        let start = Instant::now();
        self.compress(black_box(&mut states[..self.lanes]), &inputs[..self.lanes]);
        start.elapsed().as_secs_f64()
    }
}

/// Sets the costs of gears that interleave streams, of which the first has one lane. What
/// interleaving gains ranges from nothing to twofold among CPUs, so it is measured.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) fn measured<const COUNT: usize>(mut gears: [Gear; COUNT]) -> Vec<Gear> {
    // The gears take turns, so that a busy neighbour or a change of clock meets them all.
    let mut best = [f64::INFINITY; COUNT];
    for _ in 0..15 {
        for (best, gear) in best.iter_mut().zip(&gears) {
            *best = best.min(gear.time());
        }
    }
    let mut least = 1.0;
    for (gear, time) in gears.iter_mut().zip(best).skip(1) {
        // The bounds only matter where the clock is too coarse, or the measurement was disturbed.
        gear.cost = (time / best[0]).max(least).min(2.0 * gear.lanes as f64);
        least = gear.cost;
    }
    gears.to_vec()
}

/// A set of gears, of which the number of busy lanes picks one.
pub struct Kernel {
    name: &'static str,
    /// Narrowest first. The first has one lane.
    gears: Vec<Gear>,
    /// Those that hash more in all than every narrower one.
    useful: Vec<Gear>,
    /// For each number of busy lanes, the gear to run first.
    shift: [Gear; MAX_LANES + 1],
}

impl Kernel {
    pub(super) fn new(name: &'static str, gears: Vec<Gear>) -> Self {
        let mut shift = [gears[0]; MAX_LANES + 1];
        let mut cost = [0.0; MAX_LANES + 1];
        for busy in 1..=MAX_LANES {
            cost[busy] = f64::INFINITY;
            for gear in &gears {
                let total = gear.cost + cost[busy.saturating_sub(gear.lanes)];
                if total < cost[busy] {
                    (cost[busy], shift[busy]) = (total, *gear);
                }
            }
        }
        let mut useful = gears.clone();
        useful.dedup_by(|wider, kept| wider.cost / wider.lanes as f64 >= kept.cost / kept.lanes as f64);
        Self { name, gears, useful, shift }
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    pub fn gears(&self) -> &[Gear] {
        &self.gears
    }

    pub fn useful_gears(&self) -> &[Gear] {
        &self.useful
    }

    /// How many streams keep this kernel full.
    pub fn lanes(&self) -> usize {
        self.useful[self.useful.len() - 1].lanes
    }

    /// The most streams of one length, up to [`MAX_LANES`], that keep it full to their end.
    pub fn group(&self) -> usize {
        MAX_LANES / self.lanes() * self.lanes()
    }

    /// Advances up to [`MAX_LANES`] states by inputs of one length, in whole blocks.
    pub fn compress(&self, mut states: &mut [State], mut inputs: &[&[u8]]) {
        while !states.is_empty() {
            let gear = &self.shift[states.len()];
            let count = gear.lanes.min(states.len());
            let (now, later) = states.split_at_mut(count);
            gear.compress(now, &inputs[..count]);
            (states, inputs) = (later, &inputs[count..]);
        }
    }
}
