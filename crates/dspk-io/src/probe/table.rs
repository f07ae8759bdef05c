//! Positions as a text table with one row per channel.

use super::{labels::convert_labels, unit::UnitParser};
use crate::{Channel, ParseResult, require};

/// The channel number of a contact that is not recorded.
const NOT_RECORDED: f64 = -1.0;
const CHANNEL_NAMES: [&str; 5] = ["channel", "channels", "chan", "ch", "chanmap"];
const CHANNEL_STEMS: [&str; 3] = ["channel", "chan", "ch"];
/// The suffixes of `channel` or `shank` in the name of a column of channel or shank numbers.
const NUMBER_SUFFIXES: [&str; 13] =
    ["", "s", "id", "ids", "no", "nr", "num", "number", "numbers", "ind", "idx", "index", "indices"];
/// Twice the maximum channel count, which allows a blank line after each row.
const MAX_LINE_COUNT: usize = 1 << 17;

struct Row {
    line: usize,
    cells: Vec<String>,
}

/// The cell index of each property.
struct ColumnRoles {
    /// Each with the length of its unit in µm.
    axes: [Option<(usize, f64)>; 3],
    shank: Option<usize>,
    channel: Option<usize>,
}

pub(super) fn parse_channels(text: &str, parse_unit: UnitParser) -> ParseResult<Vec<Channel>> {
    let lines: Vec<_> = text.lines().flat_map(|line| line.split('\r')).take(MAX_LINE_COUNT + 1).collect();
    require!(lines.len() <= MAX_LINE_COUNT, "it is over the limit of {MAX_LINE_COUNT} lines");
    let last_row = lines.iter().rev().find(|line| !is_comment(line) && line.contains(|c: char| c.is_ascii_digit()));
    let separator =
        last_row.and_then(|line| ['\t', ';', '|', ','].into_iter().find(|&separator| line.trim().contains(separator)));
    let rows =
        lines.iter().enumerate().map(|(index, line)| Ok(Row { line: index + 1, cells: split_cells(line, separator)? }));
    let mut rows = rows.collect::<ParseResult<Vec<_>>>()?;
    rows.retain(|row| row.cells.iter().any(|cell| !cell.is_empty()));

    // Titles and comments may precede the header, or the numbers if there is no header.
    let is_comment_row = |row: &Row| is_comment(lines[row.line - 1]);
    let has_numbers = |row: &Row| !is_comment_row(row) && row.cells.iter().any(|cell| parse_number(cell).is_some());
    let has_units = |row: &&Row| !has_numbers(row) && row.cells.iter().any(|cell| is_bare_unit(cell));
    let header = rows.iter().enumerate().find_map(|(index, row)| {
        let units = rows.get(index + 1).filter(has_units);
        Some((index, index + 1 + usize::from(units.is_some()), find_named_columns(row, units, parse_unit).transpose()?))
    });
    let (header_index, start, columns) = match header {
        Some((index, start, columns)) => (index, start, columns?),
        None => {
            let start = rows.iter().position(has_numbers).ok_or("it contains no positions")?;
            (start, start, find_unnamed_columns(&rows[start], rows[..start].last())?)
        }
    };
    let body: Vec<_> = rows[start..].iter().filter(|row| !is_comment_row(row)).collect();
    let max_cell_count = rows[header_index].count_cells();
    for row in &body {
        let (line, cell_count) = (row.line, row.count_cells());
        let has_closed_quotes = lines[line - 1].matches('"').count().is_multiple_of(2);
        require!(has_closed_quotes, "line {line} has a quote that is not closed: a cell cannot contain a line break");
        require!(
            cell_count <= max_cell_count,
            "line {line} has {cell_count} values, and the first row {max_cell_count}"
        );
    }
    check_row_order(&rows[header_index], &body, &columns)?;
    check_decimal_marks(&body, &columns, separator)?;
    convert_rows(&body, &columns)
}

/// A spreadsheet's errors, such as `#N/A` and `#REF!`, also start with `#`. Skipping their rows would
/// shift every later position to another channel.
fn is_comment(line: &str) -> bool {
    let Some(rest) = line.trim_start().strip_prefix('#') else { return false };
    let word = rest.split([',', ';', '|', '\t', ' ']).next().unwrap_or_default();
    !(word == "N/A" || word.ends_with(['!', '?']) && word.starts_with(|c: char| c.is_ascii_uppercase()))
}

