use std::io;

use dspk_core::{Device, Error, Result, allocate_zeroed, copy_parallel};
use serde::{Deserialize, Serialize};

use super::{
    CausalWhitener, DeviceWhitener, Output, Report, checks::check_stored_data, conditioning::Conditioning,
    stages::SparseRows,
};
use crate::{
    Layout, Probe, Recording,
    invalid::ChannelCriteria,
    pipeline::{check_layout, check_match},
    versioned::Version,
};

/// A fitted filter, reference and whitening matrix. It is independent of any device.
#[derive(Clone, Debug, PartialEq)]
pub struct Whitener(StoredWhitener);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct StoredWhitener {
    version: Version<2>,
    conditioning: Conditioning,
    rows: SparseRows,
    report: Report,
}

impl Whitener {
    pub(super) fn new(conditioning: Conditioning, rows: SparseRows, report: Report) -> Self {
        Self(StoredWhitener { version: Version::default(), conditioning, rows, report })
    }

    /// Whitens an entire recording into memory, as samples × the probe's channels.
    pub fn apply(&self, device: &Device, recording: &dyn Recording) -> Result<Vec<f32>> {
        let value_count = (recording.layout().samples as usize).saturating_mul(self.probe().channels.len());
        let mut whitened = allocate_zeroed(value_count)?;
        let mut unfilled: &mut [u8] = bytemuck::cast_slice_mut(&mut whitened);
        let mut sink = |bytes: &[u8]| {
            copy_parallel(bytes, unfilled.split_off_mut(..bytes.len()).ok_or(io::ErrorKind::WriteZero)?);
            Ok(())
        };
        self.on(device)?.stream(recording, Output::Float32, &mut sink, &mut |_, _| ())?;
        Ok(whitened)
    }

    /// Uploads the whitener, for recordings that exceed host memory or blocks that are on the device.
    pub fn on(&self, device: &Device) -> Result<DeviceWhitener> {
        DeviceWhitener::new(device, &self.0.conditioning, self.0.rows.clone())
    }

    /// Uploads the whitener for closed-loop use, on blocks of up to `max_block_len` samples.
    pub fn causal(&self, device: &Device, max_block_len: usize) -> Result<CausalWhitener> {
        CausalWhitener::new(device, &self.0.conditioning, self.0.rows.clone(), max_block_len)
    }

    /// W, row by row over the probe's channels: y = W x, with x filtered and referenced, in the recording's unit.
    pub fn matrix(&self) -> Vec<f32> {
        let (channel_count, live) = (self.probe().channels.len(), &self.0.conditioning.live);
        let mut matrix = vec![0.0; channel_count * channel_count];
        for (&channel, row) in live.iter().zip(&self.0.rows) {
            row.iter().for_each(|&(input, weight)| matrix[channel * channel_count + live[input]] = weight);
        }
        matrix
    }

    /// The offset that is first subtracted from each of the probe's channels: its mean, unless a filter removes that.
    pub fn get_offsets(&self) -> Vec<f64> {
        let mut offsets = vec![0.0; self.probe().channels.len()];
        let Conditioning { live, offsets: live_offsets, .. } = &self.0.conditioning;
        live.iter().zip(live_offsets).for_each(|(&channel, &offset)| offsets[channel] = offset);
        offsets
    }

    /// The choices that the fit made.
    pub fn report(&self) -> &Report {
        &self.0.report
    }

    /// The channels that it whitens.
    pub fn probe(&self) -> &Probe {
        &self.0.conditioning.probe
    }

    /// The layout of the recording that it was fitted on.
    pub fn layout(&self) -> &Layout {
        &self.0.conditioning.layout
    }

    /// Fails if another recording has a different `layout`, or if its header's `probe` has a different position or gain
    /// for a channel. Applying the whitener checks only the layout.
    pub fn check_recording(&self, layout: &Layout, probe: &Probe) -> Result<()> {
        check_layout(self.layout(), layout)?;
        // Probe files differ in their origin.
        let mut first_offset = None;
        for expected in &self.probe().channels {
            let Some(actual) = probe.channels.iter().find(|other| other.column == expected.column) else { continue };
            let column = expected.column;
            if let (Some(a), Some(b)) = (expected.position, actual.position) {
                let offset = [0, 1, 2].map(|axis| a[axis] - b[axis]);
                let origin = *first_offset.get_or_insert(offset);
                let is_same = (0..3).all(|axis| (offset[axis] - origin[axis]).abs() < 1.0);
                let name = format_args!("the recording's position of channel {column}");
                let aligned = [0, 1, 2].map(|axis| a[axis] - origin[axis]);
                let expected = format_args!("{aligned:?} µm, with the first channels of both probes aligned");
                check_match(is_same, name, expected, format_args!("{b:?} µm"))?;
            }
            if let (Some(a), Some(b)) = (expected.microvolts_per_count, actual.microvolts_per_count) {
                let name = format_args!("the recording's gain of channel {column}");
                check_match((a / b - 1.0).abs() < 1e-3, name, format_args!("{a} µV per count"), b)?;
            }
        }
        Ok(())
    }

    /// The whitener as versioned JSON.
    pub fn to_json(&self) -> String {
        serde_json::to_string(&self.0).expect("a whitener has no map with non-string keys")
    }

    /// Reads what [`to_json`](Self::to_json) wrote.
    pub fn from_json(json: &str) -> Result<Self> {
        let mut stored: StoredWhitener = serde_json::from_str(json)
            .map_err(|error| Error::InvalidStoredData { name: "saved whitener", reason: error.to_string() })?;
        stored.conditioning.validate()?;
        let live_count = stored.conditioning.live.len();
        let is_valid_entry = |&(channel, weight): &(usize, f32)| channel < live_count && weight.is_finite();
        let is_valid = stored.rows.len() == live_count && stored.rows.iter().flatten().all(is_valid_entry);
        check_stored_data(is_valid, "saved whitener", "its matrix does not fit its channels")?;
        if stored.version.number == 1 {
            stored.migrate_version_1();
        }
        Ok(Self(stored))
    }
}

impl StoredWhitener {
    /// Derives the criteria for invalid samples from the noise levels of a screened and filtered fit.
    fn migrate_version_1(&mut self) {
        let (Conditioning { layout, live, filter, .. }, noise) = (&self.conditioning, &self.report.noise);
        let get_criteria = |&channel: &usize| {
            let level = noise.get(channel).filter(|&&level| filter.is_some() && level > 0.0)?;
            Some(ChannelCriteria::from_noise_level(*level, layout.sample_type))
        };
        self.conditioning.invalid_criteria = live.iter().map(get_criteria).collect::<Option<_>>().unwrap_or_default();
        self.version = Version::default();
    }
}
