//! Every loop over values, in its portable and its vector form, against a plain reference.

use proptest::prelude::*;
use rxhash::engine::{Cast, Elements, Engine, Gather, LEAF, Span};
use rxhash::values::{Float, Glance, Layout, Number, Vectors, compare, survey};

use crate::{pattern, seeded, sha256};

fn cast(vectors: Vectors, from: &str, input: &[u8], to: &str) -> Vec<u8> {
    let (from, to) = (Float::named(from).unwrap(), Float::named(to).unwrap());
    let mut out = vec![0; input.len() / from.width() * to.width()];
    from.cast(vectors, input, to, &mut out);
    out
}

/// The Python tests hold the vector form to torch's bits, and this holds the portable one to it.
#[test]
fn all_forms_of_every_cast_agree() {
    let halves: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    let low = [0, 1, 0x0fff, 0x1000, 0x1001, 0x7fff, 0x8000, 0x8001, 0xffff];
    let singles: Vec<u8> = (0..=0xffff_u32)
        .flat_map(|high| low.map(|low| high << 16 | low))
        .flat_map(u32::to_le_bytes)
        .collect();
    for from in Float::NAMES {
        let input = if Float::named(from).unwrap().width() > 2 { &singles } else { &halves };
        for to in Float::NAMES {
            let portable = cast(Vectors::PORTABLE, from, input, to);
            for vectors in Vectors::available() {
                assert!(portable == cast(vectors, from, input, to), "{from} to {to} with {vectors:?}");
            }
        }
    }
}

fn gathered_one_by_one(storage: &[u8], at: usize, axes: &[(usize, isize)], width: usize) -> Vec<u8> {
    let Some((&(size, step), inner)) = axes.split_first() else { return storage[at..at + width].to_vec() };
    let each = |index| gathered_one_by_one(storage, at.wrapping_add_signed(step * index), inner, width);
    (0..size.cast_signed()).flat_map(each).collect()
}

