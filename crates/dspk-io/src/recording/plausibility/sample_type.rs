//! Samples of another type or byte order than the declared one.
//!
//! The tests look at pairs of words that are whole rows apart, and so belong to the same channel.

use std::ops::Range;

use super::excerpt::{Excerpt, Window};
use crate::{ErrorKind, Result, SampleType, recording::RecordingMetadata};

/// The maximum number of pairs of each word size that are taken from the excerpt.
const MAX_PAIR_COUNT: usize = 1 << 14;
/// A fraction of fewer items is no evidence.
const MIN_ITEM_COUNT: usize = 64;
/// The magnitudes of recorded values in any unit, from tesla to the counts of a 32-bit converter.
const FLOAT_RANGE: Range<f64> = 1e-16..1e10;
/// The maximum ratio of the 90th to the 10th percentile of such magnitudes. It is 13 for Gaussian noise.
const MAX_DECILE_RATIO: f64 = 4096.0;
/// A 16-bit signal mostly changes by less than this between rows, and a random word in 3% of cases.
const SMALL_STEP: u16 = 1024;

type Pair<const N: usize> = [[u8; N]; 2];

pub(super) fn check_sample_type(excerpt: &Excerpt, metadata: &RecordingMetadata) -> Result<()> {
    let (declared, lag) = (metadata.sample_type, metadata.get_sample_stride());
    let (pairs_16, pairs_32, pairs_64) =
        (collect_pairs(excerpt, lag), collect_pairs(excerpt, lag), collect_pairs(excerpt, lag));
    let is_big_endian = match declared {
        SampleType::Int16 | SampleType::Uint16 => is_smoother_when_swapped(&pairs_16),
        SampleType::Int32 => has_carries(&swap_bytes(&pairs_32)),
        SampleType::Float32 => is_float32(&swap_bytes(&pairs_32), 1.0),
        SampleType::Float64 => is_float64(&swap_bytes(&pairs_64)),
    };
    if is_big_endian {
        let reason = "its samples are probably big-endian (convert them to little-endian), \
                      or follow a header that is not a whole number of samples";
        return ErrorKind::new_implausible("header_bytes", None).to_error(&metadata.data_path, reason);
    }
    let has_extreme_exponents = match declared {
        SampleType::Float32 => has_extreme_magnitudes(pairs_32.iter().map(|pair| decode_float32(pair[0]))),
        SampleType::Float64 => has_extreme_magnitudes(pairs_64.iter().map(|pair| f64::from_le_bytes(pair[0]))),
        _ => false,
    };
    let may_be_integer = has_extreme_exponents || !declared.is_float();
    // An integer on an offset can be a valid float too, as can a few 16-bit channels, but one that varies little.
    let min_decile_ratio = if declared == SampleType::Int32 || metadata.stored_channel_count <= 4 { 2.0 } else { 1.0 };
    let actual = match declared {
        _ if is_float64(&pairs_64) => SampleType::Float64,
        SampleType::Float64 if has_float32_low_words(&pairs_64) => SampleType::Float32,
        _ if !declared.is_float() && is_float32(&pairs_32, min_decile_ratio) => SampleType::Float32,
        _ if may_be_integer
            && (has_carries(&pairs_32)
                || is_sign_extended(&pairs_32)
                || declared.is_16_bit() && has_random_low_half(&pairs_32)) =>
        {
            SampleType::Int32
        }
        SampleType::Int16 if is_centred_on(&pairs_16, 0x8000) && has_wraps(excerpt, lag, 0x8000) => SampleType::Uint16,
        SampleType::Uint16 if is_centred_on(&pairs_16, 0) && has_wraps(excerpt, lag, 0) => SampleType::Int16,
        _ if may_be_integer && !declared.is_16_bit() && has_independent_halves(&pairs_32) => {
            if is_centred_on(&pairs_16, 0x8000) { SampleType::Uint16 } else { SampleType::Int16 }
        }
        _ => declared,
    };
    if actual != declared {
        let reason = format!("its sample type is probably {actual}, not {declared}");
        return ErrorKind::new_implausible("sample_type", Some(&actual)).to_error(&metadata.data_path, reason);
    }
    if has_extreme_exponents {
        let reason = format!(
            "as {declared}, most of its magnitudes are below 1e-25 or above 1e25, so its sample type is probably \
             an integer (int16, uint16 or int32)"
        );
        return ErrorKind::new_implausible("sample_type", None).to_error(&metadata.data_path, reason);
    }
    Ok(())
}

