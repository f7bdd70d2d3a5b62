//! Tasks and timers on the client's thread, which runs a tokio `LocalSet`.
//!
//! A task from [`spawn`] is cancelled when its handle is dropped. Any other runs to its end, or until
//! the thread stops.

use std::time::{Duration, Instant};
use std::{io, panic, thread};

use futures_util::FutureExt;
use tokio::runtime::Builder;
use tokio::task::{AbortHandle, LocalSet, spawn_local};
use tokio::time::{sleep, timeout_at};

/// Starts a thread that runs `main`. When `main` returns, the thread drops its other tasks and ends.
pub(super) fn start_thread(main: impl AsyncFnOnce() + Send + 'static) -> io::Result<()> {
    let runtime = Builder::new_current_thread().enable_all().thread_name("rocketmq-dns").build()?;
    thread::Builder::new().name("rocketmq".into()).spawn(move || {
        LocalSet::new().block_on(&runtime, main());
        // Dropping the runtime would wait for a DNS lookup that hangs.
        runtime.shutdown_background();
    })?;
    Ok(())
}

/// Cancels its task when it is dropped.
#[must_use]
pub(super) struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub(super) fn spawn(future: impl Future<Output = ()> + 'static) -> Task {
    Task(spawn_local(future).abort_handle())
}

/// Starts a task and returns its result. The task keeps running if the result is dropped.
pub(super) fn spawn_detached<T: 'static>(
    future: impl Future<Output = T> + 'static,
) -> impl Future<Output = T> + Unpin {
    spawn_local(future)
        .map(|result| result.unwrap_or_else(|error| panic::resume_unwind(error.into_panic())))
}

/// Returns the result of `future`, or `None` if the deadline passes first.
pub(super) async fn until<T>(deadline: Instant, future: impl Future<Output = T>) -> Option<T> {
    timeout_at(deadline.into(), future).await.ok()
}

/// Exponential backoff between retries.
pub(super) struct Backoff {
    next: Duration,
    max: Duration,
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(20);

    pub(super) fn up_to(max: Duration) -> Self {
        Self { next: Self::FIRST, max: max.max(Self::FIRST) }
    }

    pub(super) async fn wait(&mut self) {
        let delay = self.next;
        self.next = self.max.min(delay * 2);
        sleep(delay).await;
    }
}
