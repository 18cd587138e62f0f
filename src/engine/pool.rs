//! Thread pools that are safe to use from several threads, and after a fork.
//!
//! A call borrows a whole pool, so it never waits behind another caller's long job. Idle pools are
//! kept for reuse, since starting a hundred threads takes longer than hashing a small model.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::quoted;
use crate::{Error, Result};

/// More threads than any machine has cores; a guard against a mistyped count.
pub(super) const MAX_THREADS: usize = 1024;
const MAX_IDLE: usize = 2;
/// How long a thread that has run out of work stays awake. A weight sync sends its next tensor sooner.
pub(super) const LINGER: Duration = Duration::from_micros(300);
/// How long a count of the cores is trusted.
const RECOUNT: Duration = Duration::from_secs(1);

/// `RXHASH_THREADS`, or else the cores that CPU affinity and container limits leave to us.
pub fn default_threads() -> Result<usize> {
    let Some(text) = std::env::var_os("RXHASH_THREADS").filter(|text| !text.is_empty()) else {
        return Ok(cores());
    };
    let text = text.to_string_lossy();
    text.trim().parse().ok().filter(|count| *count > 0).ok_or_else(|| {
        Error::Setting(format!(
            "RXHASH_THREADS: {} is not a thread count. Set it to 1 or more, or unset it.",
            quoted(&text)
        ))
    })
}

/// Reading a container's limits takes far longer than hashing a small tensor, so the count is kept.
fn cores() -> usize {
    static LAST: Mutex<Option<(Origin, Instant, usize)>> = Mutex::new(None);
    let count = || std::thread::available_parallelism().map_or(1, usize::from);
    let (Ok(mut last), origin) = (LAST.try_lock(), Origin::current()) else { return count() };
    match &*last {
        Some((same, when, cores)) if *same == origin && when.elapsed() < RECOUNT => *cores,
        _ => last.insert((origin, Instant::now(), count())).2,
    }
}

/// Keeps a thread looking for work for a moment, since waking it takes as long as hashing several leaves.
fn linger() {
    let since = Instant::now();
    while since.elapsed() < LINGER && rayon::yield_now() != Some(rayon::Yield::Executed) {
        std::thread::yield_now();
    }
}

/// What a pool's threads inherited from the thread that made them.
#[derive(PartialEq)]
struct Origin {
    process: u32,
    #[cfg(target_os = "linux")]
    affinity: Option<rustix::thread::CpuSet>,
}

impl Origin {
    fn current() -> Self {
        Self {
            process: std::process::id(),
            #[cfg(target_os = "linux")]
            affinity: rustix::thread::sched_getaffinity(None).ok(),
        }
    }
}

// Only ever taken with `try_lock`: in a forked child, a thread that no longer exists may hold it.
static IDLE: Mutex<Vec<(Origin, ThreadPool)>> = Mutex::new(Vec::new());

/// Runs `job` with a pool of at least `threads`, or with none if the system won't start threads.
pub(super) fn with_pool<T>(threads: usize, job: impl FnOnce(Option<&ThreadPool>) -> T) -> T {
    let origin = Origin::current();
    let reused = IDLE.try_lock().ok().and_then(|mut idle| {
        // A parent's threads don't exist in its child, so its pools can't even be shut down.
        idle.extract_if(.., |(made, _)| made.process != origin.process).for_each(std::mem::forget);
        let fits =
            |(made, pool): &(Origin, ThreadPool)| *made == origin && pool.current_num_threads() >= threads;
        idle.iter().position(fits).map(|at| idle.remove(at).1)
    });
    let build = || {
        let builder = ThreadPoolBuilder::new().num_threads(threads);
        builder.thread_name(|index| format!("rxhash-{index}")).build().ok()
    };
    let pool = reused.or_else(build);
    let result = job(pool.as_ref());
    if let Some(pool) = &pool {
        pool.spawn_broadcast(move |thread| {
            if thread.index() < threads {
                linger();
            }
        });
    }
    if let (Some(pool), Ok(mut idle)) = (pool, IDLE.try_lock()) {
        if idle.len() == MAX_IDLE {
            idle.remove(0);
        }
        idle.push((origin, pool));
    }
    result
}
