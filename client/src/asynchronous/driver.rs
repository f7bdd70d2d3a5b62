//! The task that polls the client, and passes what happens to the futures that wait for it.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use foldhash::HashMap;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::{Notify, mpsc, oneshot};

use super::FeedItem;
use crate::{
    CommandId, DeliveryTag, DemandChange, DemandId, Error, FeedId, FeedNotice, Incoming,
    OwnedMessage, PollingClient, SubscriptionId,
};

pub(super) struct Shared {
    state: Mutex<State>,
    /// Wakes the task.
    has_work: Notify,
    /// Wakes the calls that have found the client full.
    has_polled: Notify,
}

pub(super) struct State {
    pub(super) client: PollingClient,
    pub(super) routes: Routes,
    pub(super) is_dropped: bool,
    is_closed: bool,
}

/// Who waits for what.
#[derive(Default)]
pub(super) struct Routes {
    /// By rising numbers.
    pub(super) publishes: VecDeque<(u64, oneshot::Sender<Result<(), Error>>)>,
    pub(super) commands: HashMap<CommandId, oneshot::Sender<Result<Answered, Error>>>,
    pub(super) feeds: HashMap<FeedId, mpsc::UnboundedSender<Result<FeedItem, Error>>>,
    pub(super) subscriptions:
        HashMap<SubscriptionId, mpsc::UnboundedSender<Result<SubscriptionItem, Error>>>,
    pub(super) wills: HashMap<CommandId, mpsc::UnboundedSender<Result<(), Error>>>,
    pub(super) demands: HashMap<DemandId, mpsc::UnboundedSender<Result<DemandChange, Error>>>,
    /// The size of the events in those queues. It is bounded, since the broker gets that much less credit.
    pub(super) queued_bytes: usize,
    pub(super) connection_error: Option<Error>,
}

pub(super) struct Answered {
    pub(super) reply: Option<OwnedMessage>,
    pub(super) count: Option<u64>,
}

/// A delivery, or `None` when the subscription has been stored.
pub(super) type SubscriptionItem = Option<(DeliveryTag, OwnedMessage)>;

impl Shared {
    pub(super) fn new(client: PollingClient) -> Arc<Self> {
        let state =
            State { client, routes: Routes::default(), is_dropped: false, is_closed: false };
        Arc::new(Self { state: state.into(), has_work: Notify::new(), has_polled: Notify::new() })
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state, and has the task act on that.
    pub(super) fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.lock());
        self.has_work.notify_one();
        result
    }

    /// Calls `start` again and again, until the client is not full.
    pub(super) async fn with_room<T>(
        &self,
        start: impl Fn(&mut State) -> Result<T, Error>,
    ) -> Result<T, Error> {
        loop {
            let polled = self.has_polled.notified();
            match self.with(|state| if state.is_closed { Err(Error::Closed) } else { start(state) })
            {
                Err(Error::Full) => {}
                result => return result,
            }
            polled.await;
        }
    }
}

/// Fails all that waits when the task ends, which it also does with its runtime.
struct CloseOnDrop(Arc<Shared>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.with(|state| (state.is_closed, state.routes) = (true, Routes::default()));
        self.0.has_polled.notify_waiters();
    }
}

pub(super) async fn run(shared: Arc<Shared>) {
    let CloseOnDrop(shared) = &CloseOnDrop(shared);
    let mut watched: Option<UnixStream> = None;
    loop {
        let (idle_time, until_writable, has_news) = {
            let State { client, routes, is_dropped, .. } = &mut *shared.lock();
            let mut has_news = false;
            client.set_held_bytes(routes.queued_bytes);
            client.poll(|_, incoming| {
                watched.take_if(|_| matches!(incoming, Incoming::Disconnected(_)));
                routes.pass_on(incoming);
                has_news = true;
            });
            // Events that were published before the drop still get their chance.
            if *is_dropped
                && (!client.is_connected()
                    || (client.unanswered().is_empty() && !client.has_unsent()))
            {
                return;
            }
            let wait = client.prepare_to_wait();
            if watched.is_none() {
                watched = wait.socket.and_then(watch);
            }
            // Without a second handle, there is nothing for it but to look often.
            let idle_time_max = if watched.is_none() && wait.socket.is_some() {
                Duration::from_millis(1)
            } else {
                Duration::MAX
            };
            (wait.timeout.min(idle_time_max), wait.until_writable, has_news)
        };
        if has_news {
            shared.has_polled.notify_waiters();
        }
        if idle_time.is_zero() {
            tokio::task::yield_now().await;
            continue;
        }
        tokio::select! {
            () = shared.has_work.notified() => {}
            () = tokio::time::sleep(idle_time) => {}
            () = ready(watched.as_ref(), until_writable) => {}
        }
    }
}

