//! NumPy's `.npy` and `.npz` files.

use std::{
    fs::File,
    io::{
        BufWriter, Read, Seek, SeekFrom, Write, {self},
    },
    path::Path,
};

use ndarray::{ArrayD, ArrayViewD, IxDyn, ShapeBuilder};
pub use ndarray_npy::WritableElement;
use ndarray_npy::{ReadableElement, WriteNpyExt, npy::header};
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

use crate::{ParseResult, Result, WithPath, file::open_regular_file, require};

/// NumPy's own limit on a header.
const MAX_HEADER_BYTES: usize = 10_000;
/// The file size does not bound the row count of an array with no elements.
const MAX_EMPTY_ROW_COUNT: usize = 1 << 16;

/// An array in C order, in its file's precision. Integers become f64.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Floats {
    F32(ArrayD<f32>),
    F64(ArrayD<f64>),
}

/// The header of a `.npy` file.
pub(crate) struct Header {
    /// As NumPy writes it: byte order, kind and size, such as `<i2`.
    pub dtype: String,
    pub shape: Vec<usize>,
    pub is_fortran: bool,
    /// In bytes.
    pub data_offset: u64,
    /// The number of bytes after `data_offset`.
    pub available_bytes: u64,
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        let ((file, file_bytes), mut prefix) = (open_regular_file(path)?, Vec::new());
        file.take(2 * MAX_HEADER_BYTES as u64).read_to_end(&mut prefix).with_path(path)?;
        Self::from_bytes(&prefix, file_bytes).with_path(path)
    }

    fn from_bytes(prefix: &[u8], file_bytes: u64) -> ParseResult<Self> {
        require!(!prefix.starts_with(b"PK"), "it is a .npz archive: save the one array with numpy.save");
        let (len, rest) = match prefix.strip_prefix(b"\x93NUMPY") {
            Some(&[1, _, a, b, ref rest @ ..]) => (usize::from(u16::from_le_bytes([a, b])), rest),
            Some(&[_, _, a, b, c, d, ref rest @ ..]) => (u32::from_le_bytes([a, b, c, d]) as usize, rest),
            _ => return Err("it is not a .npy file".into()),
        };
        // The library allocates the declared length unchecked, and its parse time doubles with each nested bracket.
        require!(len <= MAX_HEADER_BYTES, "its header declares {len} bytes, over the limit of {MAX_HEADER_BYTES}");
        let bracket_count = rest.iter().take(len).filter(|byte| b"([{".contains(byte)).count();
        require!(bracket_count <= 2, "it contains records, and not an array of plain numbers");
        let parsed = header::Header::from_reader(&mut &*prefix)
            .map_err(|error| format!("its .npy header is malformed: {error}"))?;
        let row_count =
            parsed.shape.iter().take_while(|&&axis| axis > 0).fold(1, |count, &axis| axis.saturating_mul(count));
        require!(
            !parsed.shape.contains(&0) || row_count <= MAX_EMPTY_ROW_COUNT,
            "it is empty, of shape {:?}",
            parsed.shape
        );
        let data_offset = (prefix.len() - rest.len() + len) as u64;
        Ok(Self {
            dtype: parsed.type_descriptor.as_string().cloned().ok_or("its .npy header names no type")?,
            is_fortran: parsed.layout == header::Layout::Fortran,
            shape: parsed.shape,
            data_offset,
            available_bytes: file_bytes.saturating_sub(data_offset),
        })
    }

    /// The type without its byte order, such as `i2`.
    fn get_type_code(&self) -> &str {
        self.dtype.trim_start_matches(['<', '>', '|', '='])
    }

    /// The size of the data, if the type is numeric.
    pub fn compute_declared_bytes(&self) -> Option<u64> {
        let size: u64 = self.get_type_code().get(1..)?.parse().ok()?;
        Some(self.shape.iter().fold(size, |bytes, &axis| bytes.saturating_mul(axis as u64)))
    }
}

/// The shape of an array, without reading it.
pub fn read_shape(path: &Path) -> Result<Vec<usize>> {
    Ok(Header::read(path)?.shape)
}

/// Reads an array of any real type, order and byte order.
pub fn read_floats(path: &Path) -> Result<Floats> {
    let header = Header::read(path)?;
    let floats = if header.get_type_code() == "f4" {
        read_array(path, &header, |x: f32| x).map(Floats::F32)
    } else {
        read_as_f64(path, &header).map(Floats::F64)
    };
    floats.with_path(path)
}

/// Reads an array of any real type as f64.
pub fn read_f64(path: &Path) -> Result<ArrayD<f64>> {
    read_as_f64(path, &Header::read(path)?).with_path(path)
}

fn read_as_f64(path: &Path, header: &Header) -> ParseResult<ArrayD<f64>> {
    macro_rules! read_by_type_code {
        ($($kind:literal => $type:ty),*) => {
            match header.get_type_code() {
                "b1" => read_array(path, header, |x: bool| f64::from(x)),
                $($kind => read_array(path, header, |x: $type| x as f64),)*
                _ => Err(format!("its type is {}, and only float32, float64 and integers are read", header.dtype)),
            }
        };
    }
    read_by_type_code!(
        "f4" => f32, "f8" => f64, "i1" => i8, "i2" => i16, "i4" => i32, "i8" => i64,
        "u1" => u8, "u2" => u16, "u4" => u32, "u8" => u64
    )
}

