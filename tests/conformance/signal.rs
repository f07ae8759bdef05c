//! Decoding, IIR filters, references, channel matrices, delay correction and quantisation.

use std::f64::consts::TAU;

use dspk_ops::{Buffer, Device, Error, signal::*};
use dspk_tests::{
    error_metrics::*,
    matrices::{create_rng, generate_gaussian},
    signals::*,
};
use faer::Mat;
use rand::RngExt;

use crate::{Suite, add_tests, assert_error_contains};

pub(crate) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        decoder_converts_every_sample_type,
        butterworth_filters_match_pole_zero_reference,
        low_cutoffs_are_stable,
        chunks_with_halos_match_complete_signal,
        causal_filter_keeps_state_between_blocks,
        common_references_match_sorted_reference,
        channel_matrices_match_products,
        channel_matrices_are_accurate_at_any_scale,
        delay_correction_aligns_sampling_times,
        quantiser_saturates_and_counts_clipped_samples,
        invalid_arguments_return_errors,
    );
}

pub(crate) const SAMPLE_RATE: f64 = 30_000.0;

/// Each centre, with its reference implementation.
pub(crate) const CENTRES: [(Centre, CentreFn); 3] = [
    (Centre::Median, compute_median),
    (Centre::Mean, |values| values.iter().sum::<f64>() / values.len() as f64),
    (Centre::LowerMedian, |values| compute_median([&values[..], &[f64::MIN][..1 - values.len() % 2]].concat())),
];

pub(crate) fn upload_block(device: &Device, signal: &Mat<f64>) -> Buffer<f32> {
    device.upload(&flatten_matrices(std::slice::from_ref(signal)), &[signal.nrows(), signal.ncols()]).unwrap()
}

pub(crate) fn download_block(result: dspk_ops::Result<Buffer<f32>>) -> Mat<f64> {
    download_matrices(&result.unwrap()).remove(0)
}

pub(crate) fn generate_counts(sample_count: usize, channel_count: usize, offset: f64) -> Mat<f64> {
    let noise = generate_noise(sample_count, channel_count, sample_count as u64);
    Mat::from_fn(sample_count, channel_count, |i, j| {
        (noise[(i, j)] + offset + 300.0 * (i as f64 / 4000.0 + j as f64).sin()).round()
    })
}

fn decoder_converts_every_sample_type(device: &Device) {
    fn assert_decodes<S: Sample>(device: &Device, extremes: [S; 3], to_f32: fn(S) -> f32) {
        let (row_count, stride, columns) = (7, 5, [Some(4), None, Some(0), Some(3)]);
        let raw: Vec<_> = (0..row_count * stride).map(|i| extremes[i % 3]).collect();
        let decoder = SampleDecoder::new(device, S::TYPE, stride, &columns).unwrap();
        let expected =
            raw.chunks(stride).flat_map(|row| columns.map(|column| column.map_or(0.0, |column| to_f32(row[column]))));
        let actual = decoder.apply(&device.upload(&raw, &[row_count, stride]).unwrap()).unwrap();
        assert_eq!(actual.to_vec().unwrap(), expected.collect::<Vec<_>>());
    }
    assert_decodes(device, [i16::MIN, -1, i16::MAX], f32::from);
    assert_decodes(device, [0, 32768, u16::MAX], f32::from);
    assert_decodes(device, [i32::MIN, -1, 1 << 23], |sample| sample as f32);
    assert_decodes(device, [f32::MIN, -1e-30, 0.5], f32::from);

    let raw = device.upload(&[f32::NAN, 0.0, 0.0, 0.0, 0.0, f32::INFINITY, 0.0, f32::NAN], &[4, 2]).unwrap();
    let decoder = SampleDecoder::new(device, SampleType::Float32, 2, &[Some(1)]).unwrap();
    assert_error_contains(decoder.apply(&raw), "sample 2 of channel 1");
}

pub(crate) fn compute_filter_error(device: &Device, design: Butterworth, signal: &Mat<f64>) -> f64 {
    let oracle = PolesAndZeros::from_design(&design, SAMPLE_RATE);
    let actual =
        download_block(Filter::new(device, &design, SAMPLE_RATE).unwrap().apply(&upload_block(device, signal)));
    compute_relative_error(&actual, &map_channels(signal, |channel| oracle.filter_zero_phase(channel)))
}

