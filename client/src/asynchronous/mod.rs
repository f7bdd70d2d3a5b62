//! The client for tokio: a [`PollingClient`] that a task polls, and that futures share under a lock.

mod driver;
mod publisher;
mod streams;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::sync::oneshot;

use self::driver::{Answered, Shared};
pub use self::publisher::{Demand, Will};
pub use self::streams::{Delivery, Feed, FeedItem, Subscription};
use crate::{
    CommandId, ConnectOptions, Error, Event, FeedOptions, OwnedMessage, PollingClient, Sender,
    SubscribeOptions, WillOptions,
};

/// A client for tokio. Clones share one connection, which closes when they and their feeds,
/// subscriptions and deliveries are all dropped.
#[derive(Clone)]
pub struct Client(Arc<Handle>);

/// Tells the task when the program has no more use for it.
struct Handle(Arc<Shared>);

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.with(|state| state.is_dropped = true);
    }
}

/// The outcome of a publish that is under way. Dropping it does not stop the publish.
#[derive(Debug)]
#[must_use = "a publish may be refused"]
pub struct Pending(oneshot::Receiver<Result<(), Error>>);

impl Future for Pending {
    type Output = Result<(), Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx).map(|outcome| outcome.unwrap_or(Err(Error::Closed)))
    }
}

impl Client {
    /// Connects, trying each server once. From then on, the client reconnects by itself.
    pub async fn connect(options: impl Into<ConnectOptions>) -> Result<Self, Error> {
        let options = options.into();
        let connected = tokio::task::spawn_blocking(|| PollingClient::connect(options)).await;
        let shared = Shared::new(connected.map_err(|_| Error::Closed)??);
        tokio::spawn(driver::run(Arc::clone(&shared)));
        Ok(Self(Arc::new(Handle(shared))))
    }

    fn shared(&self) -> &Shared {
        &self.0.0
    }

    /// Whether the client has a connection at this moment.
    pub fn is_connected(&self) -> bool {
        self.shared().lock().client.is_connected()
    }

    /// Why the client has no connection at this moment.
    pub fn connection_error(&self) -> Option<Error> {
        self.shared().lock().routes.connection_error.clone()
    }

    /// Publishes an event, and waits until it is stored.
    pub async fn publish(&self, topic: &str, event: Event<'_>) -> Result<(), Error> {
        self.send(topic, event).await?.await
    }

    /// Starts to publish an event, and waits only while too many have no outcome yet. Events that are
    /// sent one after another share batches, and keep their order.
    pub async fn send(&self, topic: &str, event: Event<'_>) -> Result<Pending, Error> {
        self.start_publish(|sender| sender.publish(topic, event)).await
    }

    /// Publishes up to 512 events, of which the broker stores all or none.
    pub async fn publish_atomic(&self, topic: &str, events: &[Event<'_>]) -> Result<(), Error> {
        self.start_publish(|sender| sender.publish_atomic(topic, events).map(|it| it.start))
            .await?
            .await
    }

    async fn start_publish(
        &self,
        publish: impl Fn(&mut Sender) -> Result<u64, Error>,
    ) -> Result<Pending, Error> {
        self.shared()
            .with_room(|state| {
                let (number, (done, pending)) = (publish(&mut state.client)?, oneshot::channel());
                state.routes.publishes.push_back((number, done));
                Ok(Pending(pending))
            })
            .await
    }

    /// Publishes an event, and waits for the reply to it.
    pub async fn request(
        &self,
        topic: &str,
        event: Event<'_>,
        timeout: Duration,
    ) -> Result<OwnedMessage, Error> {
        let answered = self.command(|sender| sender.request(topic, event, timeout)).await?;
        answered.reply.ok_or_else(|| Error::unreadable("an answer without its reply"))
    }

    /// Replies to the request with this [`correlation_id`](crate::Message::correlation_id).
    pub async fn reply(&self, correlation_id: &str, event: Event<'_>) -> Result<(), Error> {
        self.command(|sender| sender.reply(correlation_id, event)).await.map(drop)
    }

    /// Opens a feed, which resumes by itself on each new connection. Dropping it closes it.
    pub fn feed(&self, options: FeedOptions) -> Feed {
        Feed::open(self, options)
    }

    /// Leaves an event that the broker publishes when the connection ends, unless it has been withdrawn. Each new
    /// connection leaves it again.
    pub async fn will(
        &self,
        topic: &str,
        event: Event<'_>,
        options: WillOptions,
    ) -> Result<Will, Error> {
        Will::leave(self, topic, event, options).await
    }

    /// Removes the client's wills for a topic.
    pub async fn withdraw(&self, topic: &str) -> Result<(), Error> {
        self.command(|sender| sender.withdraw(topic)).await.map(drop)
    }

    /// Asks which subjects of a topic have readers, now and from now on.
    pub fn demand(&self, topic: &str) -> Result<Demand, Error> {
        Demand::open(self, topic)
    }

    /// Creates a subscription, or takes it up again. Dropping it stops the deliveries, and leaves the
    /// subscription on the broker.
    pub async fn subscribe(&self, options: SubscribeOptions) -> Result<Subscription, Error> {
        Subscription::open(self, options).await
    }

    async fn command(
        &self,
        start: impl Fn(&mut Sender) -> Result<CommandId, Error>,
    ) -> Result<Answered, Error> {
        let started = self.shared().with_room(|state| {
            let (id, (done, answer)) = (start(&mut state.client)?, oneshot::channel());
            state.routes.commands.insert(id, done);
            Ok(answer)
        });
        started.await?.await.unwrap_or(Err(Error::Closed))
    }
}
