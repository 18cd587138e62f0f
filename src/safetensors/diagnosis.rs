//! Says what a file is when it is not safetensors.

use crate::{Cause, Error};

/// Formats that rxhash reads under another name.
const MISNAMED: &[(&[u8], &str)] = &[
    (b"GGUF", "this is a GGUF file, not safetensors. Unpack it, and name it .gguf."),
    (
        b"PK\x03\x04",
        "this is a zip archive, such as torch.save and numpy.savez write, not safetensors. Name it .pt or .npz, or unpack it.",
    ),
    (
        b"\x80\x02",
        "this is a pickle, such as an older torch.save writes, not safetensors. If it is a torch file, name it .pt.",
    ),
    (b"\x93NUMPY", "this is a NumPy array file, not safetensors. Name it .npy."),
    (
        b"\x1f\x8b",
        "this is gzip data, not safetensors. Decompress it, or name it .tar.gz if it is an archive.",
    ),
];

/// Signatures of text, compared in lower case after any byte order mark and white space.
const PLACEHOLDERS: &[(&[&str], &str)] = &[
    (
        &["version https://git-lfs"],
        "this is a Git LFS pointer, not the weights that it points to. Run `git lfs pull` in its repository.",
    ),
    (
        &["<!doctype html", "<html", "<head", "<body", "<!--"],
        "this is an HTML page, probably a login or error page that was saved in place of the weights. Download it again from the file's direct link, with credentials if it needs them.",
    ),
    (
        &["<?xml", "<error"],
        "this is an XML document, probably an object store's error reply. Check the link and your access, then download it again.",
    ),
];

const JSON_OPENINGS: &[&str] = &["{\"", "{\n", "{\r", "{ "];
const JSON: &str = "this is JSON text, not safetensors. If it is a manifest or an index, name it .json; if it is a server's error reply, download the file again.";
const HDF5: &str = "this is an HDF5 file, not safetensors. Convert it, or use `rxhash sum` for the digest of the whole file.";

fn opens_with(start: &[u8], openings: &[&str]) -> bool {
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start).trim_ascii_start().to_ascii_lowercase();
    openings.iter().any(|opening| text.starts_with(opening.as_bytes()))
}

/// What stands in the place of the weights, whichever format they were to have.
fn placeholder(start: &[u8]) -> Option<&'static str> {
    if start.is_empty() {
        return Some(
            "the file is empty (0 bytes), as after a failed download or a full disk. Download or save it again.",
        );
    }
    if start.len() > 8 && start.iter().all(|byte| *byte == 0) {
        return Some(
            "the file starts with nothing but zero bytes, as when space was reserved for a download that never finished. Download it again.",
        );
    }
    if start.starts_with(b"age-encryption.org/") {
        return Some("this file is encrypted with age. Decrypt it first.");
    }
    PLACEHOLDERS.iter().find(|(openings, _)| opens_with(start, openings)).map(|found| found.1)
}

pub(super) fn other_format(start: &[u8]) -> Option<Error> {
    if let Some(text) = placeholder(start) {
        return Some(Error::Refused(Cause::Placeholder, text.into()));
    }
    if start.starts_with(b"\x89HDF") {
        return Some(Error::Refused(Cause::UnreadFormat, HDF5.into()));
    }
    if opens_with(start, JSON_OPENINGS) {
        return Some(Error::Format(JSON.into()));
    }
    MISNAMED.iter().find(|(magic, _)| start.starts_with(magic)).map(|found| Error::Format(found.1.into()))
}
