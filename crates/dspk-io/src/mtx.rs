//! Matrix Market files of real numbers, integers or a pattern, in the `coordinate` or the `array` format.

use std::{
    borrow::Cow,
    collections::HashSet,
    fs::File,
    io::{BufRead, BufReader, BufWriter, Read, Write},
    path::Path,
};

use sprs::{CsMatViewI, SpIndex, TriMat};

use crate::{ParseResult, Result, WithPath, file::open_regular_file, require};

/// The format allows 1024 characters, and some programs write longer comments.
const MAX_LINE_BYTES: u64 = 1 << 20;

/// Reads a matrix as triplets counted from 0. A symmetric file gives both triangles, and a pattern gives ones.
///
/// Every value is finite and every index is in range. Memory is bounded by the file's length and
/// not by the shape, which can be very large even in a file of a few entries.
pub fn read(path: &Path) -> Result<TriMat<f64>> {
    let (file, file_bytes) = open_regular_file(path)?;
    parse_matrix(BufReader::new(file), file_bytes).with_path(path)
}

/// Writes `matrix` as `coordinate real general`, with enough digits to read it back exactly.
pub fn write<I: SpIndex>(path: &Path, matrix: CsMatViewI<'_, f64, I>) -> Result<()> {
    let mut writer = BufWriter::new(File::create(path).with_path(path)?);
    let (row_count, column_count) = matrix.shape();
    writeln!(writer, "%%MatrixMarket matrix coordinate real general\n{row_count} {column_count} {}", matrix.nnz())
        .with_path(path)?;
    // sprs prints no exponents, so that 1e-300 would take 302 characters.
    for (value, (row, column)) in matrix {
        writeln!(writer, "{} {} {value:e}", row.index() + 1, column.index() + 1).with_path(path)?;
    }
    writer.flush().with_path(path)
}

/// The banner and the size line.
struct Header {
    shape: (usize, usize),
    entry_count: usize,
    is_array: bool,
    is_pattern: bool,
    /// The factor between entries (i, j) and (j, i), if only one triangle is stored.
    mirror_sign: Option<f64>,
}

impl Header {
    fn read(lines: &mut LineReader<impl BufRead>, file_bytes: u64) -> ParseResult<Self> {
        lines.advance_to(|line| !line.is_empty())?;
        let line = lines.number;
        let banner = lines.get_text().trim_start_matches('\u{feff}').to_lowercase();
        require!(!banner.trim().contains('\r'), "its lines end in a carriage return alone: save it with line feeds");
        let tokens: Vec<_> = banner.split_whitespace().collect();
        let ["%%matrixmarket" | "%matrixmarket", "matrix", format, field, symmetry] = tokens[..] else {
            return Err(format!(
                "line {line} is not a Matrix Market banner, such as `%%MatrixMarket matrix coordinate real general` \
                 (a compressed file must be decompressed first, and the text be UTF-8)"
            ));
        };
        let (is_array, is_pattern) = (format == "array", field == "pattern");
        require!(is_array || format == "coordinate", "line {line}: the format `{format}` is not coordinate or array");
        require!(
            matches!(field, "real" | "double" | "integer" | "unsigned-integer") || is_pattern && !is_array,
            "line {line}: the values are `{field}`, not real, integer or a pattern of coordinates"
        );
        let mirror_sign = match symmetry {
            "general" => None,
            "symmetric" | "hermitian" => Some(1.0),
            "skew-symmetric" => Some(-1.0),
            _ => return Err(format!("line {line}: `{symmetry}` is not general, symmetric or skew-symmetric")),
        };

        require!(lines.advance_to_data()?, "it ends before the line with its size");
        let line = lines.number;
        let sizes: Option<Vec<usize>> = lines.get_text().split_whitespace().map(|token| token.parse().ok()).collect();
        let (row_count, column_count, entry_count) = match (sizes.as_deref(), is_array, mirror_sign) {
            (Some(&[row_count, column_count, entry_count]), false, _) => (row_count, column_count, entry_count),
            (Some(&[row_count, column_count]), true, None) => {
                (row_count, column_count, row_count.saturating_mul(column_count))
            }
            (Some(&[row_count, column_count]), true, Some(sign)) => {
                (row_count, column_count, row_count.saturating_mul(row_count.saturating_add_signed(sign as isize)) / 2)
            }
            (_, false, _) => return Err(format!("line {line} should give the rows, columns and entries")),
            (_, true, _) => return Err(format!("line {line} should give the rows and columns")),
        };
        require!(
            mirror_sign.is_none() || row_count == column_count,
            "line {line}: a {symmetry} matrix cannot be {row_count} × {column_count}"
        );
        let min_entry_bytes = if is_array { "0\n".len() } else { "1 1\n".len() };
        require!(
            entry_count as u64 <= file_bytes / min_entry_bytes as u64,
            "line {line} declares {entry_count} entries, more than fit in a file of {file_bytes} bytes"
        );
        Ok(Self { shape: (row_count, column_count), entry_count, is_array, is_pattern, mirror_sign })
    }

    /// The row and column, counted from 0 (`None` in the array format), and the value.
    fn parse_entry(&self, line: &str) -> Option<(Option<(usize, usize)>, f64)> {
        let mut tokens = line.split_ascii_whitespace();
        let mut parse_index = || tokens.next()?.parse::<usize>().ok()?.checked_sub(1);
        let coordinates = if self.is_array { None } else { Some((parse_index()?, parse_index()?)) };
        let value = if self.is_pattern { 1.0 } else { parse_number(tokens.next()?)? };
        tokens.next().is_none().then_some((coordinates, value))
    }

