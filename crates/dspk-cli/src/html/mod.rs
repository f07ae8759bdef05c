//! `report.html`: a self-contained page with the results and settings of a fit.

mod plots;

use anyhow::Result;
use dspk_ops::{
    CovarianceAccumulator, Recording, Whitener,
    signal::Band,
    whiten::{DeviceWhitener, Neighbourhood, Report},
};
use faer::{Mat, Side};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use ndarray::Array2;
use serde_json::Value;

use crate::correlation::{compute_correlation, compute_mean_max_correlation, get_covariance};

const TRACE_SAMPLE_COUNT: u64 = 600;
const TRACE_CHANNEL_COUNT: usize = 12;

const STYLE: &str = "body{font:15px/1.45 system-ui,sans-serif;color:#1b1f24;background:#fff;max-width:1000px;margin:2em auto;padding:0 1em}\
h1{font-size:1.5em;margin-bottom:0}h2{font-size:1.1em;margin:1.6em 0 .2em}p{margin:.2em 0;color:#57606a;overflow-wrap:anywhere}\
th{text-align:left;padding-right:1.5em;font-weight:600;vertical-align:top;white-space:nowrap}\
.pair{display:flex;flex-wrap:wrap;gap:0 20px}svg{max-width:100%;height:auto}";

/// A short excerpt of the recording before and after W, of shape (samples, the probe's channels).
pub struct TracePreview {
    before: Array2<f32>,
    after: Array2<f32>,
    first_sample: u64,
}

impl TracePreview {
    /// Starts at the midpoint of the fit's first sample range, or after the excluded range that contains it.
    pub fn from_recording(
        whitener: &Whitener, device_whitener: &DeviceWhitener, recording: &dyn Recording,
    ) -> Result<Self> {
        let (report, sample_count) = (whitener.report(), recording.layout().samples);
        let midpoint = report.stretches[0].start.midpoint(report.stretches[0].end);
        let valid_start =
            report.left_out.iter().find(|range| range.contains(&midpoint)).map_or(midpoint, |range| range.end);
        let first_sample = valid_start.min(sample_count.saturating_sub(TRACE_SAMPLE_COUNT));
        let samples = first_sample..sample_count.min(first_sample + TRACE_SAMPLE_COUNT);
        let [before, after] = device_whitener.read_excerpt(recording, samples)?;
        let to_array =
            |values: Vec<f32>| Array2::from_shape_vec((values.len() / report.channels, report.channels), values);
        Ok(Self { before: to_array(before)?, after: to_array(after)?, first_sample })
    }

    /// Live channels around the maximum absolute whitened value, which is usually a spike.
    fn select_channels<'a>(&self, live_channels: &'a [usize]) -> &'a [usize] {
        let get_max_abs = |&index: &usize| {
            self.after.column(live_channels[index]).fold(0f32, |max, value| max.max(value.abs())).to_bits()
        };
        let centre = (0..live_channels.len()).max_by_key(get_max_abs).unwrap_or(0);
        let first =
            centre.saturating_sub(TRACE_CHANNEL_COUNT / 2).min(live_channels.len().saturating_sub(TRACE_CHANNEL_COUNT));
        &live_channels[first..live_channels.len().min(first + TRACE_CHANNEL_COUNT)]
    }
}