impl Row {
    fn count_cells(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    fn get_cell(&self, index: usize) -> &str {
        self.cells.get(index).map_or("", String::as_str)
    }
}

fn split_cells(line: &str, separator: Option<char>) -> ParseResult<Vec<String>> {
    let line = if is_comment(line) { line.trim_start_matches([' ', '#']) } else { line.trim_start_matches(' ') };
    let Some(separator) = separator else {
        return Ok(line.split_whitespace().map(str::to_owned).collect());
    };
    let mut reader =
        csv::ReaderBuilder::new().delimiter(separator as u8).has_headers(false).from_reader(line.as_bytes());
    let record = reader.records().next().transpose().map_err(|error| error.to_string())?;
    Ok(record.iter().flatten().map(|cell| cell.trim().trim_matches('"').to_owned()).collect())
}

/// Accepts a decimal point or a decimal comma.
fn parse_number(cell: &str) -> Option<f64> {
    cell.replace(',', ".").replace('−', "-").parse().ok()
}

/// Rejects 1,040 where it could mean 1040, and likewise 1.040 in a table from a locale with decimal commas.
fn check_decimal_marks(body: &[&Row], columns: &ColumnRoles, separator: Option<char>) -> ParseResult<()> {
    let positions: Vec<_> = (body.iter())
        .flat_map(|row| columns.axes.iter().flatten().map(|&(cell, _)| (row.line, row.get_cell(cell))))
        .collect();
    let may_be_thousands = |cell: &str, mark: char| {
        let Some((head, tail)) = cell.trim_start_matches(['-', '−', '+']).split_once(mark) else { return false };
        (1..=3).contains(&head.len()) && !head.starts_with('0') && tail.len() == 3 && tail.parse::<u16>().is_ok()
    };
    let is_decimal =
        |mark: char| positions.iter().any(|(_, cell)| cell.contains(mark) && !may_be_thousands(cell, mark));
    let is_unambiguous = [(',', is_decimal(',')), ('.', is_decimal('.') || separator != Some(';') && !is_decimal(','))];
    for (line, cell) in &positions {
        require!(
            is_unambiguous.iter().all(|&(mark, is_unambiguous)| is_unambiguous || !may_be_thousands(cell, mark)),
            "line {line}: {cell:?} could have decimals or thousands: write it with no thousands separator, \
             or with more or fewer than three decimals"
        );
    }
    Ok(())
}

/// The words in lower case. An undecodable character stays in its word, or else µm would become m.
fn split_words(cell: &str) -> Vec<String> {
    let is_delimiter = |c: char| !c.is_alphanumeric() && c != char::REPLACEMENT_CHARACTER;
    cell.to_lowercase().split(is_delimiter).filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

fn is_unit(word: &str) -> bool {
    word.ends_with('m') || word.starts_with("micron") || word.contains("meter") || word.contains("metre")
}

fn is_bare_unit(cell: &str) -> bool {
    matches!(&split_words(cell)[..], [word] if is_unit(word))
}

/// Whether `words` end in one of `stems` and one of `NUMBER_SUFFIXES`. A stem as short as `ch` must start a word.
fn is_index_name(words: &[String], stems: &[&str]) -> bool {
    let mut names = (words.len().saturating_sub(2)..words.len()).map(|first| words[first..].concat());
    let has_stem = |name: &str| stems.iter().any(|&stem| name == stem || stem.len() > 2 && name.ends_with(stem));
    names.any(|name| NUMBER_SUFFIXES.iter().filter_map(|suffix| name.strip_suffix(suffix)).any(has_stem))
}

/// Without a channel column, rows are channels in order. That is ambiguous if another column numbers them otherwise.
fn check_row_order(header: &Row, body: &[&Row], columns: &ColumnRoles) -> ParseResult<()> {
    let is_assigned =
        |cell: usize| columns.shank == Some(cell) || columns.axes.iter().flatten().any(|&(axis, _)| axis == cell);
    for cell in (0..header.count_cells()).filter(|&cell| columns.channel.is_none() && !is_assigned(cell)) {
        let parse_index = |row: &&Row| {
            parse_number(row.get_cell(cell))
                .filter(|x| x.fract() == 0.0 && (NOT_RECORDED..=2.0 * body.len() as f64).contains(x))
        };
        let Some(mut indices) = body.iter().map(parse_index).collect::<Option<Vec<_>>>() else { continue };
        let is_consecutive = indices.windows(2).all(|pair| pair[1] == pair[0] + 1.0);
        indices.retain(|&index| index != NOT_RECORDED);
        indices.sort_by(f64::total_cmp);
        require!(
            is_consecutive || indices.is_empty() || indices.windows(2).any(|pair| pair[0] == pair[1]),
            "column {} ({:?}) may contain channel numbers, which differ from the order of the rows: \
             name it \"channel\" if it does, and delete it otherwise",
            cell + 1,
            header.get_cell(cell)
        );
    }
    Ok(())
}

/// The roles of the columns that `row` names, if it names both x and y.
fn find_named_columns(row: &Row, units: Option<&Row>, parse_unit: UnitParser) -> ParseResult<Option<ColumnRoles>> {
    let join_with_unit = |cell| format!("{} {}", row.get_cell(cell), units.map_or("", |units| units.get_cell(cell)));
    let words: Vec<_> = (0..row.cells.len()).map(|cell| split_words(&join_with_unit(cell))).collect();
    let find_cells = |names: &[&str]| {
        let is_named = |&cell: &usize| match &words[cell][..] {
            [first, ..] if names.contains(&first.as_str()) => true,
            [first, second, ..] => {
                ["pos", "position", "rel", "device"].contains(&first.as_str()) && names.contains(&second.as_str())
            }
            _ => false,
        };
        (0..words.len()).filter(is_named).collect::<Vec<_>>()
    };
    // Names such as `ChanNum` or `amp_channel_id` count only if no column has a standard name.
    let find_index_cells = |names: &[&str], stems: &[&str]| {
        let cells = find_cells(names);
        if cells.is_empty() {
            (0..words.len()).filter(|&cell| is_index_name(&words[cell], stems)).collect()
        } else {
            cells
        }
    };
    let matches = [
        find_cells(&["x", "xc", "xcoord", "xcoords", "xpos"]),
        find_cells(&["y", "yc", "ycoord", "ycoords", "ypos"]),
        find_cells(&["z", "zc", "zcoord", "zcoords", "zpos"]),
        find_index_cells(&["shank", "shanks", "shankid", "kcoords", "group"], &["shank"]),
        find_index_cells(&CHANNEL_NAMES, &CHANNEL_STEMS),
    ];
    if matches[0].is_empty() || matches[1].is_empty() {
        return Ok(None);
    }
    if let Some([first, second, ..]) = matches.iter().map(Vec::as_slice).find(|cells| cells.len() > 1) {
        return Err(format!("columns {:?} and {:?} could mean the same", row.get_cell(*first), row.get_cell(*second)));
    }
    let get_axis = |cells: &[usize]| {
        let Some(&cell) = cells.first() else { return Ok(None) };
        let unit = words[cell][1..].iter().find(|word| is_unit(word));
        parse_unit(unit.map_or("", String::as_str)).map(|unit| Some((cell, unit)))
    };
    let axes = [get_axis(&matches[0])?, get_axis(&matches[1])?, get_axis(&matches[2])?];
    Ok(Some(ColumnRoles { axes, shank: matches[3].first().copied(), channel: matches[4].first().copied() }))
}

fn find_unnamed_columns(row: &Row, previous_row: Option<&Row>) -> ParseResult<ColumnRoles> {
    // A header such as `channel,depth` or `across (mm),along (mm)` must not be mistaken for a title.
    if let Some(title) = previous_row.filter(|title| title.count_cells() == row.count_cells()) {
        let is_header_word =
            |word: &str| CHANNEL_NAMES.contains(&word) || ["index", "id", "x", "y", "m", "cm", "mm"].contains(&word);
        let is_header = (title.cells.iter().map(|cell| split_words(cell)))
            .any(|words| is_index_name(&words, &CHANNEL_STEMS) || words.iter().any(|word| is_header_word(word)));
        require!(!is_header, "line {} looks like a header, but does not name both x and y", title.line);
    }
    match (0..row.cells.len()).filter(|&cell| !row.get_cell(cell).is_empty()).collect::<Vec<_>>()[..] {
        [x, y] => Ok(ColumnRoles { axes: [Some((x, 1.0)), Some((y, 1.0)), None], shank: None, channel: None }),
        ref cells => Err(format!(
            "line {} has {} values, so it is unclear which are positions: \
             add a header that names x, y and any z, shank or channel",
            row.line,
            cells.len()
        )),
    }
}

fn convert_rows(body: &[&Row], columns: &ColumnRoles) -> ParseResult<Vec<Channel>> {
    // probeinterface leaves the column empty for a probe with one shank.
    let shanks = columns.shank.filter(|&cell| body.iter().any(|row| !row.get_cell(cell).is_empty()));
    // A shank that is typed as `Left` and as `left.` is one shank.
    let normalise_label =
        |cell: &str| parse_number(cell).map_or_else(|| split_words(cell).join(" "), |value| value.to_string());
    let labels: Vec<_> =
        body.iter().map(|row| normalise_label(shanks.map_or("0", |cell| row.get_cell(cell)))).collect();
    let mut channels = Vec::new();
    for ((index, row), shank) in body.iter().enumerate().zip(convert_labels(&labels)) {
        let line = row.line;
        let parse_cell = |cell: usize| {
            parse_number(row.get_cell(cell))
                .ok_or(format!("line {line}: {:?} is not a plain number", row.get_cell(cell)))
        };
        let [x, y, z] =
            columns.axes.map(|axis| axis.map_or(Ok(0.0), |(cell, unit)| parse_cell(cell).map(|x| x * unit)));
        let column = columns.channel.map_or(Ok(index as f64), parse_cell)?;
        if column == NOT_RECORDED {
            continue;
        }
        require!(column >= 0.0 && column.fract() == 0.0, "line {line}: {column} is not a channel number");
        require!(!labels[index].is_empty(), "line {line} has no shank");
        channels.push(Channel { column: column as usize, position: Some([x?, y?, z?]), shank, ..Channel::default() });
    }
    channels.sort_by_key(|channel| channel.column);
    require!(
        channels.first().is_none_or(|channel| channel.column != 1),
        "its channels start at 1, so they may be counted from 1: count them from 0"
    );
    Ok(channels)
}
