//! The report's figures, each as SVG. They contain no user-supplied text.

use std::ops::Range;

use anyhow::Result;
use dspk_ops::Probe;
use ndarray::{Array2, s};
use plotters::{coord::Shift, prelude::*};

const SIZE: (u32, u32) = (480, 440);
const CAPTION: (&str, u32) = ("sans-serif", 18);
const LABELS: (&str, u32) = ("sans-serif", 14);
const BEFORE: RGBColor = RGBColor(200, 90, 30);
const AFTER: RGBColor = RGBColor(30, 100, 180);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

fn draw_figure(caption: &str, draw: impl FnOnce(&mut ChartBuilder<SVGBackend>) -> Result<()>) -> Result<String> {
    let mut svg = String::new();
    {
        let area: Area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        draw(
            ChartBuilder::on(&area)
                .caption(caption, CAPTION)
                .margin(10)
                .margin_right(18)
                .x_label_area_size(42)
                .y_label_area_size(58),
        )?;
        area.present()?;
    }
    Ok(svg)
}

/// Draws the axes of a chart, whose type differs with its scales.
macro_rules! draw_axes {
    ($chart:expr, $x:expr, $y:expr, $format:expr) => {
        ($chart.configure_mesh().disable_mesh().label_style(LABELS).x_labels(6).y_labels(8).x_desc($x).y_desc($y))
            .x_label_formatter(&|value| format!("{}", *value as f32))
            .y_label_formatter($format)
            .draw()?
    };
}

fn format_label(value: &f64) -> String {
    format!("{}", *value as f32)
}

fn compute_range(values: impl Iterator<Item = f64>) -> Range<f64> {
    let (min, max) = values.fold((f64::INFINITY, f64::NEG_INFINITY), |(min, max), x| (min.min(x), max.max(x)));
    min..max
}

fn pad_range(range: Range<f64>, fraction: f64) -> Range<f64> {
    let margin = ((range.end - range.start) * fraction).max(1.0);
    range.start - margin..range.end + margin
}

pub fn draw_heat_map(caption: &str, correlation: &Array2<f64>) -> Result<String> {
    draw_figure(caption, |builder| {
        let n = correlation.nrows();
        let mut chart = builder.build_cartesian_2d(0.0..n as f64, 0.0..n as f64)?;
        draw_axes!(chart, "live channel", "live channel", &format_label);
        let (width, height) = chart.plotting_area().dim_in_pixel();
        let get_entry_range = |pixel: u32, pixel_count: u32| {
            let first = pixel as usize * n / pixel_count as usize;
            first..((pixel as usize + 1) * n / pixel_count as usize).max(first + 1)
        };
        // Where a pixel covers several entries, it shows the one of maximum magnitude.
        let get_colour = |pixel: u32| {
            let covered = correlation
                .slice(s![get_entry_range(height - 1 - pixel / width, height), get_entry_range(pixel % width, width)]);
            let value = covered.fold(0f64, |extreme, &value| if value.abs() > extreme.abs() { value } else { extreme });
            let saturated = if value > 0.0 { [178.0, 24.0, 43.0] } else { [33.0, 102.0, 172.0] };
            saturated.map(|saturated: f64| (255.0 + (saturated - 255.0) * value.abs().min(1.0).powf(0.7)) as u8)
        };
        let pixels = (0..width * height).flat_map(get_colour).collect();
        chart.draw_series(BitMapElement::<_>::with_owned_buffer((0.0, n as f64), (width, height), pixels))?;
        Ok(())
    })
}

pub fn draw_spectra(spectra: [&[f64]; 2]) -> Result<String> {
    const FLOOR: f64 = 1e-8;
    draw_figure("Covariance spectrum", |builder| {
        let range = compute_range(spectra.iter().copied().flatten().map(|value| value.max(FLOOR)).chain([1.0]));
        let count = spectra[0].len().max(2) as f64;
        let mut chart = builder.build_cartesian_2d(1.0..count, (range.start / 2.0..range.end * 2.0).log_scale())?;
        draw_axes!(chart, "component", "eigenvalue / mean", &|value| format!("{value:.0e}"));
        for (values, (label, colour)) in spectra.into_iter().zip([("before", BEFORE), ("after", AFTER)]) {
            let points = values.iter().enumerate().map(|(index, value)| ((index + 1) as f64, value.max(FLOOR)));
            let draw_legend = move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2));
            chart.draw_series(LineSeries::new(points, colour.stroke_width(2)))?.label(label).legend(draw_legend);
        }
        chart.configure_series_labels().position(SeriesLabelPosition::UpperRight).label_font(LABELS).draw()?;
        Ok(())
    })
}