/// Pairs of unequal `N`-byte words that are `lag` words apart. Blanked or saturated samples give none.
fn iterate_pairs<const N: usize>(window: &Window, lag: usize) -> impl Iterator<Item = Pair<N>> {
    let (words, _) = window.bytes.as_chunks::<N>();
    words.iter().zip(words.iter().skip(lag)).map(|(&before, &after)| [before, after]).filter(|pair| pair[0] != pair[1])
}

fn collect_pairs<const N: usize>(excerpt: &Excerpt, lag: usize) -> Vec<Pair<N>> {
    let windows = excerpt.windows.iter();
    windows.flat_map(|window| iterate_pairs(window, lag).take(MAX_PAIR_COUNT / excerpt.windows.len())).collect()
}

fn swap_bytes<const N: usize>(pairs: &[Pair<N>]) -> Vec<Pair<N>> {
    pairs.iter().map(|pair| pair.map(|word| std::array::from_fn(|index| word[N - 1 - index]))).collect()
}

/// The fraction of `flags` that are true, or NaN, which fails every comparison, if they are too few.
fn compute_fraction(flags: impl Iterator<Item = bool>) -> f64 {
    let [true_count, count] =
        flags.fold([0; 2], |[true_count, count], flag| [true_count + usize::from(flag), count + 1]);
    if count < MIN_ITEM_COUNT { f64::NAN } else { true_count as f64 / count as f64 }
}

/// The 16 bits at byte `offset` of both words.
fn get_halves<const N: usize>(pair: &Pair<N>, offset: usize) -> [u16; 2] {
    pair.map(|word| u16::from_le_bytes([word[offset], word[offset + 1]]))
}

/// The distance modulo 2¹⁶ between the 16 bits at byte `offset` of both words.
fn compute_step<const N: usize>(pair: &Pair<N>, offset: usize) -> u16 {
    let [before, after] = get_halves(pair, offset);
    after.wrapping_sub(before).cast_signed().unsigned_abs()
}

fn decode_float32(word: [u8; 4]) -> f64 {
    f32::from_le_bytes(word).into()
}

/// Whether the decoded words have the magnitudes of a signal, spread over a factor of `min_decile_ratio` or more, and
/// their lowest 16 bits are constant or random as in a mantissa, and not a channel of their own.
fn is_float<const N: usize>(pairs: &[Pair<N>], decode: impl Fn([u8; N]) -> f64, min_decile_ratio: f64) -> bool {
    let mut magnitudes: Vec<_> = pairs.iter().map(|pair| decode(pair[0]).abs()).filter(|&value| value != 0.0).collect();
    let is_in_range = compute_fraction(magnitudes.iter().map(|magnitude| FLOAT_RANGE.contains(magnitude))) > 0.9;
    is_in_range && compute_fraction(pairs.iter().map(|pair| (1..128).contains(&compute_step(pair, 0)))) < 0.05 && {
        magnitudes.sort_unstable_by(f64::total_cmp);
        let [low, high] = [1, 9].map(|decile| magnitudes[magnitudes.len() * decile / 10]);
        (min_decile_ratio..MAX_DECILE_RATIO).contains(&(high / low))
    }
}

fn is_float32(pairs: &[Pair<4>], min_decile_ratio: f64) -> bool {
    is_float(pairs, decode_float32, min_decile_ratio)
}

/// Two float32 values can form a valid float64.
fn is_float64(pairs: &[Pair<8>]) -> bool {
    is_float(pairs, f64::from_le_bytes, 1.0) && !has_float32_low_words(pairs)
}

fn has_float32_low_words(pairs: &[Pair<8>]) -> bool {
    let low_words = pairs.iter().map(|pair| decode_float32(pair[0].as_chunks().0[0]).abs());
    compute_fraction(low_words.filter(|&value| value != 0.0).map(|value| FLOAT_RANGE.contains(&value))) > 0.99
}

