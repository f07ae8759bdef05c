"""Filters against SciPy in float64, and references and events against SpikeInterface."""

import pickle

import dspk
import numpy as np
import pytest
import spikeinterface as si
import spikeinterface.preprocessing as sp
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_relative_error
from scipy import signal
from sklearn.decomposition import PCA
from spikeinterface.sortingcomponents.peak_detection import detect_peaks
from synthetic import RATE

EMPTY_PIPELINE = dspk.Pipeline(RATE)
ELLIPTIC = signal.ellip(4, 0.5, 50, (300, 5000), "bandpass", fs=RATE, output="sos")


def create_butter_oracle(order, cutoff, kind):
    return lambda x: signal.sosfiltfilt(signal.butter(order, cutoff, kind, fs=RATE, output="sos"), x, axis=0)


def create_notch_oracle(frequency, quality):
    return lambda x: signal.filtfilt(*signal.iirnotch(frequency, quality, RATE), x, axis=0)


def create_convolve_oracle(taps):
    return lambda x: signal.convolve(x, np.asarray(taps)[:, None], "same")


def create_fir_case(taps, cutoff, kind, window):
    reference = create_convolve_oracle(signal.firwin(taps, cutoff, pass_zero=kind, window=window, fs=RATE))
    return EMPTY_PIPELINE.fir(taps, cutoff, kind, window=window), reference


def create_resample_case(up, down):
    return EMPTY_PIPELINE.resample(up, down), lambda x: signal.resample_poly(x, up, down, axis=0)


FILTERS = {
    "high-pass": (EMPTY_PIPELINE.highpass(300), create_butter_oracle(3, 300, "highpass")),
    "slow high-pass": (EMPTY_PIPELINE.highpass(1, order=2), create_butter_oracle(2, 1, "highpass")),
    "low-pass": (EMPTY_PIPELINE.lowpass(250, order=4), create_butter_oracle(4, 250, "lowpass")),
    "band-pass": (EMPTY_PIPELINE.bandpass(300, 6000, order=5), create_butter_oracle(5, (300, 6000), "bandpass")),
    "band-stop": (EMPTY_PIPELINE.bandstop(900, 1100, order=2), create_butter_oracle(2, (900, 1100), "bandstop")),
    "mains notch": (EMPTY_PIPELINE.notch(50), create_notch_oracle(50, 30)),
    "wide notch": (EMPTY_PIPELINE.notch(3000, 5), create_notch_oracle(3000, 5)),
    "sections": (EMPTY_PIPELINE.sosfiltfilt(ELLIPTIC), lambda x: signal.sosfiltfilt(ELLIPTIC, x, axis=0)),
    "even FIR": create_fir_case(64, 2000, "lowpass", "hamming"),
    "high-pass FIR": create_fir_case(301, 500, "highpass", "hann"),
    "band-pass FIR": create_fir_case(101, (300, 6000), "bandpass", ("kaiser", 7.0)),
    "band-stop FIR": create_fir_case(51, (3000, 6000), "bandstop", "blackman"),
    "taps": (EMPTY_PIPELINE.convolve([1, -2, 4, 0.5]), create_convolve_oracle([1, -2, 4, 0.5])),
    "down": create_resample_case(1, 12),
    "up": create_resample_case(2, 1),
    "rational": create_resample_case(10, 12),
    "a chain": (
        EMPTY_PIPELINE.resample(1, 3).notch(1000, 10).mix(np.tri(3, 8)),
        lambda x: signal.filtfilt(*signal.iirnotch(1000, 10, 1e4), signal.resample_poly(x, 1, 3), 0) @ np.tri(3, 8).T,
    ),
}


