//! The header of a GGUF file: its metadata, and where each tensor lies.

mod types;
mod values;

use std::collections::{BTreeMap, HashSet};

pub use types::TYPES;
pub use values::Value;
use values::{Cursor, MAX_ITEMS};

use crate::error::quoted;
use crate::safetensors::Entry;
use crate::scheme::{Shape, Tensor};
use crate::{Cause, Error, Result};

/// The bytes of metadata and tensor descriptions together. A large vocabulary takes about a tenth of this.
pub const MAX_HEADER: u64 = 100_000_000;
pub const MAX_KEYS: u64 = 10_000;
pub const MAX_TENSORS: u64 = 1_000_000;
/// ggml stops at 4, but files of video models have tensors with 5 axes.
pub const MAX_AXES: u32 = 8;
pub const MAX_ALIGNMENT: u64 = 1 << 24;
/// Even on request, a longer array is only described. The largest vocabularies have a million merges.
const MAX_LISTED: u64 = 1 << 22;

const ALIGNMENT_KEY: &str = "general.alignment";
const REMEDY: &str = "Download or convert the file again.";

pub struct Header {
    /// In the order of their data. Only padding lies between them.
    pub entries: Vec<Entry>,
    pub metadata: BTreeMap<String, Value>,
    /// Where in the file each key's value starts.
    value_starts: BTreeMap<String, usize>,
    pub data_start: u64,
    /// The file is at least as long as `end`, and as long as `padded_end` if its last tensor is padded.
    pub end: u64,
    pub padded_end: u64,
}

/// Why parsing stopped.
enum Stop {
    NeedsMore,
    Invalid(String),
    /// The file may be intact, but it is of a kind that is not read.
    Unread(String),
}

fn damaged(cause: impl std::fmt::Display) -> Stop {
    Stop::Invalid(format!("{cause}. {REMEDY}"))
}

fn check_version(version: u32) -> std::result::Result<(), Stop> {
    let text = match version {
        2 | 3 => return Ok(()),
        1 => "this is version 1 of GGUF, which llama.cpp no longer reads either. Convert the model again."
            .into(),
        _ if (1..=3).contains(&version.swap_bytes()) => {
            let text = "this is a big-endian GGUF file, and such files don't say which of their tensors were swapped. \
                        Use the little-endian release, or `rxhash sum` for the digest of the whole file.";
            return Err(Stop::Unread(text.into()));
        }
        _ => format!(
            "it gives its GGUF version as {version}, and rxhash reads 2 and 3. Look for a newer rxhash."
        ),
    };
    Err(Stop::Invalid(text))
}

fn alignment_of(metadata: &BTreeMap<String, Value>) -> std::result::Result<u64, Stop> {
    match metadata.get(ALIGNMENT_KEY) {
        None => Ok(32),
        Some(Value::Unsigned(bytes)) if bytes.is_power_of_two() && *bytes <= MAX_ALIGNMENT => Ok(*bytes),
        Some(_) => Err(damaged(format!("its {ALIGNMENT_KEY} is not a power of two up to {MAX_ALIGNMENT}"))),
    }
}

fn read_entry(cursor: &mut Cursor, name: &str) -> std::result::Result<Entry, Stop> {
    let fault = |what: String| damaged(format!("tensor {} {what}", quoted(name)));
    let axes = cursor.u32()?;
    if axes > MAX_AXES {
        return Err(fault(format!("has {axes} axes, and the limit is {MAX_AXES}")));
    }
    let mut shape = (0..axes).map(|_| cursor.u64()).collect::<std::result::Result<Shape, _>>()?;
    // The file lists the fastest axis first, and everything else in rxhash lists it last.
    shape.reverse();
    let (id, offset) = (cursor.u32()?, cursor.u64()?);
    let Some(kind) = TYPES.iter().find(|kind| kind.id == id) else {
        return Err(Stop::Unread(format!(
            "tensor {} has the ggml type {id}, which rxhash does not know. It may be a withdrawn type, a fork's or a \
             new one. Use `rxhash sum` for the digest of the whole file.",
            quoted(name)
        )));
    };
    let (row, outer) = shape.split_last().unwrap_or((&1, &[]));
    if !row.is_multiple_of(kind.block_elements) {
        return Err(fault(format!(
            "has rows of {row} elements, which is no whole number of {} blocks",
            kind.name
        )));
    }
    let factors = outer.iter().chain([&kind.block_bytes]);
    let nbytes = factors.copied().try_fold(row / kind.block_elements, u64::checked_mul);
    let nbytes = nbytes.ok_or_else(|| fault("has a shape whose size overflows".into()))?;
    Ok(Entry { tensor: Tensor { name: name.into(), dtype: kind.name.into(), shape, nbytes }, offset })
}

