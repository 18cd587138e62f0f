//! Runs one loop on many threads, with progress and cancellation.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError, TryRecvError};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::pool::{LINGER, MAX_THREADS, with_pool};
use crate::sha256::Kernel;
use crate::{Error, Result};

/// How often the calling thread reports progress and looks for an interrupt.
const POLL: Duration = Duration::from_millis(40);
/// The least work, in bytes, that is worth waking another thread for.
const SHARE: u64 = 256 << 10;

/// Takes the number of bytes done so far, and returns false to cancel.
pub type Watcher<'a> = &'a mut dyn FnMut(u64) -> bool;

/// The settings and the progress of one call.
pub struct Engine<'a> {
    pub kernel: &'static Kernel,
    pub(super) threads: usize,
    done: AtomicU64,
    watcher: Option<Watcher<'a>>,
    polled: Instant,
}

impl<'a> Engine<'a> {
    pub fn new(kernel: &'static Kernel, threads: usize, watcher: Option<Watcher<'a>>) -> Self {
        let threads = threads.clamp(1, MAX_THREADS);
        Self { kernel, threads, done: AtomicU64::new(0), watcher, polled: Instant::now() }
    }

    /// How many threads a job of this size is worth.
    pub(super) fn threads_for(&self, bytes: u64) -> usize {
        self.threads.min((bytes / SHARE) as usize).max(1)
    }

    /// Runs `work` at once on as many threads as `tasks` and `bytes` can use, the caller's among
    /// them. After each bounded step, `work` calls its argument with the bytes of that step, and
    /// passes on its error.
    pub fn run<F>(&mut self, tasks: usize, bytes: u64, work: F) -> Result<()>
    where
        F: Fn(&mut dyn FnMut(u64) -> Result<()>) -> Result<()> + Sync,
    {
        let helpers = self.threads_for(bytes).min(tasks).saturating_sub(1);
        let (done, stop) = (&self.done, AtomicBool::new(false));
        let failure = Mutex::new(None);
        let fail = |error| {
            failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
            stop.store(true, Relaxed);
        };
        let step = |bytes| {
            done.fetch_add(bytes, Relaxed);
            if stop.load(Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
        };
        let mut poll = || {
            if let Some(watcher) = &mut self.watcher
                && !stop.load(Relaxed)
                && self.polled.elapsed() >= POLL
            {
                if !watcher(done.load(Relaxed)) {
                    fail(Error::Cancelled);
                }
                self.polled = Instant::now();
            }
        };
        let (working, finished) = mpsc::channel::<()>();
        let mut lead = |working| {
            drop(working);
            let mut step_and_poll = |bytes| {
                poll();
                step(bytes)
            };
            work(&mut step_and_poll).unwrap_or_else(fail);
            // The others finish within one batch, which is sooner than a sleeping thread would wake.
            let since = Instant::now();
            while finished.try_recv() == Err(TryRecvError::Empty) && since.elapsed() < LINGER {
                std::thread::yield_now();
            }
            while finished.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                poll();
            }
        };
        if helpers == 0 {
            lead(working);
        } else {
            with_pool(helpers, |pool| match pool {
                None => lead(working),
                Some(pool) => pool.in_place_scope(|scope| {
                    for _ in 0..helpers {
                        let (working, work, mut step) = (working.clone(), &work, step);
                        scope.spawn(move |_| {
                            work(&mut step).unwrap_or_else(fail);
                            drop(working);
                        });
                    }
                    lead(working);
                }),
            });
        }
        failure.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), Err)
    }
}

/// Hands each task, in order, to one thread. Threads share only the counter: a task's lock is
/// taken once, by the thread that drew its number.
pub struct Queue<T> {
    tasks: Vec<Mutex<Option<T>>>,
    next: AtomicUsize,
}

impl<T> Queue<T> {
    pub fn count(&self) -> usize {
        self.tasks.len()
    }

    pub fn pop(&self) -> Option<T> {
        self.tasks.get(self.next.fetch_add(1, Relaxed))?.lock().ok()?.take()
    }
}

impl<T> FromIterator<T> for Queue<T> {
    fn from_iter<I: IntoIterator<Item = T>>(tasks: I) -> Self {
        let tasks = tasks.into_iter().map(|task| Mutex::new(Some(task))).collect();
        Self { tasks, next: AtomicUsize::new(0) }
    }
}