/// `noise` is `None` for a flagged channel. Without geometry, channels are drawn in a grid.
pub fn draw_probe_map(probe: &Probe, noise: &[Option<f64>]) -> Result<String> {
    let gains = probe.channels.iter().map(|channel| channel.microvolts_per_count).collect::<Option<Vec<_>>>();
    let unit = if gains.is_some() { " µV" } else { "" };
    let levels: Vec<_> =
        (0..noise.len()).map(|i| noise[i].map(|noise| noise * gains.as_ref().map_or(1.0, |gains| gains[i]))).collect();
    let range = compute_range(levels.iter().flatten().copied());
    let get_grid_position = |index: usize| ((index % 16) as f64, (index - index % 16) as f64);
    let get_position =
        |index: usize| probe.channels[index].position.map_or(get_grid_position(index), |[x, y, _]| (x, y));
    let format_level = |value: f64| {
        if (0.1..1e4).contains(&value) { format!("{value:.1}") } else { format!("{value:.1e}") }
    };
    draw_figure(
        &format!("Noise: {} (dark) to {}{unit} (light)", format_level(range.start), format_level(range.end)),
        |builder| {
            let iterate_positions = || (0..levels.len()).map(get_position);
            let (x_range, y_range) = (
                compute_range(iterate_positions().map(|(x, _)| x)),
                compute_range(iterate_positions().map(|(_, y)| y)),
            );
            let mut chart = builder.build_cartesian_2d(pad_range(x_range, 0.25), pad_range(y_range, 0.03))?;
            let [x_label, y_label] =
                if probe.has_geometry() { ["x, µm", "y, µm"] } else { ["channel, modulo 16", "channel"] };
            draw_axes!(chart, x_label, y_label, &format_label);
            let half_height = (400 / levels.len() as i32).clamp(2, 8);
            let draw_site = |(position, level): ((f64, f64), &Option<f64>)| {
                let fraction = (level.as_ref()? - range.start) / (range.end - range.start).max(f64::MIN_POSITIVE);
                Some(
                    EmptyElement::at(position)
                        + Rectangle::new(
                            [(-8, -half_height), (8, half_height)],
                            ViridisRGB::get_color(fraction).filled(),
                        ),
                )
            };
            chart.draw_series(iterate_positions().zip(&levels).filter_map(draw_site))?;
            let flagged = iterate_positions().zip(&levels).filter(|(_, level)| level.is_none());
            chart.draw_series(flagged.map(|(position, _)| Cross::new(position, 6, RED.stroke_width(2))))?;
            Ok(())
        },
    )
}

pub fn draw_traces(caption: &str, samples: &Array2<f32>, channels: &[usize], sample_rate: f64) -> Result<String> {
    /// Standard deviations from one trace to the next.
    const SPACING: f64 = 8.0;
    let get_trace = |channel: usize| {
        let values = samples.column(channel).mapv(f64::from);
        &values - values.mean().unwrap_or(0.0)
    };
    let deviation = channels.iter().map(|&channel| get_trace(channel).std(0.0)).sum::<f64>() / channels.len() as f64;
    let colour = if caption == "Before" { BEFORE } else { AFTER };
    draw_figure(caption, |builder| {
        let mut chart =
            builder.build_cartesian_2d(0.0..1e3 * samples.nrows() as f64 / sample_rate, -1.0..channels.len() as f64)?;
        let format_channel = |&row: &f64| {
            channels
                .get(row as usize)
                .filter(|_| row >= 0.0 && row.fract() == 0.0)
                .map_or(String::new(), usize::to_string)
        };
        draw_axes!(chart, "ms", "channel", &format_channel);
        for (row, &channel) in channels.iter().enumerate() {
            let to_point = |(sample, value): (usize, f64)| {
                (1e3 * sample as f64 / sample_rate, row as f64 + value / (SPACING * deviation).max(f64::MIN_POSITIVE))
            };
            chart.draw_series(LineSeries::new(get_trace(channel).into_iter().enumerate().map(to_point), colour))?;
        }
        Ok(())
    })
}