fn read_header(bytes: &[u8]) -> std::result::Result<Header, Stop> {
    let mut cursor = Cursor::new(bytes);
    if cursor.take(4)? != b"GGUF" {
        return Err(damaged("it does not start as a GGUF file does"));
    }
    check_version(cursor.u32()?)?;
    let (tensors, keys) = (cursor.u64()?, cursor.u64()?);
    for (count, limit, what) in [(tensors, MAX_TENSORS, "tensors"), (keys, MAX_KEYS, "metadata keys")] {
        if count > limit {
            return Err(damaged(format!("its header counts {count} {what}, and the limit is {limit}")));
        }
    }
    let mut metadata = BTreeMap::new();
    let mut value_starts = BTreeMap::new();
    for _ in 0..keys {
        let key = cursor.name()?;
        value_starts.insert(key.to_owned(), cursor.position);
        if metadata.insert(key.to_owned(), cursor.value(MAX_ITEMS)?).is_some() {
            return Err(damaged(format!("its metadata repeats the key {}", quoted(key))));
        }
    }
    let alignment = alignment_of(&metadata)?;
    let (mut entries, mut names, mut last, mut next) = (Vec::new(), HashSet::new(), 0, 0);
    for _ in 0..tensors {
        let name = cursor.name()?;
        let entry = read_entry(&mut cursor, name)?;
        let fault = |what| damaged(format!("tensor {} {what}", quoted(name)));
        if !names.insert(name) {
            return Err(fault("is listed twice, so two readers could see two models"));
        }
        if entry.offset != next {
            return Err(fault(if entry.offset < next {
                "overlaps the one before it"
            } else {
                "follows a gap"
            }));
        }
        // With this bound, no later sum of an offset and a length can overflow.
        let end = next.checked_add(entry.tensor.nbytes).filter(|end| *end < 1 << 62);
        last = end.ok_or_else(|| fault("has a shape whose size overflows"))?;
        next = last.next_multiple_of(alignment);
        entries.push(entry);
    }
    let data_start = (cursor.position as u64).next_multiple_of(alignment);
    let end = if last == 0 { cursor.position as u64 } else { data_start + last };
    Ok(Header { entries, metadata, value_starts, data_start, end, padded_end: data_start + next })
}

impl Header {
    /// Parses the first bytes of a file. Nothing in a file gives its header's length, so `None` asks for
    /// more of them. `is_whole_file` says that there are no more.
    pub fn parse(start: &[u8], is_whole_file: bool) -> Result<Option<Self>> {
        match read_header(start) {
            Ok(header) => Ok(Some(header)),
            Err(Stop::NeedsMore) if !is_whole_file => Ok(None),
            Err(Stop::NeedsMore) => Err(Error::Format(format!(
                "the file is truncated inside its header, after {} bytes. {REMEDY}",
                start.len()
            ))),
            Err(Stop::Invalid(text)) => Err(Error::Format(text)),
            Err(Stop::Unread(text)) => Err(Error::Refused(Cause::UnreadFormat, text)),
        }
    }

    /// A key's value with the items of a long array, from the bytes that this header was parsed from.
    pub fn in_full(&self, start: &[u8], key: &str) -> Option<Value> {
        Cursor::new(start.get(*self.value_starts.get(key)?..)?).value(MAX_LISTED).ok()
    }

    /// Fails if a file of this size is cut short. Otherwise gives the bytes that follow its padding.
    pub fn trailing_bytes(&self, size: u64) -> Result<u64> {
        let is_cut = |entry: &&Entry| self.data_start + entry.offset + entry.tensor.nbytes > size;
        match self.entries.iter().find(is_cut).filter(|_| size < self.end) {
            Some(cut) => Err(Error::Format(format!(
                "the file is truncated by {} bytes, inside tensor {}. {REMEDY}",
                self.end - size,
                quoted(&cut.tensor.name)
            ))),
            None => Ok(size.saturating_sub(self.padded_end)),
        }
    }
}
