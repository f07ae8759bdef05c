//! The syntax of a `.meta` file: `key=value` lines.

use std::{collections::HashMap, str::FromStr};

use crate::{ParseResult, recording::MAX_STORED_CHANNELS, require};

/// Keys are in lower case, without the `~` that marks tables. An empty value counts as missing.
pub(super) struct Meta<'a>(pub HashMap<String, &'a str>);

/// `(header)(entry)(entry)…`, each split into its fields.
pub(super) struct Table<'a> {
    pub header: Vec<&'a str>,
    pub entries: Vec<Vec<f64>>,
}

pub(super) fn parse_value<T: FromStr>(key: &str, text: &str) -> ParseResult<T> {
    text.trim()
        .parse()
        .map_err(|_| format!("{key} contains \"{text:.60}\", which is not a number of the required type"))
}

impl<'a> Meta<'a> {
    pub fn from_text(text: &'a str) -> Self {
        let pairs = text.split(['\n', '\r']).filter_map(|line| line.split_once('='));
        Self(pairs.map(|(key, value)| (key.trim().trim_start_matches('~').to_lowercase(), value.trim())).collect())
    }

    pub fn get_text(&self, key: &str) -> Option<&'a str> {
        self.0.get(&key.to_lowercase()).copied().filter(|value| !value.is_empty())
    }

    pub fn parse_optional<T: FromStr>(&self, key: &str) -> ParseResult<Option<T>> {
        self.get_text(key).map(|text| parse_value(key, text)).transpose()
    }

    pub fn parse_required<T: FromStr>(&self, key: &str) -> ParseResult<T> {
        self.parse_optional(key)?.ok_or(format!("it has no {key}, so it is not a complete SpikeGLX header"))
    }

    pub fn parse_counts<const N: usize>(&self, key: &str) -> ParseResult<[usize; N]> {
        let text: String = self.parse_required(key)?;
        let counts = text.split(',').map(|count| parse_value::<u16>(key, count).map(usize::from));
        counts.collect::<ParseResult<Vec<_>>>()?.try_into().map_err(|_| format!("{key} does not have {N} counts"))
    }

    pub fn parse_table(&self, key: &str) -> ParseResult<Option<Table<'a>>> {
        let Some(text) = self.get_text(key) else { return Ok(None) };
        require!(text.ends_with(')'), "{key} is truncated");
        let mut groups = text.split(['(', ')']).filter(|group| !group.trim().is_empty());
        let split_fields = |group: &'a str| group.split([',', ':', ' ']).filter(|field| !field.is_empty());
        let header = groups.next().into_iter().flat_map(split_fields).collect();
        let entries = groups.map(|group| split_fields(group).map(|field| parse_value(key, field)).collect());
        Ok(Some(Table { header, entries: entries.collect::<ParseResult<_>>()? }))
    }

    /// The channels of a list such as `0:12,45`, in ascending order.
    pub fn parse_channel_list(&self, key: &str) -> ParseResult<Vec<usize>> {
        let parse_range = |item: &str| {
            let (first, last) = item.split_once([':', '-']).unwrap_or((item, item));
            Ok(parse_value::<usize>(key, first)?..=parse_value(key, last)?)
        };
        let items = self.get_text(key).into_iter().flat_map(|text| text.split([',', ';']));
        let ranges = items.map(parse_range).collect::<ParseResult<Vec<_>>>()?;
        let mut channels: Vec<_> = ranges.into_iter().flatten().take(MAX_STORED_CHANNELS + 1).collect();
        channels.sort_unstable();
        Ok(channels)
    }
}
