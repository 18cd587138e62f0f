//! Lets a stream's sender go on while copies of its small tensors are hashed.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};

use super::pool::with_pool;
use super::{Reader, Span};
use crate::Result;

/// One thread copies about as fast as this many hash.
const HELPERS: usize = 4;

// Only ever taken with `try_lock`: in a forked child, a thread that no longer exists may hold it.
static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// Bytes that have been set aside. The memory is used again, since new pages cost more than the copy does.
#[derive(Default)]
pub struct Copies {
    buffer: Vec<u8>,
    used: usize,
}

impl Copies {
    /// Returns the copy's offset.
    pub fn add(&mut self, span: Span) -> Result<usize> {
        if self.buffer.is_empty() {
            self.buffer = SPARE.try_lock().ok().and_then(|mut spare| spare.pop()).unwrap_or_default();
        }
        let start = self.used;
        self.used += (span.size() as usize).next_multiple_of(64);
        if self.buffer.len() < self.used {
            self.buffer.resize(self.used, 0);
        }
        Reader::default().read_into(span, &mut self.buffer[start..][..span.size() as usize])?;
        Ok(start)
    }

    pub fn bytes(&self, start: usize, len: usize) -> &[u8] {
        &self.buffer[start..][..len]
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        if !self.buffer.is_empty()
            && let Ok(mut spare) = SPARE.try_lock()
            && spare.len() < 2 * HELPERS
        {
            spare.push(std::mem::take(&mut self.buffer));
        }
    }
}

/// Leaves `job` to another thread. If those have enough to do, the caller does it, which bounds the backlog.
pub fn behind<T: Send + 'static>(threads: usize, job: impl FnOnce() -> T + Send + 'static) -> Receiver<T> {
    static WAITING: AtomicUsize = AtomicUsize::new(0);
    let (sender, receiver) = mpsc::sync_channel(1);
    let helpers = (threads - 1).min(HELPERS);
    let has_room = WAITING.fetch_add(1, Relaxed) < helpers + 2;
    let job = move || {
        let _ = sender.send(job());
        WAITING.fetch_sub(1, Relaxed);
    };
    if has_room {
        with_pool(helpers, |pool| match pool {
            Some(pool) => pool.spawn(job),
            None => job(),
        });
    } else {
        job();
    }
    receiver
}
