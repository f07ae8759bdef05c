use cubecl::bytes::Bytes;
use dspk_ops::{Buffer, Device, Error, Probe, events::*};
use dspk_tests::{
    error_metrics::{compute_eigenvalues, compute_identity_error, compute_max_abs, download_matrices},
    events::{are_neighbours, get_padded_sample},
    matrices::{create_rng, generate_gaussian},
    signals::compute_covariance,
};
use faer::{Mat, Scale};

use super::{SAMPLE_RATE, create_two_shank_probe, generate_quantised_noise, upload_block};
use crate::{Suite, add_tests, assert_error_contains};

pub(super) fn register(suite: &mut Suite) {
    add_tests!(
        suite,
        waveforms_match_source_samples,
        components_match_faer,
        zero_events_give_empty_results,
        invalid_arguments_return_errors,
        overwritten_channel_indices_stay_in_bounds
    );
}

fn cut_waveforms(cutter: &WaveformCutter, block: &Buffer<f32>, indices: &[(u64, u32)]) -> dspk_ops::Result<Waveforms> {
    let (samples, channels) = indices.iter().copied().unzip();
    cutter.cut(block, &BlockPeaks::new(block, &Peaks { samples, channels, ..Peaks::default() })?)
}

fn waveforms_match_source_samples(device: &Device) {
    let (signal, probe) = (generate_quantised_noise(200, 21, 1e-9), create_two_shank_probe(21));
    let indices = [(199, 20), (0, 0), (100, 14), (100, 15), (7, 8), (180, 2)];
    for (radius, peak_offset, waveform_len) in [(Some(50.0), 21, 60), (None, 0, 1), (Some(1e3), 250, 301)] {
        let [before_ms, after_ms] = [peak_offset, waveform_len - peak_offset].map(|samples| samples as f64 / 30.0);
        let cutter =
            WaveformCutter::new(device, &probe, SAMPLE_RATE, &WaveformOptions { before_ms, after_ms, radius }).unwrap();
        let waveforms = cut_waveforms(&cutter, &upload_block(device, &signal), &indices).unwrap();
        let (values, channels) = (waveforms.values(), waveforms.channels().to_vec().unwrap());
        assert_eq!(cutter.samples_before(), peak_offset);
        for ((cut, actual_channels), (sample, centre)) in
            download_matrices(values).iter().zip(channels.chunks(values.shape()[1])).zip(indices)
        {
            let is_neighbour =
                |&other: &u32| are_neighbours(&probe, centre as usize, other as usize, radius.unwrap_or(0.0));
            let mut expected_channels: Vec<_> = (0..21).filter(is_neighbour).collect();
            let get_expected = |i: usize, t: usize| {
                expected_channels.get(i).map_or(0.0, |&other| {
                    get_padded_sample(&signal, (sample + t as u64) as i64 - peak_offset as i64, other as usize)
                })
            };
            assert_eq!(*cut, Mat::from_fn(actual_channels.len(), waveform_len, get_expected));
            expected_channels.resize(expected_channels.len().max(actual_channels.len()), NO_CHANNEL);
            assert_eq!(actual_channels, expected_channels);
        }
    }
}

fn components_match_faer(device: &Device) {
    const COMPONENT_COUNT: usize = 5;
    for (waveform_len, max_count) in [(7, 70_000), (32, 1000)] {
        let counts = [300, 0, 1, 3, max_count];
        let mut channel_indices: Vec<_> = (0..).zip(counts).flat_map(|(channel, count)| vec![channel; count]).collect();
        channel_indices.extend([NO_CHANNEL; 2]);
        let waveform_count = channel_indices.len();
        let channel_indices: Vec<_> = (0..waveform_count).map(|i| channel_indices[i * 7919 % waveform_count]).collect();
        let mixing =
            Mat::from_fn(waveform_len, waveform_len, |i, j| 30.0 * 0.7f64.powi(i as i32) * ((i * j) as f64).cos());
        let deviations = generate_gaussian(waveform_count, waveform_len, &mut create_rng(1)) * mixing;
        let samples = Mat::from_fn(waveform_count, waveform_len, |i, j| {
            f64::from((deviations[(i, j)] + 500.0 * j as f64) as f32)
        });
        let values = upload_block(device, &samples).reshape(&[waveform_count / 2, 2, waveform_len]).unwrap();
        let waveforms = Waveforms::new(values, &channel_indices).unwrap();

        let fitted = Components::fit(&waveforms, counts.len(), COMPONENT_COUNT).unwrap();
        let scores = download_matrices(
            &fitted.project(&waveforms).unwrap().reshape(&[waveform_count, COMPONENT_COUNT]).unwrap(),
        )
        .remove(0);
        let (means, variances) =
            (download_matrices(fitted.means()).remove(0), download_matrices(fitted.variances()).remove(0));
        assert_eq!(fitted.counts(), counts);
        assert!(
            (0..waveform_count).filter(|&i| channel_indices[i] == NO_CHANNEL).all(|i| scores.row(i).norm_max() == 0.0)
        );
        for (channel, vectors) in download_matrices(fitted.vectors()).iter().enumerate() {
            let members: Vec<_> = (0..waveform_count).filter(|&i| channel_indices[i] == channel as u32).collect();
            let select_rows =
                |matrix: &Mat<f64>| Mat::from_fn(members.len(), matrix.ncols(), |i, j| matrix[(members[i], j)]);
            let (channel_samples, rank) = (select_rows(&samples), members.len().saturating_sub(1).min(COMPONENT_COUNT));
            let centred = Mat::from_fn(channel_samples.nrows(), waveform_len, |i, j| {
                channel_samples[(i, j)] - means[(channel, j)]
            });
            assert!(centred.col_iter().all(|column| column.sum().abs() <= 5e-3 * channel_samples.nrows() as f64));
            assert!(compute_max_abs(&(select_rows(&scores) - &centred * vectors.transpose())) < 1e-3);
            assert!(
                (rank..COMPONENT_COUNT).all(|k| vectors.row(k).norm_max() == 0.0 && variances[(channel, k)] == 0.0)
            );
            if rank > 0 {
                let expected = compute_covariance(&channel_samples)
                    * Scale(channel_samples.nrows() as f64 / (channel_samples.nrows() - 1) as f64);
                let mut spectrum = compute_eigenvalues(&expected);
                spectrum.sort_by(|a, b| b.total_cmp(a));
                let (actual, tolerance) = (vectors.subrows(0, rank), 2e-5 * spectrum[0]);
                let scaled = Mat::from_fn(rank, waveform_len, |k, j| spectrum[k] * actual[(k, j)]);
                assert!((0..rank).all(|k| (variances[(channel, k)] - spectrum[k]).abs() < tolerance));
                assert!(compute_max_abs(&(actual * &expected - scaled)) < tolerance, "channel {channel}");
                assert!(compute_identity_error(&(actual * actual.transpose())) < 2e-5);
            }
        }
    }
}

