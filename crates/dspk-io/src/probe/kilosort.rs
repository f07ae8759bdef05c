use super::labels::convert_labels;
use crate::{Channel, ParseResult, require};

/// The arrays of a Kilosort channel map, in either of its file formats.
pub(super) struct KilosortMap {
    /// Counted from `index_base`.
    pub columns: Vec<f64>,
    pub index_base: f64,
    pub x: Vec<f64>,
    pub y: Vec<f64>,
    pub shanks: Option<Vec<f64>>,
    pub connected: Option<Vec<f64>>,
}

impl KilosortMap {
    pub fn into_channels(self) -> ParseResult<Vec<Channel>> {
        let Self { columns, index_base, x, y, shanks, connected } = self;
        let (count, arrays) = (columns.len(), [Some(&x), Some(&y), shanks.as_ref(), connected.as_ref()]);
        let is_consistent = arrays.into_iter().flatten().all(|array| array.len() == count);
        require!(is_consistent, "its arrays differ in length from chanMap's {count}");
        let shanks = convert_labels(&shanks.unwrap_or(vec![0.0; count]).iter().map(f64::to_string).collect::<Vec<_>>());
        let to_channel = |(index, column): (usize, f64)| {
            let is_valid = column >= index_base && column.fract() == 0.0;
            require!(is_valid, "chanMap contains {column}, but in this format it counts from {index_base}");
            Ok(Channel {
                column: (column - index_base) as usize,
                position: Some([x[index], y[index], 0.0]),
                shank: shanks[index],
                excluded: connected.as_ref().is_some_and(|connected| connected[index] == 0.0),
                ..Channel::default()
            })
        };
        columns.into_iter().enumerate().map(to_channel).collect()
    }
}
