//! Properties of Neuropixels probes that older headers omit.

/// The distance between the shanks of a 2.0 probe, in µm.
pub(super) const SHANK_PITCH: f64 = 250.0;

/// The multiplexing of channels onto ADCs. A pair of ADCs serves each run of consecutive channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Generation {
    /// 12 channels per ADC, and a 13th cycle for the LFP.
    One,
    /// 16 channels per ADC.
    Two,
}

impl Generation {
    /// `None` unless the ADCs of `part_number` have the standard wiring.
    pub fn from_part_number(part_number: &str) -> Option<Self> {
        if has_prefix(part_number, &["PRB_1", "NP10", "NP11", "NP13", "NP14"]) {
            Some(Self::One)
        } else {
            has_prefix(part_number, &["PRB2", "NP2", "NP301", "NP302"]).then_some(Self::Two)
        }
    }

    /// The sampling delay of a readout `channel`, as a fraction of the sample period.
    pub fn compute_delay(self, channel: usize, is_lfp: bool) -> f64 {
        let (channel_count, cycle_count) = match self {
            Self::One => (12, if is_lfp { 12 } else { 13 }),
            Self::Two => (16, 16),
        };
        (channel / 2 % channel_count) as f64 / f64::from(cycle_count)
    }
}

fn has_prefix(part_number: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| part_number.starts_with(prefix))
}

/// The placeholder for Phase 3A probes, which have no part number.
pub(super) const PHASE_3A: &str = "PRB_1 Phase 3A";

/// The readout channels of `part_number` that are wired to on-shank reference sites, and carry no signal.
pub(super) fn get_reference_channels(part_number: &str) -> &'static [usize] {
    match part_number {
        PHASE_3A => &[36, 75, 112, 151, 188, 227, 264, 303, 340, 379],
        _ if has_prefix(part_number, &["PRB_1", "NP10", "NP13", "NP14"]) => &[191],
        _ if has_prefix(part_number, &["PRB2", "NP2000", "NP2010"]) => &[127],
        _ => &[],
    }
}

/// The grid of electrodes on each shank, in µm.
pub(super) struct Grid {
    /// From the shank's left edge to the first column, in even and in odd rows.
    margins: [f64; 2],
    pub column_count: usize,
    column_pitch: f64,
    row_pitch: f64,
}

impl Grid {
    pub fn from_part_number(part_number: &str) -> Option<Self> {
        let (margins, column_pitch, row_pitch) = match part_number {
            "NP1000" | "NP1001" | "NP1010" | "NP1011" | "NP1012" | "NP1013" | "NP1014" => ([27.0, 11.0], 32.0, 20.0),
            _ if part_number.starts_with("PRB_1") => ([27.0, 11.0], 32.0, 20.0),
            "NP1015" | "NP1016" | "NP1017" => ([27.0; 2], 32.0, 20.0),
            "NP1020" | "NP1021" | "NP1030" | "NP1031" => ([27.0, 11.0], 87.0, 20.0),
            "NP1022" | "NP1032" | "NP1033" => ([11.0; 2], 103.0, 20.0),
            "NP1100" => ([14.0; 2], 6.0, 6.0),
            "NP1110" => ([15.5; 2], 6.0, 6.0),
            "NP1300" => ([11.0; 2], 48.0, 20.0),
            "NP2000" | "NP2003" | "NP2004" | "NP2010" | "NP2013" | "NP2014" | "NP2020" | "NP2021" => {
                ([27.0; 2], 32.0, 15.0)
            }
            _ if part_number.starts_with("PRB2") => ([27.0; 2], 32.0, 15.0),
            _ => return None,
        };
        let column_count = if matches!(part_number, "NP1100" | "NP1110") { 8 } else { 2 };
        Some(Self { margins, column_count, column_pitch, row_pitch })
    }

    pub fn compute_position(&self, shank: f64, column: f64, row: f64) -> [f64; 3] {
        [shank * SHANK_PITCH + self.margins[row as usize % 2] + column * self.column_pitch, row * self.row_pitch, 0.0]
    }
}
