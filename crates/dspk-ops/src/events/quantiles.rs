use dspk_core::{
    Result,
    checks::{check_limit, check_parameter, check_range},
};
use dspk_kernels::events::noise::NORMAL_MAD;

use super::{
    radix_select::{Selection, select_quantiles},
    source::{CachedSource, Source},
};
use crate::tuning::events::MAX_HISTOGRAM_BYTES;

/// The run time is proportional to the count, because each quantile has a histogram of every sample.
const MAX_QUANTILE_COUNT: usize = 1024;

/// Exact quantiles with NumPy's linear interpolation: for each of `fractions`, which are from 0 to 1, a row with one
/// value per channel. The limits are 1024 fractions and 2³² − 1 samples.
pub fn quantiles<'a>(source: impl Into<Source<'a>>, fractions: &[f64]) -> Result<Vec<Vec<f32>>> {
    check_limit("the quantile count", fractions.len(), MAX_QUANTILE_COUNT)?;
    fractions.iter().try_for_each(|&fraction| check_range("a quantile", fraction, 0.0, 1.0))?;
    let source = prepare_source(source.into())?;
    let mut rows = Vec::new();
    for batch in fractions.chunks((MAX_HISTOGRAM_BYTES / Selection::count_bytes(&source)).max(1)) {
        for selection in select_quantiles(&source, batch, None, false)? {
            rows.push(selection.read_values(&source)?.into_iter().map(|value| value as f32).collect());
        }
    }
    Ok(rows)
}

/// Each channel's median absolute deviation from its median, scaled to the standard deviation of Gaussian noise. It
/// is robust to spikes. The invalid samples of a whitener's pipeline are excluded. Otherwise a channel that is mostly
/// constant has level 0.
pub fn noise_levels<'a>(source: impl Into<Source<'a>>) -> Result<Vec<f32>> {
    match source.into() {
        Source::Stretches { pipeline, recording, stretches } => {
            let centred = pipeline.clone().with_raw_offsets(recording, stretches)?;
            measure_noise_levels(Source::Stretches { pipeline: &centred, recording, stretches }, pipeline.has_masking())
        }
        block => measure_noise_levels(block, false),
    }
}

/// With `skips_blanks`, runs of zeros are excluded.
pub(super) fn measure_noise_levels(source: Source, skips_blanks: bool) -> Result<Vec<f32>> {
    let source = prepare_source(source)?;
    let medians = select_quantiles(&source, &[0.5], None, skips_blanks)?;
    let deviations = select_quantiles(&source, &[0.5], medians.first(), skips_blanks)?[0].read_values(&source)?;
    Ok(deviations.into_iter().map(|deviation| (deviation / NORMAL_MAD) as f32).collect())
}

fn prepare_source(source: Source) -> Result<CachedSource> {
    let mut source = CachedSource::new(source)?;
    let expected = format_args!("at most {} (select shorter stretches)", u32::MAX);
    check_parameter(
        source.sample_count <= u32::MAX.into(),
        "a quantile's sample count",
        source.sample_count,
        expected,
    )?;
    source.cache_if_small()?;
    Ok(source)
}