/// Makes a second handle of the client's socket. It is used only to learn when that is ready, so its type
/// serves for TCP too.
fn watch(socket: BorrowedFd<'_>) -> Option<UnixStream> {
    UnixStream::from_std(socket.try_clone_to_owned().ok()?.into()).ok()
}

/// Waits until the socket has become ready, and then forgets that it has, since a poll follows.
async fn ready(socket: Option<&UnixStream>, until_writable: bool) {
    let Some(socket) = socket else { return std::future::pending().await };
    let interest =
        if until_writable { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
    _ = socket.ready(interest).await;
    for interest in [Interest::READABLE, Interest::WRITABLE] {
        _ = socket.try_io(interest, || Err::<(), _>(std::io::ErrorKind::WouldBlock.into()));
    }
}

impl Routes {
    /// What nobody waits for any more is dropped.
    fn pass_on(&mut self, incoming: Incoming<'_>) {
        match incoming {
            Incoming::Event(id, kind, message) => {
                let (message, Some(feed)) = (message.to_owned(), self.feeds.get(&id)) else {
                    return;
                };
                self.queued_bytes += message.memory_bytes();
                _ = feed.send(Ok(FeedItem::Event(kind, message)));
            }
            Incoming::Feed(id, FeedNotice::Ended(error)) => {
                _ = self.feeds.remove(&id).and_then(|it| it.send(Err(error)).ok())
            }
            Incoming::Feed(id, notice) => {
                _ = self.feeds.get(&id).and_then(|it| it.send(Ok(FeedItem::Notice(notice))).ok())
            }
            Incoming::Delivery(id, tag, message) => {
                let (message, Some(subscription)) =
                    (message.to_owned(), self.subscriptions.get(&id))
                else {
                    return;
                };
                self.queued_bytes += message.memory_bytes();
                _ = subscription.send(Ok(Some((tag, message))));
            }
            Incoming::Subscribed(id, Ok(())) => {
                _ = self.subscriptions.get(&id).and_then(|it| it.send(Ok(None)).ok())
            }
            Incoming::Subscribed(id, Err(error)) => {
                _ = self.subscriptions.remove(&id).and_then(|it| it.send(Err(error)).ok())
            }
            Incoming::Published(numbers, result) => {
                while let Some((_, done)) =
                    self.publishes.pop_front_if(|(number, _)| *number < numbers.end)
                {
                    _ = done.send(result.clone());
                }
            }
            Incoming::Demand(id, Ok(change)) => {
                _ = self.demands.get(&id).map(|it| it.send(Ok(change)))
            }
            Incoming::Demand(id, Err(error)) => {
                _ = self.demands.remove(&id).map(|it| it.send(Err(error)))
            }
            Incoming::Answer(id, result) if self.wills.contains_key(&id) => {
                _ = self.wills[&id].send(result.map(drop))
            }
            Incoming::Answer(id, result) => {
                let result = result.map(|it| Answered {
                    reply: it.reply.map(|reply| reply.to_owned()),
                    count: it.count,
                });
                _ = self.commands.remove(&id).and_then(|done| done.send(result).ok());
            }
            Incoming::Connected => self.connection_error = None,
            Incoming::Disconnected(error) => self.connection_error = Some(error),
        }
    }
}