@pytest.mark.parametrize("name", FILTERS)
def test_filters_match_scipy(device, synthetic, name):
    (pipeline, reference), x = FILTERS[name], synthetic.samples[:30_001, :8]
    actual, expected = pickle.loads(pickle.dumps(pipeline)).apply(x, device=device), reference(x.astype(float))
    assert actual.shape == expected.shape and compute_relative_error(actual, expected) < 1e-4
    assert compute_relative_error(pipeline.apply(x, start=1001, stop=1700, device=device), expected[1001:1700]) < 1e-4


def test_multi_block_recording_matches_scipy(synthetic):
    x = np.tile(synthetic.samples[:, :8], (7, 1))
    expected = signal.resample_poly(create_butter_oracle(3, 300, "highpass")(x.astype(float)), 5, 6, axis=0)
    assert compute_relative_error(EMPTY_PIPELINE.highpass(300).resample(5, 6).apply(x), expected) < 1e-4


def test_causal_filter_matches_sosfilt(synthetic):
    x, causal = synthetic.samples[:3000, :8], dspk.CausalFilter(ELLIPTIC, 8)
    expected, _ = signal.sosfilt(ELLIPTIC, x, axis=0, zi=signal.sosfilt_zi(ELLIPTIC)[..., None] * x[0])
    assert (
        compute_relative_error(np.vstack([causal.process(block) for block in np.split(x, [1, 31, 2000])]), expected)
        < 1e-4
    )


def test_correct_delays_aligns_the_channels():
    time, delays = np.arange(400.0)[:, None], np.array([0, 0.25, 0.5, 0.9])
    corrected = EMPTY_PIPELINE.correct_delays(delays).apply(np.sin(0.5 * (time + delays)))
    assert_allclose(corrected[20:-20], np.tile(np.sin(0.5 * time), 4)[20:-20], atol=1e-3)


@pytest.mark.parametrize(
    ("create_pipeline", "message"),
    [
        (lambda: dspk.Pipeline().highpass(300), "sample_rate"),
        (lambda: EMPTY_PIPELINE.highpass(20_000), "15000"),
        (lambda: EMPTY_PIPELINE.resample(1, 100).lowpass(200), "150"),
        (lambda: EMPTY_PIPELINE.fir(11, 300, window="square"), "square"),
        (lambda: EMPTY_PIPELINE.resample(0, 1), "zero"),
        (lambda: EMPTY_PIPELINE.common_reference("mode"), "mode"),
        (lambda: EMPTY_PIPELINE.common_reference(groups=[0, 1]), "2"),
        (lambda: EMPTY_PIPELINE.mix(np.eye(3)), "3"),
        (lambda: EMPTY_PIPELINE.local_reference(), "positions"),
    ],
)
def test_invalid_stage_is_rejected(create_pipeline, message):
    with pytest.raises(ValueError, match=message):
        create_pipeline().apply(np.zeros((500, 8)))


@pytest.fixture(scope="module")
def filtered(synthetic):
    return create_butter_oracle(3, 300, "highpass")(synthetic.samples.astype(float)).astype("float32")


@pytest.fixture(scope="module")
def recording(synthetic, filtered):
    recording = si.NumpyRecording(filtered, RATE)
    recording.set_dummy_probe_from_locations(synthetic.positions)
    return recording


@pytest.mark.filterwarnings("ignore:.*neighbors")
@pytest.mark.parametrize(("centre", "operator"), [("median", "median"), ("mean", "average")])
def test_references_match_spikeinterface(synthetic, filtered, recording, centre, operator):
    halves = [list(range(0, 40, 2)), list(range(1, 40, 2))]
    pairs = [
        (EMPTY_PIPELINE.common_reference(centre), {}),
        (EMPTY_PIPELINE.common_reference(centre, groups=["a", "b"] * 20), {"groups": halves}),
        (EMPTY_PIPELINE.local_reference(synthetic.positions, centre), {"reference": "local"}),
        (
            EMPTY_PIPELINE.local_reference(synthetic.positions, centre, radii=(40, 120)),
            {"reference": "local", "local_radius": (40, 120)},
        ),
    ]
    for pipeline, options in pairs:
        reference = sp.common_reference(recording, operator=operator, **options).get_traces(0, 0, 2000)
        assert_allclose(pipeline.apply(filtered[:2000]), reference, atol=1e-3)