fn zero_events_give_empty_results(device: &Device) {
    let options = WaveformOptions { before_ms: 0.1, after_ms: 0.13, radius: None };
    let cutter = WaveformCutter::new(device, &Probe::from_channel_count(3), SAMPLE_RATE, &options).unwrap();
    let waveforms = cut_waveforms(&cutter, &upload_block(device, &generate_quantised_noise(50, 3, 1.0)), &[]).unwrap();
    assert_eq!(waveforms.values().shape(), [0, 1, 7]);
    let fitted = Components::fit(&waveforms, 3, 2).unwrap();
    assert_eq!(fitted.vectors().to_vec().unwrap(), [0.0; 42]);
    assert_eq!(fitted.project(&waveforms).unwrap().shape(), [0, 1, 2]);
}

fn invalid_arguments_return_errors(device: &Device) {
    let (probe, valid_options) =
        (create_two_shank_probe(5), WaveformOptions { before_ms: 0.1, after_ms: 0.13, radius: Some(20.0) });
    let cutter = |options| WaveformCutter::new(device, &probe, SAMPLE_RATE, &options);
    assert_error_contains(cutter(WaveformOptions { before_ms: -1.0, ..valid_options }), "time before");
    assert_error_contains(
        cutter(WaveformOptions { before_ms: 0.0, after_ms: 0.0, ..valid_options }),
        "at least one sample",
    );
    let mut signal = generate_quantised_noise(50, 5, 1.0);
    signal[(30, 3)] = f64::NAN;
    let cut = |indices: &[(u64, u32)]| cut_waveforms(&cutter(valid_options)?, &upload_block(device, &signal), indices);
    assert_error_contains(cut(&[(3, 0), (50, 0)]), "the sample of peak 1 is 50");
    assert_error_contains(cut(&[(3, 5)]), "the channel of peak 0 is 5");
    assert_error_contains(Components::fit(&cut(&[(30, 3), (9, 3)]).unwrap(), 5, 2), "on channel 3");
    let waveforms = cut(&[(9, 3), (20, 3)]).unwrap();
    assert_error_contains(Components::fit(&waveforms, 5, 8), "from 1 to 7, got 8");
    assert!(matches!(Components::fit(&waveforms, 3, 2), Err(Error::IndexOutOfRange { index: 3, len: 3, .. })));
    assert_error_contains(Waveforms::new(waveforms.values().clone(), &[0]), "channel indices, one per waveform, got 1");
    let other_peaks =
        BlockPeaks::new(&upload_block(device, &generate_quantised_noise(60, 5, 1.0)), &Peaks::default()).unwrap();
    assert_error_contains(
        cutter(valid_options).unwrap().cut(&upload_block(device, &signal), &other_peaks),
        "of shape [60, 5], got [50, 5]",
    );
    let longer =
        cut_waveforms(&cutter(WaveformOptions::default()).unwrap(), &upload_block(device, &signal), &[(9, 0)]).unwrap();
    assert_error_contains(
        Components::fit(&waveforms, 5, 2).unwrap().project(&longer),
        "7 samples per waveform, as in the fit, got 60",
    );
}

/// A caller can write to the memory behind `Waveforms::channels` after the indices were validated.
fn overwritten_channel_indices_stay_in_bounds(device: &Device) {
    let values = upload_block(device, &generate_quantised_noise(16, 7, 1.0)).reshape(&[16, 1, 7]).unwrap();
    let waveforms = Waveforms::new(values, &[0; 16]).unwrap();
    let fitted = Components::fit(&waveforms, 2, 3).unwrap();
    let mut expected = fitted.project(&waveforms).unwrap().to_vec().unwrap();
    assert!(!expected.contains(&0.0));
    expected[..6].fill(0.0);

    let mut channels = vec![0u32; 16];
    (channels[0], channels[1]) = (2, 1 << 30);
    let handle = waveforms.channels().handle();
    let contents = handle.clone().offset_end(handle.size_in_used() - size_of_val(&channels[..]) as u64);
    device.client().write(&contents, Bytes::from_elems(channels));
    assert_eq!(fitted.project(&waveforms).unwrap().to_vec().unwrap(), expected);
    assert!(matches!(
        Components::fit(&waveforms, 2, 3),
        Err(Error::IndexOutOfRange { index: 0x4000_0000, len: 2, .. })
    ));
}
