//! The entries of a `structure.oebin`. Field names are its keys.

use serde::Deserialize;

#[derive(Deserialize)]
pub(in crate::recording) struct Stream {
    folder_name: String,
    pub stream_name: Option<String>,
    pub source_processor_id: Option<u64>,
    /// The index among the streams of its source, before version 0.6.
    pub source_processor_sub_idx: Option<usize>,
    pub recorded_processor_id: Option<u64>,
    pub sample_rate: f64,
    pub num_channels: usize,
    pub channels: Vec<StreamChannel>,
}

impl Stream {
    pub fn get_directory_name(&self) -> &str {
        self.folder_name.trim_end_matches(['/', '\\'])
    }
}

#[derive(Deserialize)]
pub(in crate::recording) struct StreamChannel {
    pub channel_name: String,
    bit_volts: f64,
    #[serde(default)]
    units: String,
    /// 0 for an electrode, in the versions that write this key.
    #[serde(default, rename = "type")]
    kind: u32,
}

impl StreamChannel {
    pub fn is_neural(&self) -> bool {
        let name = self.channel_name.to_uppercase();
        self.kind == 0 && !["SYNC", "ADC", "AUX"].iter().any(|word| name.contains(word))
    }

    pub fn get_microvolts_per_count(&self) -> f64 {
        match self.units.to_lowercase().as_str() {
            "v" => self.bit_volts * 1e6,
            "mv" => self.bit_volts * 1e3,
            _ => self.bit_volts,
        }
    }
}
