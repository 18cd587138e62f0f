//! Any bytes give a GGUF header whose tensors lie in order inside the file, or a diagnosis that is safe to print.
#![no_main]

use rxhash::gguf::Header;

fn check(file: &[u8]) -> rxhash::Result<()> {
    let header = Header::parse(file, true)?.expect("a whole file never asks for more");
    // A stream shows the header a part at a time, and must come to the same result.
    if let Some(early) = Header::parse(&file[..file.len() / 2], false).expect("a good file starts well") {
        assert_eq!((early.data_start, early.end), (header.data_start, header.end));
    }
    header.trailing_bytes(file.len() as u64)?;
    let mut end = 0;
    for entry in &header.entries {
        assert!(entry.offset >= end);
        end = entry.offset + entry.tensor.nbytes;
        assert!(entry.tensor.nbytes == 0 || header.data_start + end <= file.len() as u64);
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Err(error) = check(data) {
        assert!(!error.to_string().contains(char::is_control));
    }
});