fn floats(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn is_close(found: f64, exact: f64) -> bool {
    (found - exact).abs() <= 5e-7 * exact
}

fn values() -> impl Strategy<Value = f32> {
    prop_oneof![3000 => -9f32..9.0, 300 => Just(0.0), 9 => Just(-0.0), 1 => Just(f32::NAN), 1 => Just(f32::INFINITY)]
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn any_range_of_any_view(
        sizes in prop::collection::vec(1..41usize, 1..4),
        order in Just(vec![0, 1, 2]).prop_shuffle(),
        scales in prop::collection::vec(prop::sample::select(vec![1isize, 1, 1, 1, 2, -1, 0]), 3),
        width in prop::sample::select(vec![1usize, 2, 4, 8, 16]),
        ends in (0.0..1.0f64, 0.0..1.0f64),
    ) {
        let (mut axes, mut length, mut first) = (vec![(0, 0); sizes.len()], width, 0);
        for axis in order.into_iter().filter(|axis| *axis < sizes.len()) {
            axes[axis] = (sizes[axis], length.cast_signed() * scales[axis]);
            first += if scales[axis] < 0 { (sizes[axis] - 1) * length } else { 0 };
            length *= sizes[axis] * scales[axis].unsigned_abs().max(1);
        }
        let storage = pattern(length, 0);
        let whole = gathered_one_by_one(&storage, first, &axes, width);
        let layout = Layout::new(first, &axes, width, storage.len()).unwrap();
        #[allow(clippy::cast_sign_loss)]
        let at = |share: f64| (share * (whole.len() / width) as f64) as usize * width;
        for range in [0..whole.len(), at(ends.0.min(ends.1))..at(ends.0.max(ends.1))] {
            for vectors in Vectors::available() {
                let mut out = vec![0; range.len()];
                layout.gather(vectors, &storage, range.start, &mut out);
                prop_assert!(out == whole[range.clone()]);
            }
        }
        prop_assert!(Layout::new(first, &axes, width, first + width - 1).is_err());
    }

    /// The scales make squares overflow and underflow in float32, and the rounding makes largest errors tie.
    #[test]
    fn statistics(
        pairs in prop::collection::vec((values(), values(), prop::bool::weighted(0.2)), 1..5000),
        scale in prop::sample::select(vec![1f32, 1.0, 1.0, 1e-15, 1e-22, 1e-40, 1e18, 3e37]),
        is_rounded in prop::bool::weighted(0.3),
    ) {
        let scaled = |value: f32| scale * if is_rounded { value.round() } else { value };
        let pairs: Vec<_> = pairs.iter().map(|&(old, new, moves)| (scaled(old), scaled(new), moves)).collect();
        let old: Vec<_> = pairs.iter().map(|pair| pair.0).collect();
        let new: Vec<_> = pairs.iter().map(|&(old, new, moves)| if moves { new } else { old }).collect();
        let finite = || old.iter().zip(&new).map(|(a, b)| (f64::from(*a), f64::from(*b))).filter(|(a, b)| (a - b).is_finite());
        let count = |test: &dyn Fn(f32, f32) -> bool| old.iter().zip(&new).filter(|(a, b)| test(**a, **b)).count() as u64;
        let largest = finite().map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
        let worst = old.iter().zip(&new).position(|(a, b)| {
            a.to_bits() != b.to_bits() && (largest == 0.0 || (f64::from(*a) - f64::from(*b)).abs().to_bits() == largest.to_bits())
        });
        for (vectors, name) in Vectors::available().flat_map(|vectors| [(vectors, "F32"), (vectors, "F64")]) {
            let dtype = Number::named(name).unwrap();
            let [before, after] = [&old, &new].map(|values| cast(vectors, "F32", &floats(values), name));
            let found = compare(vectors, (dtype, &before), (dtype, &after));
            prop_assert_eq!(found.differing, count(&|a, b| a.to_bits() != b.to_bits()));
            prop_assert_eq!(found.new_nan, count(&|a, b| b.is_nan() && !a.is_nan()));
            prop_assert_eq!(found.new_infinite, count(&|a, b| b.is_infinite() && !a.is_infinite()));
            prop_assert_eq!((found.largest, found.worst), (largest, worst.map(|index| index as u64)));
            prop_assert!(is_close(found.error_norm, finite().map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()));
            prop_assert!(is_close(found.norm, finite().map(|(a, _)| a * a).sum::<f64>().sqrt()));
            let found = survey(vectors, dtype, &before);
            let sizes = || old.iter().filter(|value| value.is_finite()).map(|value| f64::from(value.abs()));
            let counts = (count(&|a, _| a.is_nan()), count(&|a, _| a.is_infinite()), count(&|a, _| a == 0.0));
            prop_assert_eq!((found.nan, found.infinite, found.zeros), counts);
            prop_assert_eq!(found.largest.to_bits(), sizes().fold(0.0, f64::max).to_bits());
            prop_assert!(is_close(found.norm, sizes().map(|size| size * size).sum::<f64>().sqrt()));
        }
    }
}

#[test]
fn the_largest_error_is_exact_where_float32_would_round_it() {
    let (mut old, mut new) = (vec![0.0; 4000], vec![0.0; 4000]);
    (new[5], new[3000], old[3000]) = (1.0, 1.0, -1e-10);
    for vectors in Vectors::available() {
        let dtype = Number::named("F32").unwrap();
        let found = compare(vectors, (dtype, &floats(&old)), (dtype, &floats(&new)));
        assert_eq!((found.largest, found.worst), (1.0 - f64::from(old[3000]), Some(3000)));
    }
}

#[test]
fn a_cast_of_a_transpose_is_hashed_and_compared_as_its_bytes() {
    let (rows, columns) = (701_usize, 1013_usize);
    let storage = floats(&(0..rows * columns).map(|index| index as f32).collect::<Vec<_>>());
    let axes = [(columns, 4), (rows, 4 * columns.cast_signed())];
    let bytes = cast(Vectors::PORTABLE, "F32", &gathered_one_by_one(&storage, 0, &axes, 4), "F16");
    let layout = Layout::new(0, &axes, 4, storage.len()).unwrap();
    let gather = Gather { storage: Span::Memory(&storage), layout };
    let source = Span::Computed { recipe: &gather, offset: 0, len: storage.len() as u64 };
    let recipe = Cast { source, from: Float::named("F32").unwrap(), to: Float::named("F16").unwrap() };
    let span = Span::Computed { recipe: &recipe, offset: 0, len: bytes.len() as u64 };
    for threads in [1, 3] {
        let mut engine = Engine::new(rxhash::sha256::chosen().unwrap(), threads, None);
        assert_eq!(
            engine.leaves(&[span]).unwrap(),
            bytes.chunks(LEAF as usize).map(sha256).collect::<Vec<_>>()
        );
        let dtype = Number::named("F16").unwrap();
        let mut changed = bytes.clone();
        changed[2 * 200 * rows] ^= 1;
        let found =
            engine.compare(Elements { dtype, span }, Elements { dtype, span: Span::Memory(&changed) });
        assert_eq!(found.map(|found| (found.differing, found.worst)).unwrap(), (1, Some(200 * rows as u64)));
    }
}

#[test]
fn a_glance_sees_each_place_of_any_length() {
    for (vectors, count) in Vectors::available().flat_map(|each| [1, 15, 16, 17, 40_000].map(|n| (each, n))) {
        let mut values: Vec<_> = (0..count).map(|at| at as f32 - 7.5).collect();
        let bytes = floats(&values);
        let glance = Glance::at(vectors, &bytes);
        assert!(glance.is_finite("F32"));
        assert_eq!(glance.sum, bytes.iter().map(|byte| u64::from(byte / 16 + byte % 16)).sum::<u64>());
        for at in [0, count / 2, count - 1] {
            let old = std::mem::replace(&mut values[at], f32::NEG_INFINITY);
            assert!(!Glance::at(vectors, &floats(&values)).is_finite("F32"));
            values[at] = old;
        }
    }
}