/// Small integers are subnormal, huge or NaN as floats. NaN alone can mark a gap in a valid file.
fn has_extreme_magnitudes(values: impl Iterator<Item = f64>) -> bool {
    let values = values.filter(|&value| value != 0.0 && value.is_finite());
    compute_fraction(values.map(|value| !(1e-25..1e25).contains(&value.abs()))) > 0.5
}

/// Whether the high half changes when the low half overflows, and only then, as in one int32.
fn has_carries(pairs: &[Pair<4>]) -> bool {
    let overflows = |pair: &&Pair<4>| matches!(get_halves(pair, 0), [before, after] if before.abs_diff(after) > 0x8000);
    let is_small = |pair: &Pair<4>| i32::from_le_bytes(pair[0]).abs_diff(i32::from_le_bytes(pair[1])) < 0x8000;
    compute_fraction(pairs.iter().filter(overflows).map(is_small)) > 0.9
        && compute_fraction(pairs.iter().map(is_small)) > 0.9
}

/// Whether the high half only repeats the sign of the low half, which is often negative.
fn is_sign_extended(pairs: &[Pair<4>]) -> bool {
    let values = || pairs.iter().map(|pair| i32::from_le_bytes(pair[0]));
    compute_fraction(values().map(|value| i16::try_from(value).is_ok())) > 0.99
        && (0.1..0.9).contains(&compute_fraction(values().map(|value| value < 0)))
}

/// Whether the low half is random and the high half a signal, as in an int32 whose steps exceed 16 bits.
fn has_random_low_half(pairs: &[Pair<4>]) -> bool {
    let compute_step_fraction = |offset, steps: Range<u16>| {
        compute_fraction(pairs.iter().map(|pair| steps.contains(&compute_step(pair, offset))))
    };
    compute_step_fraction(0, 0..SMALL_STEP) < 0.06
        && compute_step_fraction(2, 1..SMALL_STEP) > 0.1
        && compute_step_fraction(2, 0..SMALL_STEP) > 0.9
}

/// Whether the low half stays smooth while the high half changes, as in two 16-bit channels.
fn has_independent_halves(pairs: &[Pair<4>]) -> bool {
    let is_independent = |pair: &Pair<4>| compute_step(pair, 2) > 1 && (1..SMALL_STEP).contains(&compute_step(pair, 0));
    compute_fraction(pairs.iter().map(is_independent)) > 0.3
}

fn is_centred_on(pairs: &[Pair<2>], centre: u16) -> bool {
    compute_fraction(pairs.iter().map(|pair| compute_step(&[pair[0], centre.to_le_bytes()], 0) < 0x4000)) > 0.75
}

/// Whether the signal takes small steps across `minimum`, the bit pattern of the declared type's lowest value.
/// A step from exactly one limit of the range to the other is saturation.
fn has_wraps(excerpt: &Excerpt, lag: usize, minimum: u16) -> bool {
    let is_wrap = |pair: &Pair<2>| {
        let [before, after] = get_halves(pair, 0).map(|word| word.wrapping_sub(minimum));
        (u16::MAX - SMALL_STEP..u16::MAX).contains(&before.abs_diff(after))
    };
    excerpt.windows.iter().flat_map(|window| iterate_pairs(window, lag)).filter(is_wrap).nth(1).is_some()
}

/// A constant first byte is that of 8-bit samples that were scaled to 16 bits. A step into saturation is no evidence.
fn is_smoother_when_swapped(pairs: &[Pair<2>]) -> bool {
    let is_saturated = |pair: &Pair<2>| get_halves(pair, 0).iter().any(|word| matches!(word, 0x7fff | 0x8000));
    let comparisons = pairs.iter().zip(swap_bytes(pairs)).filter(|(pair, _)| !is_saturated(pair));
    compute_fraction(comparisons.map(|(pair, swapped)| compute_step(&swapped, 0) < compute_step(pair, 0) / 8)) > 0.7
        && compute_fraction(pairs.iter().map(|pair| pair[0][0] != pair[1][0])) > 0.02
}
