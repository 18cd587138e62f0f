//! Any bytes give a header whose tensors never overlap, or a diagnosis that is safe to print.
#![no_main]

use rxhash::safetensors::{Header, PROBE, json_length};

fn parse(file: &[u8], lenient: bool) -> rxhash::Result<Header> {
    let len = json_length(&file[..file.len().min(PROBE)])?;
    let text = &file[8..file.len().min(8 + len as usize)];
    let mut header = Header::parse(text, len, lenient)?;
    header.check_size(file.len() as u64)?;
    Ok(header)
}

fn check(file: &[u8], lenient: bool) {
    match parse(file, lenient) {
        Ok(header) => {
            let mut end = 0;
            for entry in &header.entries {
                assert!(entry.offset == end || lenient && entry.offset > end);
                end = entry.offset + entry.tensor.nbytes;
            }
            let size = header.data_start + end;
            assert!(size == file.len() as u64 || lenient && size < file.len() as u64);
        }
        Err(error) => assert!(!error.to_string().contains(char::is_control)),
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    check(data, false);
    // A mutation rarely keeps the length right, so also try the input as the JSON alone.
    let framed = [&(data.len() as u64).to_le_bytes(), data, &[0; 64]].concat();
    check(&framed, true);
});
