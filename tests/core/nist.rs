//! NIST's CAVP vectors, through every kernel that this CPU can run.
//!
//! The files lie beside the checkout and may be absent. Rust's own harness can't skip a test while
//! it runs, so these tests have a harness that can.

mod lanes;

use std::io::ErrorKind;
use std::process::ExitCode;

use lanes::{check_every_lane, in_lane};
use libtest_mimic::{Arguments, Completion, Trial};
use rxhash::scheme::{from_hex, hex};
use rxhash::sha256;

/// The values of one key in the text of a CAVP file.
fn values<'a>(text: &'a str, key: &str) -> Vec<&'a str> {
    text.lines().filter_map(|line| line.strip_prefix(key)?.strip_prefix(" = ")).collect()
}

fn messages(text: &str) {
    let [lengths, messages, digests] = ["Len", "Msg", "MD"].map(|key| values(text, key));
    assert!(lengths.len() >= 64);
    assert_eq!((messages.len(), digests.len()), (lengths.len(), lengths.len()));
    for ((bits, digits), digest) in lengths.iter().zip(messages).zip(digests) {
        let byte = |at: usize| u8::from_str_radix(&digits[2 * at..2 * at + 2], 16).unwrap();
        let message: Vec<_> = (0..bits.parse::<usize>().unwrap() / 8).map(byte).collect();
        check_every_lane(&message, digest);
    }
}

fn monte_carlo(text: &str) {
    let checkpoints = values(text, "MD");
    assert_eq!(checkpoints.len(), 100);
    for gear in sha256::available().flat_map(sha256::Kernel::gears) {
        let mut last = from_hex(values(text, "Seed")[0]).unwrap();
        for expected in &checkpoints {
            let mut three = [last; 3];
            for round in 0..1000 {
                last = in_lane(gear, round % gear.lanes, three.as_flattened());
                three = [three[1], three[2], last];
            }
            assert_eq!(&hex(&last), expected);
        }
    }
}

fn trial(name: &str, file: &str, check: fn(&str)) -> Trial {
    let path = format!("../shared/data/nist/{file}.rsp");
    Trial::ignorable_test(name, move || match std::fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Ok(Completion::ignored_with(format!("there is no {path}")))
        }
        text => {
            check(&text?);
            Ok(Completion::Completed)
        }
    })
}

fn main() -> ExitCode {
    let trials = vec![
        trial("cavp_short_messages", "SHA256ShortMsg", messages),
        trial("cavp_long_messages", "SHA256LongMsg", messages),
        trial("cavp_monte_carlo", "SHA256Monte", monte_carlo),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