/// Reads in chunks, because the library would abort on an array that does not fit in memory.
fn read_array<T: ReadableElement, F: Copy>(
    path: &Path, header: &Header, convert: impl Fn(T) -> F,
) -> ParseResult<ArrayD<F>> {
    const CHUNK_LEN: usize = 1 << 16;
    let (shape, available_bytes, declared_bytes) =
        (&header.shape, header.available_bytes, header.compute_declared_bytes().unwrap_or(0));
    require!(
        declared_bytes <= available_bytes,
        "it is truncated: shape {shape:?} needs {declared_bytes} bytes, and it has {available_bytes}"
    );
    require!(
        declared_bytes == available_bytes,
        "it has {} bytes after its array, as if several were saved in it",
        available_bytes - declared_bytes
    );
    let count = declared_bytes as usize / size_of::<T>();
    let allocate_values = || {
        let mut values = Vec::new();
        values.try_reserve_exact(count).map(|()| values).map_err(|_| format!("shape {shape:?} does not fit in memory"))
    };
    let mut values = allocate_values()?;
    let mut read_chunks = || -> std::result::Result<(), Box<dyn std::error::Error>> {
        let (mut file, descriptor) = (File::open(path)?, format!("'{}'", header.dtype).parse()?);
        file.seek(SeekFrom::Start(header.data_offset))?;
        while values.len() < count {
            let len = CHUNK_LEN.min(count - values.len());
            let chunk = T::read_to_end_exact_vec((&file).take((len * size_of::<T>()) as u64), &descriptor, len)?;
            values.extend(chunk.into_iter().map(&convert));
        }
        Ok(())
    };
    read_chunks().map_err(|error| error.to_string())?;
    if header.is_fortran {
        let stored = ArrayViewD::from_shape(IxDyn(shape).f(), &values).map_err(|error| error.to_string())?;
        let mut rows = allocate_values()?;
        // Unlike `extend`, `for_each` iterates a row at a time.
        stored.iter().for_each(|&value| rows.push(value));
        values = rows;
    }
    ArrayD::from_shape_vec(IxDyn(shape), values).map_err(|error| error.to_string())
}

/// Reads one integer per channel, from shape (n), (n, 1) or (1, n).
pub fn read_integers(path: &Path) -> Result<Vec<i64>> {
    let array = read_f64(path)?;
    if array.shape().iter().filter(|&&axis| axis > 1).count() > 1 {
        return Err(format!("expected one value per channel, got shape {:?}", array.shape())).with_path(path);
    }
    let to_integer =
        |&value: &f64| (value.fract() == 0.0).then_some(value as i64).ok_or(format!("{value} is not an integer"));
    array.iter().map(|value| to_integer(value).with_path(path)).collect()
}

/// The result of any encoder.
type WriteResult = std::result::Result<(), Box<dyn std::error::Error + Send + Sync>>;

fn write_array<T: WritableElement>(writer: impl Write, data: &[T], shape: &[usize]) -> WriteResult {
    Ok(ArrayViewD::from_shape(shape, data)?.write_npy(writer)?)
}

/// Writes row-major `data` of `shape`.
pub fn write<T: WritableElement>(path: &Path, data: &[T], shape: &[usize]) -> Result<()> {
    let mut writer = BufWriter::new(File::create(path).with_path(path)?);
    write_array(&mut writer, data, shape).map_err(io::Error::other).and_then(|()| writer.flush()).with_path(path)
}

/// Writes a `.npz` archive of `arrays`, each with a name, row-major data and a shape.
pub fn write_archive<T: WritableElement>(path: &Path, arrays: &[(&str, &[T], &[usize])]) -> Result<()> {
    let mut archive = Archive::create(path)?;
    arrays.iter().try_for_each(|&(name, data, shape)| archive.add(name, data, shape))?;
    archive.finish()
}

type ArchiveWriter = ZipWriter<BufWriter<File>>;

/// A writer of a `.npz` archive whose arrays may differ in type.
pub struct Archive<'a> {
    path: &'a Path,
    zip: ArchiveWriter,
}

impl<'a> Archive<'a> {
    /// Creates an empty archive.
    pub fn create(path: &'a Path) -> Result<Self> {
        Ok(Self { path, zip: ZipWriter::new(BufWriter::new(File::create(path).with_path(path)?)) })
    }

    fn add_entry(&mut self, name: &str, write_entry: impl FnOnce(&mut ArchiveWriter) -> WriteResult) -> Result<()> {
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
        self.zip.start_file(format!("{name}.npy"), options).map_err(io::Error::other).with_path(self.path)?;
        write_entry(&mut self.zip).map_err(io::Error::other).with_path(self.path)
    }

    /// Adds row-major `data` of `shape`.
    pub fn add<T: WritableElement>(&mut self, name: &str, data: &[T], shape: &[usize]) -> Result<()> {
        self.add_entry(name, |zip| write_array(zip, data, shape))
    }

    /// Adds a complex array of `shape`, from its interleaved real and imaginary `parts`.
    pub fn add_complex<T: WritableElement>(&mut self, name: &str, parts: &[T], shape: &[usize]) -> Result<()> {
        self.add_entry(name, |zip| {
            ArrayViewD::from_shape([shape, &[2]].concat(), parts)?;
            let byte_order = if cfg!(target_endian = "little") { '<' } else { '>' };
            let type_descriptor = format!("'{byte_order}c{}'", 2 * size_of::<T>()).parse()?;
            let header = header::Header { type_descriptor, layout: header::Layout::Standard, shape: shape.to_vec() };
            header.write(&mut *zip)?;
            Ok(T::write_slice(parts, zip)?)
        })
    }

    /// Writes the archive's index, and closes the file.
    pub fn finish(self) -> Result<()> {
        self.zip.finish().map_err(io::Error::other).and_then(|mut writer| writer.flush()).with_path(self.path)
    }
}
