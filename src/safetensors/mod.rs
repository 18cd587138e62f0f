//! The safetensors header: parsing, validation and diagnosis, from a file or a stream.

mod diagnosis;
mod json;

use std::collections::HashSet;

use crate::engine::{Reader, SourceFile, Span};
use crate::error::quoted;
use crate::scheme::Tensor;
use crate::{Cause, Error, Result, dtype};

/// The format's own limit on the JSON's length.
pub const MAX_HEADER: u64 = 100_000_000;
/// How much of a file's start [`json_length`] wants, to say what else the file might be.
pub const PROBE: usize = 512;

const REMEDY: &str = "Download or save the file again.";
const LENIENT: &str = "The tensors are intact: pass lenient=True (--lenient) to digest them.";

pub struct Entry {
    pub tensor: Tensor,
    /// From the start of the data.
    pub offset: u64,
}

pub struct Header {
    /// In the order of their data, which they tile. Only a lenient header may have gaps, and none has overlaps.
    pub entries: Vec<Entry>,
    pub metadata: std::collections::HashMap<String, String>,
    pub data_start: u64,
    /// Up to the end of the last tensor.
    pub data_len: u64,
    pub warnings: Vec<String>,
    lenient: bool,
}

fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::Format(format!("{cause}. {REMEDY}"))
}

fn bytes(count: u64) -> String {
    format!("{count} byte{}", if count == 1 { "" } else { "s" })
}

/// The length of the JSON, given the first [`PROBE`] bytes of a file, or all if it is shorter.
pub fn json_length(start: &[u8]) -> Result<u64> {
    let len = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let opens_object =
        start.iter().skip(8).find(|byte| !byte.is_ascii_whitespace()).is_none_or(|byte| *byte == b'{');
    match (len, diagnosis::other_format(start)) {
        (Some(len @ 1..=MAX_HEADER), _) if opens_object => Ok(len),
        (_, Some(error)) => Err(error),
        (None, _) => {
            Err(invalid(format!("the file has only {}, too few for safetensors", bytes(start.len() as u64))))
        }
        (Some(0), _) => Err(invalid("the header's length is 0")),
        (Some(len @ 1..=MAX_HEADER), _) => Ok(len),
        (Some(len), _) => Err(invalid(format!(
            "this is not a safetensors file: its first 8 bytes give a header of {len} bytes, and the limit is {MAX_HEADER}"
        ))),
    }
}

fn check_json_complete(present: u64, len: u64) -> Result<()> {
    if present < len {
        return Err(invalid(format!(
            "the file is truncated inside its header, which has {present} of {len} bytes"
        )));
    }
    Ok(())
}

impl Header {
    /// Parses the bytes that follow the length, of which there should be `len`.
    pub fn parse(text: &[u8], len: u64, lenient: bool) -> Result<Self> {
        check_json_complete(text.len() as u64, len)?;
        let end = text.iter().rposition(|byte| !b"\0 \t\r\n".contains(byte)).map_or(0, |at| at + 1);
        let json::Parsed { mut entries, metadata } = json::parse(&text[..end])?;
        entries.sort_by_key(|entry| (entry.offset, entry.tensor.nbytes));
        let mut header =
            Self { entries, metadata, data_start: 8 + len, data_len: 0, warnings: Vec::new(), lenient };
        header.validate()?;
        if text[end..].contains(&0) {
            header.tolerate(
                "the header's JSON is padded with NUL bytes, where only spaces are allowed",
                LENIENT,
            )?;
        }
        if header.metadata.contains_key("DCP_SHARDING_INFO") {
            header.tolerate(
                "torch.distributed.checkpoint wrote this file (its metadata has DCP_SHARDING_INFO), so it may hold slices of tensors",
                "Consolidate the checkpoint first, or pass lenient=True (--lenient) to digest what it holds.",
            )?;
        }
        Ok(header)
    }

