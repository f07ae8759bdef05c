//! A bounded part of a flat file, from which the checks take their statistics.

use std::{fs::File, io};

use crate::{SampleType, file::read_exact_at, recording::RecordingMetadata};

const MAX_WINDOW_COUNT: u64 = 8;
const WINDOW_ROW_COUNT: u64 = 1024;
const MIN_WINDOW_BYTES: u64 = 256 << 10;
const MAX_WINDOW_BYTES: u64 = 512 << 10;
/// Windows start and end at multiples of the widest sample type.
const ALIGNMENT: u64 = 8;

/// Evenly spaced windows that do not overlap. The first starts at the first sample.
pub(super) struct Excerpt {
    pub windows: Vec<Window>,
    /// The size of the file without its declared header.
    pub data_bytes: u64,
}

pub(super) struct Window {
    /// In bytes, from the first sample.
    pub offset: u64,
    pub bytes: Vec<u8>,
}

impl Excerpt {
    pub fn read(metadata: &RecordingMetadata) -> io::Result<Self> {
        let file = File::open(&metadata.data_path)?;
        let data_bytes = file.metadata()?.len().saturating_sub(metadata.data_offset);
        let max_bytes = (WINDOW_ROW_COUNT * metadata.get_row_bytes()).clamp(MIN_WINDOW_BYTES, MAX_WINDOW_BYTES);
        let window_count = data_bytes.div_ceil(max_bytes).min(MAX_WINDOW_COUNT);
        let read_window = |index: u64| {
            let stride = data_bytes / window_count / ALIGNMENT * ALIGNMENT;
            let window_bytes = stride.min(max_bytes / ALIGNMENT * ALIGNMENT);
            let mut window = Window { offset: index * stride, bytes: vec![0; window_bytes as usize] };
            read_exact_at(&file, metadata.data_offset + window.offset, &mut window.bytes).map(|()| window)
        };
        Ok(Self { windows: (0..window_count).map(read_window).collect::<io::Result<_>>()?, data_bytes })
    }
}

impl Window {
    pub fn count_values(&self, sample_type: SampleType) -> usize {
        self.bytes.len() / sample_type.get_byte_count()
    }

    /// The `N` bytes of value number `index`.
    fn get_word<const N: usize>(&self, index: usize) -> [u8; N] {
        self.bytes.as_chunks().0[index]
    }

    /// Value number `index`, or 0 if it is not finite.
    pub fn get_value(&self, sample_type: SampleType, index: usize) -> f64 {
        let value = match sample_type {
            SampleType::Int16 => i16::from_le_bytes(self.get_word(index)).into(),
            SampleType::Uint16 => u16::from_le_bytes(self.get_word(index)).into(),
            SampleType::Int32 => i32::from_le_bytes(self.get_word(index)).into(),
            SampleType::Float32 => f32::from_le_bytes(self.get_word(index)).into(),
            SampleType::Float64 => f64::from_le_bytes(self.get_word(index)),
        };
        if value.is_finite() { value } else { 0.0 }
    }
}