pub fn render_page(
    json_report: &Value, whitener: &Whitener, accumulator: &CovarianceAccumulator, live_channels: &[usize],
    preview: &TracePreview,
) -> Result<String> {
    let (report, sample_rate) = (whitener.report(), whitener.layout().sample_rate);
    // On a wide probe the accumulator covers only the first live channels.
    let covered_channels = &live_channels[..accumulator.channels()];
    let weights = whitener.matrix();
    let matrix = Array2::from_shape_fn([covered_channels.len(); 2], |(i, j)| {
        f64::from(weights[covered_channels[i] * report.channels + covered_channels[j]])
    });
    let before = get_covariance(accumulator);
    let after = matrix.dot(&before).dot(&matrix.t());
    let correlations = [&before, &after].map(|covariance| compute_correlation(covariance.view()));
    let [correlation_before, correlation_after] = correlations.each_ref().map(compute_mean_max_correlation);
    let mut noise = vec![None; report.channels];
    if covered_channels.len() == live_channels.len() {
        live_channels.iter().zip(before.diag()).for_each(|(&channel, variance)| noise[channel] = Some(variance.sqrt()));
    } else {
        live_channels.iter().for_each(|&channel| noise[channel] = report.noise.get(channel).copied());
    }
    let trace_channels = preview.select_channels(live_channels);
    let start = preview.first_sample as f64 / sample_rate;
    let get_text = |value: &Value| value.as_str().unwrap_or_default().to_owned();

    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "dspk whitening report" }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { "Whitening report" }
                p { (get_text(&json_report["input"]["path"])) }
                p { "dspk " (get_text(&json_report["dspk"])) " on " (get_text(&json_report["device"])) " (" (get_text(&json_report["runtime"])) ")" }
                h2 { "Correlation between live channels" }
                @if covered_channels.len() < live_channels.len() { p { (format!("This and the spectrum cover the first {}.", covered_channels.len())) } }
                p { (format!("Each channel's strongest correlation with another is {correlation_before:.3} on average after the filter and the reference, and {correlation_after:.3} after whitening. Red is +1 and blue is −1.")) }
                div.pair {
                    (PreEscaped(plots::draw_heat_map("Before", &correlations[0])?))
                    (PreEscaped(plots::draw_heat_map("After", &correlations[1])?))
                }
                h2 { "Spectrum and noise" }
                p { "White data has a flat spectrum. Crosses on the probe mark flagged channels." }
                div.pair {
                    (PreEscaped(plots::draw_spectra([&compute_spectrum(&before), &compute_spectrum(&after)])?))
                    (PreEscaped(plots::draw_probe_map(whitener.probe(), &noise)?))
                }
                h2 { "Traces" }
                p { (format!("From {start:.3} s, with each panel scaled to its own noise.")) }
                div.pair {
                    (PreEscaped(plots::draw_traces("Before", &preview.before, trace_channels, sample_rate)?))
                    (PreEscaped(plots::draw_traces("After", &preview.after, trace_channels, sample_rate)?))
                }
                h2 { "Flagged channels" }
                table {
                    (render_row("Excluded", &format_channels(&serde_json::from_value::<Vec<usize>>(json_report["excluded_channels"].clone())?)))
                    (render_row("Digital", &format_channels(&report.digital_channels)))
                    (render_row("Dead", &format_channels(&report.dead_channels)))
                    (render_row("Singular neighbourhood", &format_channels(&report.deficient_channels)))
                }
                h2 { "Settings" }
                table { (render_settings(report, sample_rate)) }
                @for note in json_report["notes"].as_array().into_iter().flatten() { p { "Note: " (get_text(note)) } }
            }
        }
    };
    Ok(page.into_string())
}

/// Eigenvalues relative to their mean, in descending order. They are only plotted, so the host computes them
/// while the device whitens.
fn compute_spectrum(covariance: &Array2<f64>) -> Vec<f64> {
    let (n, mean) = (covariance.nrows(), covariance.diag().mean().unwrap_or(1.0));
    let values = Mat::from_fn(n, n, |i, j| covariance[(i, j)] / mean).self_adjoint_eigenvalues(Side::Lower);
    values.unwrap_or_default().into_iter().rev().collect()
}

fn render_row(label: &str, value: &str) -> Markup {
    html! { tr { th { (label) } td { (value) } } }
}

fn format_channels(channels: &[usize]) -> String {
    if channels.is_empty() {
        "none".into()
    } else {
        channels.iter().map(usize::to_string).collect::<Vec<_>>().join(", ")
    }
}

fn render_settings(report: &Report, sample_rate: f64) -> Markup {
    let filter = report.filter.map_or("none".into(), |filter| {
        let band = match filter.band {
            Band::HighPass(from) => format!("above {from} Hz"),
            Band::LowPass(to) => format!("below {to} Hz"),
            Band::BandPass(from, to) => format!("{from} to {to} Hz"),
            Band::BandStop(from, to) => format!("all but {from} to {to} Hz"),
        };
        format!("Butterworth of order {}, {band}, zero phase", filter.order)
    });
    let reference =
        report.reference.map_or("none".into(), |centre| format!("{centre:?} on shanks {:?}", report.referenced_shanks));
    let neighbourhood = match report.neighbourhood {
        Neighbourhood::Nearest(count) => format!("local, over the {count} nearest channels"),
        Neighbourhood::Radius(radius) => format!("local, within {radius} µm"),
        Neighbourhood::Lists(_) => "local, over the given lists".into(),
        Neighbourhood::Shank => "global within each shank".into(),
        Neighbourhood::Auto | Neighbourhood::Global => "global".into(),
    };
    let (silent_count, artefact_count) = (report.silent_windows.len(), report.artefact_windows.len());
    let (kind, sample_count) =
        report.spike_free_samples.map_or(("total", report.fitted_samples), |count| ("spike-free", count));
    let invalid = &report.invalid_samples;
    let invalid_count: u64 = invalid.counts.iter().sum();
    let line_noise =
        report.line_frequency.map_or("none removed".into(), |frequency| format!("harmonics of {frequency} Hz removed"));
    html! {
        (render_row("Preset", &format!("{:?}", report.preset)))
        (render_row("Channels", &format!("{} live of {}, with rank {}", report.live_channels, report.channels, report.rank)))
        (render_row("Sampling delays", &format!("{:?}", report.delays)))
        (render_row("Filter", &filter))
        (render_row("Line noise", &line_noise))
        (render_row("Invalid samples", &format!("{invalid_count} in {} periods of the fitted ranges", invalid.periods.len())))
        (render_row("Reference", &reference))
        (render_row("Covariance", &format!("{kind}, from {:.3} s, excluding {silent_count} silent ranges and {artefact_count} artefacts", sample_count as f64 / sample_rate)))
        (render_row("Whitening", &format!("ZCA, {neighbourhood}, ε = {}", report.epsilon)))
    }
}