    pub fn read(file: &SourceFile, lenient: bool) -> Result<Self> {
        let mut reader = Reader::default();
        let mut read = || {
            let start = Span::File { file, offset: 0, len: file.size().min(PROBE as u64) };
            let len = json_length(reader.read(start)?)?;
            check_json_complete(file.size() - 8, len)?;
            let mut header = Self::parse(reader.read(Span::File { file, offset: 8, len })?, len, lenient)?;
            header.check_size(file.size())?;
            Ok(header)
        };
        let outcome: Result<Self> = read();
        // A file that is being written would otherwise be blamed for its content.
        file.check_unchanged()?;
        outcome.map_err(|error| error.about(&file.name()))
    }

    /// Compares the size of the whole file or stream with what the header describes.
    pub fn check_size(&mut self, size: u64) -> Result<()> {
        let present = size.saturating_sub(self.data_start);
        if let Some(cut) = self.entries.iter().find(|entry| entry.offset + entry.tensor.nbytes > present) {
            return Err(invalid(format!(
                "the file is truncated by {}, inside tensor {}",
                bytes(self.data_len - present),
                quoted(&cut.tensor.name)
            )));
        }
        if present > self.data_len {
            let cause = format!(
                "the file has {} of trailing data after the last tensor",
                bytes(present - self.data_len)
            );
            self.tolerate(&cause, LENIENT)?;
        }
        Ok(())
    }

    fn tolerate(&mut self, cause: &str, remedy: &str) -> Result<()> {
        if !self.lenient {
            return Err(Error::Refused(Cause::NeedsLenient, format!("{cause}. {remedy}")));
        }
        self.warnings.push(format!("{cause}."));
        Ok(())
    }

    fn validate(&mut self) -> Result<()> {
        let mut names = HashSet::with_capacity(self.entries.len());
        let mut unknown = None;
        let mut after_gap = None;
        for Entry { tensor, offset } in &self.entries {
            let name = || quoted(&tensor.name);
            if !names.insert(tensor.name.as_str()) {
                return Err(invalid(format!(
                    "the header repeats the name {}, so two readers could see two models",
                    name()
                )));
            }
            if *offset < self.data_len {
                return Err(invalid(format!("tensor {} overlaps the one before it", name())));
            }
            if *offset > self.data_len {
                after_gap.get_or_insert_with(name);
            }
            self.data_len = offset + tensor.nbytes;
            match dtype::find(&tensor.dtype) {
                Some(dtype) => check_extent(tensor, dtype.bits)?,
                None => unknown = unknown.or(Some(tensor)),
            }
        }
        if let Some(tensor) = unknown {
            self.warnings.push(format!(
                "tensor {} has the unknown dtype {}. Its bytes are digested, but its size can't be checked.",
                quoted(&tensor.name),
                quoted(&tensor.dtype)
            ));
        }
        // This comes last, so that `lenient` is not advised for a header that it would refuse too.
        if let Some(name) = after_gap {
            self.tolerate(
                &format!("tensor {name} follows a gap in the data"),
                "If its writer pads between tensors, pass lenient=True (--lenient) to digest them. Otherwise download or save the file again.",
            )?;
        }
        Ok(())
    }
}

fn check_extent(tensor: &Tensor, element_bits: u64) -> Result<()> {
    let count = tensor.shape.iter().try_fold(1u64, |count, size| count.checked_mul(*size));
    let fault = match count.and_then(|count| count.checked_mul(element_bits)) {
        None => "has a shape whose size overflows".into(),
        Some(bits) if bits % 8 != 0 => format!("has {bits} bits, which is not a whole number of bytes"),
        Some(bits) if bits / 8 != tensor.nbytes => {
            format!(
                "needs {} for its dtype and shape, but its offsets span {}",
                bytes(bits / 8),
                tensor.nbytes
            )
        }
        Some(_) => return Ok(()),
    };
    Err(invalid(format!("tensor {} {fault}", quoted(&tensor.name))))
}
