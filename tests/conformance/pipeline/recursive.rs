//! Band-stop and notch filters, and filters from second-order sections.

use std::f64::consts::{PI, TAU};

use dspk_ops::{Device, signal::*};
use dspk_tests::{error_metrics::*, signals::*};
use faer::Mat;

use crate::{
    Suite, add_tests, assert_error_contains,
    signal::{SAMPLE_RATE, compute_filter_error, download_block, generate_counts, upload_block},
};

pub(super) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        band_stops_match_pole_zero_reference,
        notches_match_direct_form,
        custom_sections_match_direct_form,
        long_settling_filter_is_independent_of_output_range,
        invalid_designs_return_errors,
    );
}

/// The textbook notch, from its −3 dB bandwidth.
fn design_notch(frequency: f64, quality: f64) -> [f64; 6] {
    let (gain, cosine) =
        (1.0 / (1.0 + (PI * frequency / quality / SAMPLE_RATE).tan()), (TAU * frequency / SAMPLE_RATE).cos());
    [gain, -2.0 * gain * cosine, gain, 1.0, -2.0 * gain * cosine, 2.0 * gain - 1.0]
}

fn compute_biquad_error(device: &Device, design: Design, biquads: &[[f64; 6]], order: usize, signal: &Mat<f64>) -> f64 {
    let actual = download_block(Filter::new(device, design, SAMPLE_RATE).unwrap().apply(&upload_block(device, signal)));
    let filter_reference =
        |channel: &[f64]| filter_forward_backward(channel, order, |values| filter_direct_form(biquads, values));
    compute_relative_error(&actual, &map_channels(signal, filter_reference))
}

fn band_stops_match_pole_zero_reference(device: &Device) {
    for (order, lower, upper) in [(1, 900.0, 1100.0), (2, 300.0, 6000.0), (3, 45.0, 55.0), (4, 9000.0, 14_000.0)] {
        let design = Butterworth { order, band: Band::BandStop(lower, upper) };
        let error = compute_filter_error(device, design, &generate_counts(20_000, 3, 0.0));
        assert!(error < 1e-4, "order {order}, {lower} to {upper}: {error:e}");
    }
}

fn notches_match_direct_form(device: &Device) {
    for (frequency, quality, sample_count) in
        [(50.0, 30.0, 200_000), (60.0, 5.0, 7), (3000.0, 30.0, 5000), (14e3, 2.0, 900)]
    {
        let noise = generate_counts(sample_count, 3, 0.0);
        let signal = Mat::from_fn(sample_count, 3, |i, j| {
            (noise[(i, j)] + 500.0 * (TAU * frequency * i as f64 / SAMPLE_RATE).sin()).round()
        });
        let biquads = [design_notch(frequency, quality)];
        let error = compute_biquad_error(device, Design::Notch { frequency, quality }, &biquads, 2, &signal);
        assert!(error < 1e-4, "{frequency} Hz: {error:e}");
    }
}

fn custom_sections_match_direct_form(device: &Device) {
    let design_resonator =
        |gain: f64, radius: f64| [gain, 2.0 * gain, gain, 1.0, -2.0 * radius * 0.1f64.cos(), radius * radius];
    let cases = [
        // Harmonics of the mains, a first-order section beside an unnormalised one, and no poles at all.
        (vec![design_notch(50.0, 30.0), design_notch(100.0, 30.0), design_notch(150.0, 30.0)], 6),
        (vec![[0.3, -0.3, 0.0, 1.0, -0.9, 0.0], [-1.0, 0.5, 2.0, -2.0, 1.0, -0.5]], 3),
        (vec![[0.25, 0.5, 0.25, 1.0, 0.0, 0.0]], 2),
        // A gain that underflows f32 in one section, and repeated poles.
        (vec![design_resonator(1e-50, 0.9), design_resonator(1e20, 0.95), design_resonator(1e23, 0.8)], 6),
        (vec![design_resonator(1e-3, 0.97); 6], 12),
        ((1..=24).map(|harmonic| design_notch(50.0 * f64::from(harmonic), 30.0)).collect(), 48),
    ];
    for (biquads, order) in cases {
        let error = compute_biquad_error(
            device,
            Design::Sections(biquads.clone()),
            &biquads,
            order,
            &generate_counts(12_000, 3, 0.0),
        );
        assert!(error < 1e-4, "{biquads:?}: {error:e}");
    }
    let (signal, biquads) = (generate_counts(500, 3, 0.0), vec![design_notch(1000.0, 3.0)]);
    let mut causal = CausalFilter::new(device, Design::Sections(biquads.clone()), SAMPLE_RATE, 3).unwrap();
    let expected = map_channels(&signal, |channel| filter_direct_form(&biquads, channel));
    assert!(compute_relative_error(&download_block(causal.apply(&upload_block(device, &signal))), &expected) < 1e-5);
}

fn long_settling_filter_is_independent_of_output_range(device: &Device) {
    let signal = upload_block(device, &generate_counts(30_000, 3, 2000.0));
    let filter = Filter::new(device, Design::Notch { frequency: 400.0, quality: 10.0 }, SAMPLE_RATE).unwrap();
    assert!((2000..10_000).contains(&filter.margin()));
    let expected = download_block(filter.apply(&signal));
    for rows in [0..1, 255..257, 9000..21_000, 29_999..30_000] {
        let actual = download_block(filter.apply_within(&signal, rows.clone()));
        assert!(compute_max_abs(&(actual - expected.get(rows, ..))) < 2e-3);
    }
}

fn invalid_designs_return_errors(device: &Device) {
    let create_filter = |design: Design| Filter::new(device, design, SAMPLE_RATE);
    let stable = design_notch(50.0, 30.0);
    assert_error_contains(create_filter(Design::Notch { frequency: 15_000.0, quality: 30.0 }), "Nyquist");
    assert_error_contains(create_filter(Design::Notch { frequency: 50.0, quality: 0.0 }), "quality");
    assert_error_contains(
        create_filter(Design::Butterworth(Butterworth { order: 2, band: Band::BandStop(60.0, 50.0) })),
        "upper cut-off, 50 Hz, got 60",
    );
    assert_error_contains(create_filter(Design::Sections(Vec::new())), "sections must be from 1 to 24, got 0");
    assert_error_contains(create_filter(Design::Sections(vec![stable; 25])), "got 25");
    assert_error_contains(create_filter(Design::Sections(vec![[f64::NAN; 6]])), "section 0 of the filter contains NaN");
    assert_error_contains(
        create_filter(Design::Sections(vec![[1e300, 0.0, 0.0, 1.0, 0.0, 0.0]])),
        "gain overflows float32",
    );
    for poles in
        [[1.0, -1.0, 0.0], [1.0, 1.0, 0.0], [1.0, 0.0, 1.0], [1.0, -2.5, 0.9], [1.0, 0.0, 1.1], [0.0, 1.0, 0.0]]
    {
        let section = [1.0, 0.0, 0.0, poles[0], poles[1], poles[2]];
        assert_error_contains(
            create_filter(Design::Sections(vec![stable, section])),
            "section 1 of the filter must be stable",
        );
    }
}