    fn describe_entry(&self) -> &'static str {
        match (self.is_array, self.is_pattern) {
            (true, _) => "one number",
            (_, true) => "a row and a column from 1 up",
            _ => "a row and a column from 1 up, and a number",
        }
    }

    /// The coordinates of the values of the array format, in file order.
    fn iterate_array_coordinates(&self) -> impl Iterator<Item = (usize, usize)> {
        let get_first_row = |column| self.mirror_sign.map_or(0, |sign| column + usize::from(sign < 0.0));
        (0..self.shape.1).flat_map(move |column| (get_first_row(column)..self.shape.0).map(move |row| (row, column)))
    }
}

/// Accepts C and Fortran notation. Fortran's exponent may start with D, or be only a sign and three digits.
fn parse_number(token: &str) -> Option<f64> {
    token.parse().ok().or_else(|| {
        let has_bare_exponent =
            matches!(token.as_bytes(), [.., b'0'..=b'9', b'+' | b'-', _, _, _] if token.contains('.'));
        let (mantissa, exponent) =
            if has_bare_exponent { token.split_at(token.len() - 4) } else { token.split_once(['d', 'D'])? };
        format!("{mantissa}e{exponent}").parse().ok()
    })
}

/// Reads the lines of a file, and counts them.
struct LineReader<R> {
    source: R,
    line: Vec<u8>,
    number: usize,
}

impl<R: BufRead> LineReader<R> {
    /// Advances to the next line for which `is_match` is true, and returns whether there is one.
    fn advance_to(&mut self, is_match: impl Fn(&[u8]) -> bool) -> ParseResult<bool> {
        loop {
            self.line.clear();
            self.number += 1;
            let read = (&mut self.source).take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line);
            let len = read.map_err(|error| error.to_string())?;
            require!((len as u64) < MAX_LINE_BYTES, "line {} is over the limit of 1 MiB", self.number);
            if len == 0 || is_match(self.line.trim_ascii_start()) {
                return Ok(len > 0);
            }
        }
    }

    fn advance_to_data(&mut self) -> ParseResult<bool> {
        self.advance_to(|line| !matches!(line, [] | [b'%', ..]))
    }

    fn get_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.line)
    }
}

fn parse_matrix(source: impl BufRead, file_bytes: u64) -> ParseResult<TriMat<f64>> {
    let mut lines = LineReader { source, line: Vec::new(), number: 0 };
    let header = Header::read(&mut lines, file_bytes)?;
    let mut matrix = read_entries(&mut lines, &header)?;
    if let Some(sign) = header.mirror_sign {
        check_single_triangle(&matrix)?;
        for index in 0..matrix.nnz() {
            let (row, column, value) = (matrix.row_inds()[index], matrix.col_inds()[index], matrix.data()[index]);
            if row != column {
                matrix.add_triplet(column, row, sign * value);
            }
        }
    }
    Ok(matrix)
}

/// The entries in file order, without the zeros of the array format.
fn read_entries(lines: &mut LineReader<impl BufRead>, header: &Header) -> ParseResult<TriMat<f64>> {
    let (entry_count, (row_count, column_count)) = (header.entry_count, header.shape);
    let (mut triplets, mut all_coordinates) = (TriMat::new(header.shape), header.iterate_array_coordinates());
    for index in 0..entry_count {
        require!(lines.advance_to_data()?, "it ends after {index} of the {entry_count} entries that it declares");
        let (line, text) = (lines.number, lines.get_text());
        let entry = header
            .parse_entry(&text)
            .and_then(|(coordinates, value)| Some((coordinates.or_else(|| all_coordinates.next())?, value)));
        let Some(((row, column), value)) = entry else {
            return Err(format!("line {line} should be {}, and is `{:.60}`", header.describe_entry(), text.trim()));
        };
        let locate_entry = || format!("line {line}, at row {} and column {},", row + 1, column + 1);
        require!(
            row < row_count && column < column_count,
            "{} is outside the {row_count} × {column_count} matrix",
            locate_entry()
        );
        require!(value.is_finite(), "{} is {value}", locate_entry());
        let violates_skew = header.mirror_sign == Some(-1.0) && row == column && value != 0.0;
        require!(!violates_skew, "{} is on the diagonal of a skew-symmetric matrix", locate_entry());
        if !header.is_array || value.to_bits() != 0 {
            triplets.add_triplet(row, column, value);
        }
    }
    require!(
        !lines.advance_to_data()?,
        "line {} is past the {entry_count} entries that the file declares",
        lines.number
    );
    Ok(triplets)
}

/// A file that declares symmetry and lists both triangles would have them doubled.
fn check_single_triangle(triplets: &TriMat<f64>) -> ParseResult<()> {
    let iterate_coordinates = || triplets.triplet_iter().map(|(_, coordinates)| coordinates);
    let upper: HashSet<_> = iterate_coordinates().filter(|(row, column)| row < column).collect();
    match iterate_coordinates().find(|&(row, column)| upper.contains(&(column, row))) {
        Some((row, column)) => Err(format!(
            "it lists both ({0}, {1}) and ({1}, {0}), though its banner declares one triangle",
            row + 1,
            column + 1
        )),
        None => Ok(()),
    }
}