fn butterworth_filters_match_pole_zero_reference(device: &Device) {
    let bands = [
        Band::HighPass(300.0),
        Band::LowPass(6000.0),
        Band::BandPass(300.0, 6000.0),
        Band::BandPass(900.0, 1100.0),
        Band::HighPass(14_000.0),
    ];
    for (order, band) in [1, 3, 4, 5].into_iter().flat_map(|order| bands.map(|band| (order, band))) {
        let error = compute_filter_error(device, Butterworth { order, band }, &generate_counts(5003, 3, 2000.0));
        assert!(error < 1e-4, "order {order}, {band:?}: {error:e}");
    }
    for (sample_count, channel_count) in [(2, 1), (12, 3), (13, 32), (700, 48)] {
        let signal = generate_counts(sample_count, channel_count, 30_000.0);
        let error = compute_filter_error(device, Butterworth { order: 3, band: bands[0] }, &signal);
        assert!(error < 1e-4, "{sample_count} × {channel_count}: {error:e}");
    }
}

fn low_cutoffs_are_stable(device: &Device) {
    let signal = generate_counts(300_000, 1, 2000.0);
    for band in [
        Band::HighPass(100.0),
        Band::HighPass(10.0),
        Band::HighPass(1.0),
        Band::LowPass(5.0),
        Band::BandPass(1.0, 300.0),
    ] {
        let error = compute_filter_error(device, Butterworth { order: 3, band }, &signal);
        assert!(error < 1e-3, "{band:?}: {error:e}");
    }
}

fn chunks_with_halos_match_complete_signal(device: &Device) {
    let signal = generate_counts(4000, 3, 2000.0);
    let filter = Filter::new(device, &Butterworth { order: 3, band: Band::HighPass(300.0) }, SAMPLE_RATE).unwrap();
    let expected = download_block(filter.apply(&upload_block(device, &signal)));
    for rows in [0..1, 5..900, 1999..2000, 2000..4000, 3999..4000usize] {
        let (start, end) = (rows.start.saturating_sub(filter.margin()), (rows.end + filter.margin()).min(4000));
        let input = upload_block(device, &signal.get(start..end, ..).to_owned());
        let actual = download_block(filter.apply_within(&input, rows.start - start..rows.end - start));
        assert!(compute_max_abs(&(actual - expected.get(rows, ..))) < 1e-3);
    }
}

fn causal_filter_keeps_state_between_blocks(device: &Device) {
    let (signal, design) =
        (generate_counts(2000, 6, 2000.0), Butterworth { order: 3, band: Band::BandPass(300.0, 6000.0) });
    let filter_chunks = |boundaries: &[usize]| {
        let mut filter = CausalFilter::new(device, &design, SAMPLE_RATE, 6).unwrap();
        let filter_chunk = |bounds: &[usize]| {
            let chunk = upload_block(device, &signal.get(bounds[0]..bounds[1], ..).to_owned());
            filter.apply(&chunk).unwrap().to_vec().unwrap()
        };
        boundaries.windows(2).flat_map(filter_chunk).collect::<Vec<_>>()
    };
    let actual = filter_chunks(&[0, 2000]);
    assert_eq!(filter_chunks(&[0, 0, 1, 2, 31, 31, 1500, 2000]), actual);
    let oracle = PolesAndZeros::from_design(&design, SAMPLE_RATE);
    let expected = map_channels(&signal, |channel| oracle.filter_causal(channel));
    assert!(compute_relative_error(&to_matrix(&actual, 6), &expected) < 1e-4);
}

fn common_references_match_sorted_reference(device: &Device) {
    let rng = &mut create_rng(1);
    for (channel_count, label_count) in [(1, 1), (2, 1), (37, 3), (384, 1), (400, 4)] {
        // Rows range from all ties to none.
        let normal = generate_gaussian(60, channel_count, rng);
        let signal = round_matrix::<f32>(&Mat::from_fn(60, channel_count, |i, j| {
            if i < 30 { (normal[(i, j)] * i as f64 / 4.0).round() } else { normal[(i, j)] }
        }));
        let groups: Vec<_> = (0..channel_count)
            .map(|channel| (channel % 11 != 5).then(|| 10 * rng.random_range(0..label_count)))
            .collect();
        for (centre, compute_centre) in CENTRES {
            let actual =
                download_block(Reference::new(device, centre, &groups).unwrap().apply(&upload_block(device, &signal)));
            let get_members =
                |i: usize, group| (0..channel_count).filter(|&j| groups[j] == group).map(|j| signal[(i, j)]).collect();
            let expected = Mat::from_fn(60, channel_count, |i, j| {
                signal[(i, j)] - groups[j].map_or(0.0, |_| compute_centre(get_members(i, groups[j])))
            });
            assert!(compute_max_abs(&(actual - expected)) < 4e-6, "{centre:?} of {channel_count}");
        }
    }
}

