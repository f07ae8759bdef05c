use dspk_ops::{Device, Error, events::*};
use dspk_tests::events::{compute_noise_level, compute_quantile};
use faer::Mat;

use super::{generate_quantised_noise, upload_block};
use crate::{Suite, add_tests, assert_error_contains};

pub(super) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        quantiles_match_sorting,
        quantiles_of_edge_case_values_are_exact,
        quantiles_of_long_blocks_are_exact,
        levels_match_f64_reference,
        invalid_samples_and_arguments_return_errors,
    );
}

fn assert_quantiles_exact(device: &Device, signal: &Mat<f64>, fractions: &[f64]) {
    let block = upload_block(device, signal);
    let compute_per_channel = |statistic: &dyn Fn(&[f64]) -> f64| -> Vec<_> {
        (0..signal.ncols()).map(|channel| statistic(signal.col_as_slice(channel)) as f32).collect()
    };
    let expected: Vec<_> =
        fractions.iter().map(|&fraction| compute_per_channel(&|values| compute_quantile(values, fraction))).collect();
    assert_eq!(quantiles(&block, fractions).unwrap(), expected, "{block:?}");
    assert_eq!(noise_levels(&block).unwrap(), compute_per_channel(&compute_noise_level), "{block:?}");
}

fn quantiles_match_sorting(device: &Device) {
    for (sample_count, channel_count) in [(1, 3), (2, 1), (7, 48), (1000, 37), (2501, 64)] {
        for step in [1e-9, 10.0] {
            assert_quantiles_exact(
                device,
                &generate_quantised_noise(sample_count, channel_count, step),
                &[0.0, 0.01, 0.5, 0.731, 1.0],
            );
        }
    }
}

fn quantiles_of_edge_case_values_are_exact(device: &Device) {
    let noise = generate_quantised_noise(600, 7, 1e-9);
    let get_value = |i: usize, j: usize| match j {
        0 => 0.0,
        1 => -7.5,
        // The two middle values differ in their first radix digit.
        2 => [-1e30, 1e-30][i % 2],
        // These differ only in the last digit.
        3 => f32::from_bits(0xc2f0_0000 + (i as u32 * 7) % 300),
        4 => [-0.0, 0.0, 1.0][i % 3],
        5 => noise[(i, j)] as f32 + 30_000.0,
        _ => noise[(i, j)] as f32 * 2f32.powi(i as i32 % 160 - 80),
    };
    assert_quantiles_exact(device, &Mat::from_fn(600, 7, |i, j| get_value(i, j).into()), &[0.0, 0.25, 0.5, 0.999, 1.0]);
}

fn quantiles_of_long_blocks_are_exact(device: &Device) {
    assert_quantiles_exact(device, &generate_quantised_noise(700_000, 1, 1e-9), &[0.9]);
}

fn levels_match_f64_reference(device: &Device) {
    for (sample_count, channel_count) in [(1, 3), (33, 48), (1025, 37), (300_001, 3)] {
        let noise = generate_quantised_noise(sample_count, channel_count, 0.25);
        let signal = Mat::from_fn(sample_count, channel_count, |i, j| noise[(i, j)] + 9000.0 * (j % 3) as f64);
        let Levels { mean, rms } = levels(&upload_block(device, &signal)).unwrap();
        for (channel, column) in signal.col_iter().enumerate() {
            let expected = column.norm_l2() / (sample_count as f64).sqrt();
            assert!((rms[channel] - expected).abs() <= 3e-7 * expected, "{sample_count} × {channel_count}");
            assert!((mean[channel] - column.sum() / sample_count as f64).abs() <= 3e-7 * expected);
        }
    }
}

fn invalid_samples_and_arguments_return_errors(device: &Device) {
    let mut signal = generate_quantised_noise(1500, 3, 1.0);
    for non_finite in [f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
        signal[(1234, 1)] = non_finite;
        let block = upload_block(device, &signal);
        assert_error_contains(levels(&block), "sample 1234 of channel 1");
        assert_error_contains(quantiles(&block, &[0.5]), "sample 1234 of channel 1");
        assert_error_contains(noise_levels(&block), "sample 1234 of channel 1");
    }
    signal[(1234, 1)] = 1e30;
    let block = upload_block(device, &signal);
    assert_error_contains(levels(&block), "channel 1 overflows float32");
    assert_error_contains(quantiles(&block, &[50.0]), "from 0 to 1, got 50");
    assert_error_contains(quantiles(&block, &[f64::NAN]), "from 0 to 1");
    assert!(matches!(quantiles(&block, &[0.5; 1025]), Err(Error::LimitExceeded { actual: 1025, limit: 1024, .. })));
    assert_error_contains(noise_levels(&block.slice_leading_rows(0).unwrap()), "no samples");
    assert_error_contains(levels(&block.reshape(&[4500]).unwrap()), "(samples, channels)");
    assert!(quantiles(&block, &[]).unwrap().is_empty());
}