def test_statistics_match_spikeinterface_and_numpy(device, synthetic, filtered, recording):
    reference = si.get_noise_levels(
        recording,
        return_in_uV=False,
        force_recompute=True,
        random_slices_kwargs={"num_chunks_per_segment": 1, "chunk_size": 70_000},
    )
    assert_allclose(dspk.noise_levels(filtered, device=device), reference, rtol=1e-5)
    assert_allclose(
        dspk.noise_levels(synthetic.samples, pipeline=EMPTY_PIPELINE.highpass(300), device=device), reference, rtol=1e-4
    )
    x, options = synthetic.samples[np.r_[5:900, 4000:4700]], {"stretches": [(5, 900), (4000, 4700)], "device": device}
    assert_allclose(
        dspk.quantiles(synthetic.samples, [0.1, 0.5], **options), np.quantile(x, [0.1, 0.5], axis=0), rtol=1e-6
    )
    assert_allclose(dspk.levels(synthetic.samples, **options), [x.mean(0), np.sqrt((x**2.0).mean(0))], atol=1e-4)


@pytest.mark.parametrize(("sign", "reference_sign"), [("negative", "neg"), ("both", "both")])
@pytest.mark.parametrize("radius", [None, 60.0])
def test_peaks_match_spikeinterface(synthetic, filtered, recording, radius, sign, reference_sign):
    noise = dspk.noise_levels(filtered)
    options = {"noise_levels": noise, "peak_sign": reference_sign, "detect_threshold": 4, "exclude_sweep_ms": 1.0}
    method, options = (
        ("by_channel", options) if radius is None else ("locally_exclusive", options | {"radius_um": radius})
    )
    reference = detect_peaks(recording, method=method, method_kwargs=options, job_kwargs={"progress_bar": False})
    reference = np.sort(reference, order=["sample_index", "channel_index"])
    actual = dspk.detect_peaks(filtered, RATE, synthetic.positions, threshold=4, sign=sign, radius=radius)
    assert len(reference) > 150
    for array, name in zip(actual, ["sample_index", "channel_index", "amplitude"], strict=True):
        assert_array_equal(array, reference[name])


def test_peaks_waveforms_and_components_match_the_oracles(synthetic, filtered):
    options = {"positions": synthetic.positions, "pipeline": EMPTY_PIPELINE.highpass(300)}
    peaks = dspk.detect_peaks(synthetic.samples, **options)
    assert_array_equal(peaks.samples, dspk.detect_peaks(filtered, RATE, synthetic.positions).samples)
    waves = dspk.waveforms(synthetic.samples, peaks, **options)
    for event, slot in np.argwhere(waves.channels >= 0)[::17]:
        start, channel = peaks.samples[event] - waves.samples_before, waves.channels[event, slot]
        assert synthetic.distances[channel, peaks.channels[event]] <= 50
        assert_allclose(waves.values[event, slot], filtered[start : start + 60, channel], atol=1e-2)
    fitted, on_channel = dspk.WaveformComponents(waves, 40, 2), waves.channels == 12
    reference = PCA(2).fit(waves.values[on_channel].astype(float))
    assert_allclose(fitted.variance[12], reference.explained_variance_, rtol=1e-4)
    assert_allclose(
        abs(fitted.transform(waves)[on_channel]), abs(reference.transform(waves.values[on_channel])), atol=0.1
    )
    assert dspk.waveforms(filtered, ([], []), RATE).values.shape == (0, 1, 60)
    with pytest.raises(ValueError, match="samples must be integers"):
        dspk.waveforms(filtered, ([-1], [0]), RATE)
    with pytest.raises(ValueError, match="sample_rate"):
        dspk.detect_peaks(filtered)