fn upload_matrix(device: &Device, weights: &Mat<f64>) -> ChannelMatrix {
    ChannelMatrix::new(device, &flatten_matrices(std::slice::from_ref(weights)), weights.ncols()).unwrap()
}

fn channel_matrices_match_products(device: &Device) {
    use ChannelMatrixSchedule::{Gemm, Mma, Tiled};
    let (rng, capabilities) = (&mut create_rng(2), device.capabilities());
    let unaligned = if capabilities.cpu_core_count.is_some() { Tiled } else { Gemm };
    let aligned = if capabilities.has_tensor_cores { Mma } else { unaligned };
    let cases = [
        (1, 1, 1, Tiled),
        (5, 9, 9, Tiled),
        (64, 64, 6, Tiled),
        (35, 48, 0, Tiled),
        (70, 70, 70, unaligned),
        (100, 76, 20, Tiled),
        (100, 76, 76, aligned),
        (32, 20, 0, Tiled),
    ];
    for (output_count, input_count, bandwidth, schedule) in cases {
        let dense = round_matrix::<f32>(&generate_gaussian(output_count, input_count, rng));
        let get_weight = |i: usize, j| if i.abs_diff(j) < bandwidth { dense[(i, j)] } else { 0.0 };
        let weights = Mat::from_fn(output_count, input_count, get_weight);
        let signal = round_matrix::<f32>(&generate_gaussian(69, input_count, rng));
        let matrix = upload_matrix(device, &weights);
        assert_eq!(matrix.get_schedule(), schedule, "{output_count} × {input_count}, bandwidth {bandwidth}");
        let actual = download_block(matrix.apply(&upload_block(device, &signal)));
        assert!(compute_max_abs(&(actual - &signal * weights.transpose())) < 2e-5);
    }
}

fn channel_matrices_are_accurate_at_any_scale(device: &Device) {
    type ExponentFn = fn(usize, usize) -> i32;
    let (row_count, output_count, input_count, rng) = (150, 72, 788, &mut create_rng(3));
    let scalings: [(ExponentFn, ExponentFn); 5] = [
        (|_, _| 0, |_, _| 0),
        (|row, _| row as i32 - 75, |output, _| 36 - output as i32),
        // Channels in different units: with compensating weights, and then with separate outputs.
        (|_, input| input as i32 % 5 * 25 - 50, |_, input| 50 - input as i32 % 5 * 25),
        (|_, input| input as i32 % 3 * -45, |output, input| if output % 3 == input % 3 { 0 } else { -999 }),
        // A tile's outputs use only some of the inputs, or none.
        (|_, _| 100, |output, input| if output < 64 && input / 400 == output / 32 { 0 } else { -999 }),
    ];
    for (case, (sample_exponent, weight_exponent)) in scalings.into_iter().enumerate() {
        let mut generate_scaled = |row_count: usize, get_exponent: ExponentFn| {
            let normal = generate_gaussian(row_count, input_count, rng);
            let scale_entry = |i, j| normal[(i, j)] * 2f64.powi(get_exponent(i, j));
            round_matrix::<f32>(&Mat::from_fn(row_count, input_count, scale_entry))
        };
        let mut signal = generate_scaled(row_count, sample_exponent);
        let weights = generate_scaled(output_count, weight_exponent);
        let matrix = upload_matrix(device, &weights);
        assert_eq!(matrix.get_schedule() == ChannelMatrixSchedule::Mma, device.capabilities().has_tensor_cores);
        let actual = download_block(matrix.apply(&upload_block(device, &signal)));
        let square_entries = |a: &Mat<f64>| Mat::from_fn(a.nrows(), input_count, |i, j| a[(i, j)].powi(2));
        let errors = &actual - &signal * weights.transpose();
        let powers = square_entries(&signal) * square_entries(&weights).transpose();
        let is_close = |index: (usize, usize)| errors[index].abs() <= 1e-5 * powers[index].sqrt();
        assert!((0..row_count).all(|i| (0..output_count).all(|j| is_close((i, j)))), "case {case}");

        // A row's result is bitwise independent of its index and of the other rows.
        (signal[(20, 0)], signal[(21, 1)]) = (f64::NAN, 1e-40);
        let subset = download_block(matrix.apply(&upload_block(device, &signal.subrows(20, 100).to_owned())));
        assert!(subset[(0, 0)].is_nan() && subset.subrows(2, 98) == actual.subrows(22, 98), "case {case}");
    }
}

