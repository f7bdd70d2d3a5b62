//! Feeds and subscriptions for tokio.
//!
//! The broker sends a client only so much more than the program has taken. A feed or subscription that
//! is kept and not read therefore holds up the others of its client, though not its publishes.

use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use super::Client;
use super::driver::SubscriptionItem;
use crate::{
    DeliveryTag, Error, EventKind, FeedId, FeedNotice, FeedOptions, FeedUpdate, Message, Nack,
    OwnedMessage, SubscribeOptions, SubscriptionId,
};

/// The size of the events that the program has taken, which is passed on in steps.
struct Taken {
    client: Client,
    bytes: usize,
}

impl Taken {
    const STEP_BYTES: usize = 64 << 10;

    fn add(&mut self, message: &OwnedMessage, is_last: bool) {
        self.bytes += message.memory_bytes();
        if is_last || self.bytes >= Self::STEP_BYTES {
            self.report();
        }
    }

    fn report(&mut self) {
        let bytes = std::mem::take(&mut self.bytes);
        self.client.shared().with(|state| {
            state.routes.queued_bytes = state.routes.queued_bytes.saturating_sub(bytes)
        });
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        self.report();
    }
}

/// The events of a topic or a pattern, with no gap and no repeat unless a notice says so.
pub struct Feed {
    id: FeedId,
    items: mpsc::UnboundedReceiver<Result<FeedItem, Error>>,
    taken: Taken,
}

/// What a feed brings.
#[derive(Debug)]
pub enum FeedItem {
    /// An event, and why it is sent.
    Event(EventKind, OwnedMessage),
    /// News about the feed. [`FeedNotice::Ended`] comes as an error instead.
    Notice(FeedNotice),
}

impl Feed {
    pub(super) fn open(client: &Client, options: FeedOptions) -> Self {
        let (sender, items) = mpsc::unbounded_channel();
        let id = client.shared().with(|state| {
            let id = state.client.feed(options);
            state.routes.feeds.insert(id, sender);
            id
        });
        Self { id, items, taken: Taken { client: client.clone(), bytes: 0 } }
    }

    /// Changes the watch list or the interval. The change is sent at once, and the future ends when it is in force.
    /// That is once the feed is live, so go on reading meanwhile.
    pub fn update(&self, update: FeedUpdate) -> impl Future<Output = Result<(), Error>> + use<> {
        let (done, answer) = oneshot::channel();
        let started = self.taken.client.shared().with(|state| {
            state
                .client
                .update(self.id, update)
                .map(|id| _ = state.routes.commands.insert(id, done))
        });
        async move {
            started?;
            answer.await.unwrap_or(Err(Error::Closed)).map(drop)
        }
    }

    /// Waits for the next event or notice. An error ends the feed.
    pub async fn next(&mut self) -> Result<FeedItem, Error> {
        let item = self.items.recv().await.unwrap_or(Err(Error::Closed))?;
        if let FeedItem::Event(_, message) = &item {
            self.taken.add(message, self.items.is_empty());
        }
        Ok(item)
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.taken.client.shared().with(|state| {
            state.client.cancel(self.id);
            state.routes.feeds.remove(&self.id);
        });
        while let Ok(item) = self.items.try_recv() {
            if let Ok(FeedItem::Event(_, message)) = item {
                self.taken.add(&message, false);
            }
        }
    }
}

/// The deliveries of a subscription.
pub struct Subscription {
    id: SubscriptionId,
    items: mpsc::UnboundedReceiver<Result<SubscriptionItem, Error>>,
    taken: Taken,
}

impl Subscription {
    pub(super) async fn open(client: &Client, options: SubscribeOptions) -> Result<Self, Error> {
        let (sender, items) = mpsc::unbounded_channel();
        let id = client.shared().with(|state| {
            state
                .client
                .subscribe(options)
                .inspect(|id| _ = state.routes.subscriptions.insert(*id, sender))
        })?;
        let mut subscription =
            Self { id, items, taken: Taken { client: client.clone(), bytes: 0 } };
        subscription.items.recv().await.unwrap_or(Err(Error::Closed))?;
        Ok(subscription)
    }

    /// Waits for the next delivery. An error ends the deliveries.
    pub async fn next(&mut self) -> Result<Delivery, Error> {
        loop {
            if let Some((tag, message)) = self.items.recv().await.unwrap_or(Err(Error::Closed))? {
                self.taken.add(&message, self.items.is_empty());
                return Ok(Delivery { client: self.taken.client.clone(), tag, message });
            }
        }
    }

    /// Removes the subscription from the broker.
    pub async fn unsubscribe(self) -> Result<(), Error> {
        self.taken.client.command(|sender| sender.unsubscribe(self.id)).await.map(drop)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.taken.client.shared().with(|state| {
            state.client.detach(self.id);
            state.routes.subscriptions.remove(&self.id);
        });
        while let Ok(item) = self.items.try_recv() {
            if let Ok(Some((_, message))) = item {
                self.taken.add(&message, false);
            }
        }
    }
}

/// One attempt to deliver an event. Without an ack, the event comes again.
#[must_use = "a delivery must be acked or nacked"]
pub struct Delivery {
    client: Client,
    tag: DeliveryTag,
    message: OwnedMessage,
}

impl Delivery {
    /// The event.
    pub fn message(&self) -> Message<'_> {
        self.message.view()
    }

    /// Settles the delivery, without waiting. Acks are gathered into ranges.
    pub fn ack(self) {
        self.client.shared().with(|state| state.client.ack(self.tag));
    }

    /// Settles the delivery, and waits for the broker. Returns false if it was too late for that, and
    /// the event has come or will come again.
    pub async fn ack_and_confirm(self) -> Result<bool, Error> {
        let answered = self.client.command(|sender| sender.ack_and_confirm(self.tag)).await?;
        Ok(answered.count == Some(1))
    }

    /// Hands the delivery back.
    pub async fn nack(self, nack: Nack) -> Result<(), Error> {
        self.client.command(|sender| sender.nack(self.tag, nack)).await.map(drop)
    }

    /// Asks for more time, from now. The default is the subscription's ack timeout.
    pub async fn extend(&self, timeout: Option<Duration>) -> Result<(), Error> {
        self.client.command(|sender| sender.extend(self.tag, timeout)).await.map(drop)
    }
}
