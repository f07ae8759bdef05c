//! Kilosort's `.mat` channel maps: the real arrays of a level 5 MAT-file.

use std::collections::HashMap;

use super::kilosort::KilosortMap;
use crate::{Channel, ParseResult, require};

const ARRAY_NAMES: [&str; 5] = ["chanMap", "xcoords", "ycoords", "kcoords", "connected"];
const CORRUPT_MESSAGE: &str = "it is a corrupt or truncated .mat file";

const MATRIX_TYPE: u32 = 14;
const COMPRESSED_TYPE: u32 = 15;
/// Several times the size of an f64 array for the maximum channel count.
const MAX_ARRAY_BYTES: usize = 2 << 20;
/// The length of a variable's prefix that contains its name.
const NAME_PREFIX_BYTES: usize = 512;

pub(super) fn parse_channels(bytes: &[u8]) -> ParseResult<Vec<Channel>> {
    let mut arrays = parse_arrays(bytes)?;
    let (shanks, connected) = (arrays.remove("kcoords"), arrays.remove("connected"));
    let mut take_array = |name: &str| arrays.remove(name).ok_or(format!("it has no array called {name}"));
    let (columns, x, y) = (take_array("chanMap")?, take_array("xcoords")?, take_array("ycoords")?);
    KilosortMap { columns, index_base: 1.0, x, y, shanks, connected }.into_channels()
}

/// The arrays of [`ARRAY_NAMES`] in the file. A truncated file is an error, since it could lack an optional array.
fn parse_arrays(bytes: &[u8]) -> ParseResult<HashMap<&'static str, Vec<f64>>> {
    require!(!bytes.starts_with(b"MATLAB 7.3"), "it is a v7.3 .mat file: save it again with -v7");
    let mut file = match bytes.get(124..) {
        Some([0, 1, b'I', b'M', remaining @ ..]) => ElementReader { remaining, is_big_endian: false },
        Some([1, 0, b'M', b'I', remaining @ ..]) => ElementReader { remaining, is_big_endian: true },
        _ => return Err("it is not a MATLAB .mat file of version 5 to 7: save it with -v7".into()),
    };
    let mut arrays = HashMap::new();
    while !file.remaining.is_empty() {
        let (data_type, contents) = file.read_element().ok_or(CORRUPT_MESSAGE)?;
        let read_variable = |max_bytes: usize| match data_type {
            MATRIX_TYPE => Ok(contents[..contents.len().min(max_bytes)].to_vec()),
            COMPRESSED_TYPE => decompress_variable(contents, max_bytes).ok_or(CORRUPT_MESSAGE),
            _ => Err(CORRUPT_MESSAGE),
        };
        // Other variables may be of any type and size, so only their prefix is decompressed.
        let prefix = read_variable(NAME_PREFIX_BYTES)?;
        let name = file.with_bytes(&prefix).read_name().ok_or(CORRUPT_MESSAGE)?;
        let Some(name) = ARRAY_NAMES.into_iter().find(|candidate| candidate.as_bytes() == name) else { continue };
        let values = file.with_bytes(&read_variable(MAX_ARRAY_BYTES)?).read_values();
        let values = values.ok_or(format!("its {name} is not a plain array with a number for each channel"))?;
        require!(arrays.insert(name, values).is_none(), "it has two arrays called {name}");
    }
    Ok(arrays)
}

/// The first `max_bytes` bytes of a compressed variable, after its tag.
fn decompress_variable(compressed: &[u8], max_bytes: usize) -> Option<Vec<u8>> {
    use miniz_oxide::inflate::{TINFLStatus, decompress_to_vec_zlib_with_limit};
    let bytes = match decompress_to_vec_zlib_with_limit(compressed, max_bytes) {
        Err(error) if error.status == TINFLStatus::HasMoreOutput => error.output,
        result => result.ok()?,
    };
    Some(bytes.get(8..)?.to_vec())
}

/// A sequence of elements, each with a type, a length and that many bytes.
struct ElementReader<'a> {
    remaining: &'a [u8],
    is_big_endian: bool,
}

impl<'a> ElementReader<'a> {
    fn with_bytes<'b>(&self, remaining: &'b [u8]) -> ElementReader<'b> {
        ElementReader { remaining, is_big_endian: self.is_big_endian }
    }

    fn read_u32(&mut self) -> Option<u32> {
        let bytes = self.remaining.split_off(..4)?.try_into().ok()?;
        Some(if self.is_big_endian { u32::from_be_bytes(bytes) } else { u32::from_le_bytes(bytes) })
    }

    fn read_element(&mut self) -> Option<(u32, &'a [u8])> {
        let tag = self.read_u32()?;
        // In the small element format, for up to 4 bytes, one word has both the length and the type.
        if tag >> 16 > 0 {
            return Some((tag & 0xffff, self.remaining.split_off(..4)?.get(..tag as usize >> 16)?));
        }
        let len = self.read_u32()? as usize;
        let contents = self.remaining.split_off(..len)?;
        let padding = if tag == COMPRESSED_TYPE { 0 } else { len.next_multiple_of(8) - len };
        self.remaining = self.remaining.get(padding..).unwrap_or_default();
        Some((tag, contents))
    }

    /// A variable starts with its flags, its shape and its name.
    fn read_name(mut self) -> Option<&'a [u8]> {
        let [_, _, (_, name)] = [self.read_element()?, self.read_element()?, self.read_element()?];
        Some(name)
    }

    /// MATLAB stores the numbers of a variable in the narrowest type that represents them, regardless of its class.
    fn read_values(mut self) -> Option<Vec<f64>> {
        const COMPLEX: u32 = 0x800;
        let [(_, flags), _, _, (data_type, stored)] =
            [self.read_element()?, self.read_element()?, self.read_element()?, self.read_element()?];
        let is_numeric = matches!(self.with_bytes(flags).read_u32()? & (COMPLEX | 0xff), 6..=15);
        macro_rules! decode {
            ($($data_type:literal => $type:ty),*) => {
                match data_type {
                    $($data_type if is_numeric => {
                        let read = if self.is_big_endian { <$type>::from_be_bytes } else { <$type>::from_le_bytes };
                        Some(stored.as_chunks().0.iter().map(|&bytes| read(bytes) as f64).collect())
                    })*
                    _ => None,
                }
            };
        }
        decode!(1 => i8, 2 => u8, 3 => i16, 4 => u16, 5 => i32, 6 => u32, 7 => f32, 9 => f64, 12 => i64, 13 => u64)
    }
}