fn delay_correction_aligns_sampling_times(device: &Device) {
    let delays: Vec<_> = (0..13).map(|slot| f64::from(slot) / 13.0).collect();
    let compute_sample = |time: f64| {
        2000.0
            + [300.0, 4000.0, 12_000.0]
                .iter()
                .map(|frequency| (TAU * frequency * time / SAMPLE_RATE).sin())
                .sum::<f64>()
    };
    let sampled = Mat::from_fn(301, 13, |i, j| compute_sample(i as f64 + delays[j]));
    let corrected =
        download_block(DelayCorrection::new(device, &delays).unwrap().apply(&upload_block(device, &sampled)));
    let margin = DelayCorrection::MARGIN;
    assert!(
        compute_max_abs(&Mat::from_fn(301 - 2 * margin, 13, |i, j| corrected[(i + margin, j)]
            - compute_sample((i + margin) as f64)))
            < 2e-3
    );
}

fn quantiser_saturates_and_counts_clipped_samples(device: &Device) {
    let values = [0.0, 0.2, -0.3, 16383.6, 16384.0, -16384.0, -16385.0, 1e30, -3.0f32];
    let (rounded, clipped) =
        Quantiser::new(2.0).unwrap().apply(&device.upload(&values.repeat(501), &[501, 9]).unwrap()).unwrap();
    assert_eq!(rounded.to_vec().unwrap(), [0, 0, -1, 32767, 32767, -32768, -32768, 32767, -6].repeat(501));
    assert_eq!(clipped.to_vec().unwrap().iter().sum::<u32>(), 3 * 501);
}

fn invalid_arguments_return_errors(device: &Device) {
    let create_filter = |order, band| Filter::new(device, &Butterworth { order, band }, SAMPLE_RATE);
    assert_error_contains(create_filter(3, Band::HighPass(15_000.0)), "Nyquist");
    assert_error_contains(create_filter(3, Band::LowPass(f64::NAN)), "15000 Hz, got NaN");
    assert_error_contains(create_filter(3, Band::BandPass(600.0, 300.0)), "upper cut-off, 300 Hz, got 600");
    assert!(matches!(
        create_filter(0, Band::HighPass(300.0)),
        Err(Error::InvalidParameter { name, value, .. }) if name.contains("order") && value == "0"
    ));
    let input = upload_block(device, &Mat::zeros(2, 3));
    let filter = create_filter(3, Band::HighPass(300.0)).unwrap();
    assert_error_contains(filter.apply_within(&input, 1..3), "within a block of 2 samples, got 1..3");
    assert!(matches!(
        Reference::new(device, Centre::Mean, &[None; 4]).unwrap().apply(&input),
        Err(Error::ShapeMismatch { expected, actual, .. }) if expected == "(samples, 4)" && actual == [2, 3]
    ));
    assert!(matches!(ChannelMatrix::new(device, &[f32::NAN], 1), Err(Error::NonFinite { .. })));
    assert_error_contains(ChannelMatrix::new(device, &[0.0; 5], 2), "number of weights, 5, got 2");
    let create_decoder = |column| SampleDecoder::new(device, SampleType::Int16, 3, &[Some(column)]);
    assert!(matches!(create_decoder(4), Err(Error::IndexOutOfRange { index: 4, len: 3, .. })));
    assert_error_contains(create_decoder(0).unwrap().apply(&input), "expected int16, got float32");
    assert_error_contains(DelayCorrection::new(device, &[1.5]), "channel 0, in samples, must be from -1 to 1, got 1.5");
    assert_error_contains(Quantiser::new(0.0), "scale");
}
