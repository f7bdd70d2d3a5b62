//! Tasks and timers on the client's thread.

use std::pin::pin;
use std::time::{Duration, Instant};

use async_executor::LocalExecutor;
pub(super) use async_executor::Task;
use async_io::Timer;
use futures_util::future::select;

thread_local! {
    static EXECUTOR: LocalExecutor<'static> = const { LocalExecutor::new() };
}

/// Runs the thread's tasks until `main` ends. The others end with the thread.
pub(super) fn run(main: impl Future<Output = ()>) {
    EXECUTOR.with(|executor| async_io::block_on(executor.run(main)));
}

/// The task ends when its handle is dropped, unless that is detached.
pub(super) fn spawn<T: 'static>(future: impl Future<Output = T> + 'static) -> Task<T> {
    EXECUTOR.with(|executor| executor.spawn(future))
}

pub(super) async fn sleep(duration: Duration) {
    Timer::after(duration).await;
}

/// The result of whichever ends first. The other is dropped.
pub(super) async fn race<T>(first: impl Future<Output = T>, second: impl Future<Output = T>) -> T {
    select(pin!(first), pin!(second)).await.factor_first().0
}

/// The result of `future`, if it ends in time.
pub(super) async fn until<T>(deadline: Instant, future: impl Future<Output = T>) -> Option<T> {
    let expiry = async {
        Timer::at(deadline).await;
        None
    };
    race(async { Some(future.await) }, expiry).await
}

/// Pauses that double.
pub(super) struct Backoff {
    next: Duration,
    max: Duration,
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(20);

    pub(super) fn up_to(max: Duration) -> Self {
        Self { next: Self::FIRST, max: max.max(Self::FIRST) }
    }

    pub(super) async fn pause(&mut self) {
        let pause = self.next;
        self.next = self.max.min(pause * 2);
        sleep(pause).await;
    }
}
