//! All that a program can ask of the broker.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use millrace_protocol::native::{AttributeListBuf, Frame, Ranges, Welcome, WholeEvent};

use super::commands::Command;
use super::feeds::Feed;
use super::publisher::Publisher;
use crate::{
    CommandId, DeliveryTag, Error, Event, FeedId, FeedOptions, Incoming, Nack, SubscribeOptions,
    SubscriptionId,
};

/// The most commands that may wait for their answers, and the most bytes that may wait to be sent.
const COMMANDS_MAX: usize = 10_000;
const UNSENT_BYTES_MAX: usize = 16 << 20;
/// The most acks in one frame, which is well below what the broker takes.
const ACKS_MAX: usize = 16_384;

/// Publishes, opens feeds and subscriptions, and settles deliveries. No call blocks, and all work
/// without a connection too: what they ask for is sent on the next one.
#[derive(Default)]
pub struct Sender {
    pub(super) output: Vec<u8>,
    pub(super) publisher: Publisher,
    pub(super) feeds: HashMap<FeedId, Feed>,
    pub(super) subscriptions: HashMap<SubscriptionId, SubscribeOptions>,
    /// The commands that wait for their answers.
    pub(super) commands: HashSet<CommandId>,
    /// Counts the connections that have ended.
    pub(super) connection: u32,
    pub(super) is_token_expiring: bool,
    is_connected: bool,
    /// The commands that were given without a connection.
    held_output: Vec<u8>,
    last_id: i64,
    acks: Vec<Range<u64>>,
    ack_count: usize,
    scratch: Scratch,
}

#[derive(Default)]
struct Scratch {
    bytes: Vec<u8>,
    id: String,
    attributes: AttributeListBuf,
}

impl Sender {
    /// Whether a broker has welcomed the client, and the connection still stands.
    #[inline]
    pub fn is_connected(&self) -> bool {
        self.is_connected
    }

    /// Adds an event to the present batch, and returns its number. Its outcome comes as
    /// [`Incoming::Published`]. If the connection breaks, it is resent, and is not stored twice.
    #[inline]
    pub fn publish(&mut self, topic: &str, event: Event<'_>) -> Result<u64, Error> {
        self.publisher.publish(topic, &[event], false).map(|numbers| numbers.start)
    }

    /// Publishes up to 512 events, of which the broker stores all or none.
    pub fn publish_atomic(
        &mut self,
        topic: &str,
        events: &[Event<'_>],
    ) -> Result<Range<u64>, Error> {
        self.publisher.publish(topic, events, true)
    }

    /// The numbers of the published events that have no outcome yet.
    #[inline]
    pub fn unanswered(&self) -> Range<u64> {
        self.publisher.unanswered()
    }

    /// Publishes a CloudEvent that is given as JSON text, which the broker keeps as it is. The answer
    /// has its offset and cursor. It is never resent.
    pub fn publish_json(&mut self, topic: &str, event: &str) -> Result<CommandId, Error> {
        let event = serde_json::from_str(event)
            .map_err(|it| Error::Invalid(format!("the event is not JSON: {it}")))?;
        self.command(&Command::Publish { topic, event }, None)
    }

    /// Publishes an event that expects a reply, which comes in the answer.
    pub fn request(
        &mut self,
        topic: &str,
        event: Event<'_>,
        timeout: Duration,
    ) -> Result<CommandId, Error> {
        self.command(&Command::Request { topic, timeout_ms: millis(timeout) }, Some(event))
    }

    /// Replies to the request with this [`correlation_id`](crate::Message::correlation_id).
    pub fn reply(&mut self, correlation_id: &str, event: Event<'_>) -> Result<CommandId, Error> {
        self.command(&Command::Reply { correlation_id }, Some(event))
    }

    /// Opens a feed, which resumes by itself on each new connection.
    pub fn feed(&mut self, options: FeedOptions) -> FeedId {
        let id = self.next_id();
        self.send_if_connected(Some(id), &Command::Feed(&options));
        self.feeds.insert(FeedId(id), Feed::new(options));
        FeedId(id)
    }

    /// Closes a feed. Nothing more is reported of it.
    pub fn cancel(&mut self, feed: FeedId) {
        if self.feeds.remove(&feed).is_some() {
            self.send_if_connected(None, &Command::Cancel { feed: feed.0 });
        }
    }

    /// Creates a subscription, or takes it up again, and asks for its deliveries.
    pub fn subscribe(&mut self, options: SubscribeOptions) -> Result<SubscriptionId, Error> {
        if self.subscriptions.values().any(|it| it.client_id == options.client_id) {
            return Err(Error::Invalid(format!(
                "the client has a subscription as {:?} already",
                options.client_id
            )));
        }
        let id = self.next_id();
        self.send_if_connected(Some(id), &Command::Subscribe(&options));
        self.subscriptions.insert(SubscriptionId(id), options);
        Ok(SubscriptionId(id))
    }

    /// Stops a subscription's deliveries. The broker keeps it, and its events wait.
    pub fn detach(&mut self, subscription: SubscriptionId) {
        if self.subscriptions.remove(&subscription).is_some() {
            self.send_if_connected(None, &Command::Cancel { feed: subscription.0 });
        }
    }

    /// Removes a subscription from the broker.
    pub fn unsubscribe(&mut self, subscription: SubscriptionId) -> Result<CommandId, Error> {
        let unknown = || Error::Invalid("the subscription has ended".into());
        let SubscribeOptions { client_id, topic, .. } =
            &self.subscriptions.get(&subscription).ok_or_else(unknown)?.clone();
        let id = self.command(&Command::Unsubscribe { client_id, topic }, None)?;
        self.detach(subscription);
        Ok(id)
    }

    /// Settles a delivery. Acks are gathered into ranges. Returns false if the delivery came on an
    /// earlier connection, and so will come again.
    #[inline]
    pub fn ack(&mut self, DeliveryTag { connection, number }: DeliveryTag) -> bool {
        if connection != self.connection {
            return false;
        }
        if self.ack_count == ACKS_MAX {
            self.write_acks(0);
        }
        match self.acks.last_mut() {
            Some(last) if last.end == number => last.end += 1,
            _ => self.acks.push(number..number + 1),
        }
        self.ack_count += 1;
        true
    }

    /// Sends the acks that have been gathered, and asks how many deliveries they have settled.
    pub fn confirm_acks(&mut self) -> Result<CommandId, Error> {
        let id = self.begin_command_on(self.connection)?;
        self.write_acks(id.0);
        Ok(id)
    }

    /// Settles one delivery by itself. The answer has a count of zero if it was too late for that.
    pub fn ack_and_confirm(&mut self, tag: DeliveryTag) -> Result<CommandId, Error> {
        let id = self.begin_command_on(tag.connection)?;
        let ranges =
            Ranges::new(std::iter::once(tag.number..tag.number + 1), &mut self.scratch.bytes);
        Frame::Ack { id: id.0, ranges }.write(&mut self.output);
        Ok(id)
    }

    /// Hands a delivery back.
    pub fn nack(&mut self, tag: DeliveryTag, nack: Nack) -> Result<CommandId, Error> {
        let id = self.begin_command_on(tag.connection)?;
        let (delay_ms, requeue) =
            if let Nack::Retry(delay) = nack { (millis(delay), true) } else { (0, false) };
        Frame::Nack { id: id.0, number: tag.number, delay_ms, requeue }.write(&mut self.output);
        Ok(id)
    }

    /// Asks for more time for a delivery, from now. The default is the subscription's ack timeout.
    pub fn extend(
        &mut self,
        tag: DeliveryTag,
        timeout: Option<Duration>,
    ) -> Result<CommandId, Error> {
        let (id, timeout_ms) =
            (self.begin_command_on(tag.connection)?, timeout.map_or(0, |it| millis(it).max(1)));
        Frame::Extend { id: id.0, number: tag.number, timeout_ms }.write(&mut self.output);
        Ok(id)
    }

    /// Logs the connection in again, with a new token of the same user.
    pub fn authenticate(&mut self, token: &str) -> Result<CommandId, Error> {
        self.command(&Command::Auth { token }, None)
    }

    /// Whether the broker has warned that the token is about to expire, since this was last called.
    pub fn take_token_warning(&mut self) -> bool {
        std::mem::take(&mut self.is_token_expiring)
    }

    /// Asks the broker for a sign of life.
    pub fn ping(&mut self) {
        if self.is_connected {
            Frame::Ping.write(&mut self.output);
        }
    }

    fn next_id(&mut self) -> i64 {
        self.last_id += 1;
        self.last_id
    }

    fn begin_command(&mut self) -> Result<CommandId, Error> {
        if self.commands.len() >= COMMANDS_MAX
            || self.output.len() + self.held_output.len() >= UNSENT_BYTES_MAX
        {
            return Err(Error::Full);
        }
        let id = CommandId(self.next_id());
        self.commands.insert(id);
        Ok(id)
    }

    /// Begins a command that means something only on one connection.
    fn begin_command_on(&mut self, connection: u32) -> Result<CommandId, Error> {
        if connection != self.connection || !self.is_connected {
            return Err(Error::Connection(
                "the delivery's connection has ended, so it will come again".into(),
            ));
        }
        self.begin_command()
    }

    fn command(
        &mut self,
        command: &Command<'_>,
        event: Option<Event<'_>>,
    ) -> Result<CommandId, Error> {
        let id = self.begin_command()?;
        if !self.send(Some(id.0), command, event) {
            self.commands.remove(&id);
            return Err(Error::Invalid(format!(
                "a command may have {} bytes",
                self.publisher.frame_bytes_max()
            )));
        }
        Ok(id)
    }

    /// For what each connection is told at its start anyway.
    fn send_if_connected(&mut self, id: Option<i64>, command: &Command<'_>) {
        if self.is_connected {
            self.send(id, command, None);
        }
    }

    /// Returns false if the command is too large to be sent.
    pub(super) fn send(
        &mut self,
        id: Option<i64>,
        command: &Command<'_>,
        event: Option<Event<'_>>,
    ) -> bool {
        if self.is_connected {
            self.flush();
        }
        let Scratch { bytes: json, id: event_id, attributes } = &mut self.scratch;
        json.clear();
        command.write(id, json);
        event.iter().for_each(|event| self.publisher.write_attributes(event, event_id, attributes));
        let event =
            event.map(|event| WholeEvent { attributes: attributes.as_list(), data: event.data });
        let out = if self.is_connected { &mut self.output } else { &mut self.held_output };
        let start = out.len();
        Frame::Message { json: str::from_utf8(json).expect("JSON is UTF-8"), event }.write(out);
        let fits = out.len() - start <= self.publisher.frame_bytes_max();
        out.truncate(if fits { out.len() } else { start });
        fits
    }

    /// Appends the events and acks that have been gathered to the output.
    #[inline]
    pub(super) fn flush(&mut self) {
        self.publisher.write(&mut self.output);
        if !self.acks.is_empty() {
            self.write_acks(0);
        }
    }

    fn write_acks(&mut self, id: i64) {
        let ranges = Ranges::new(self.acks.drain(..), &mut self.scratch.bytes);
        Frame::Ack { id, ranges }.write(&mut self.output);
        self.ack_count = 0;
    }

    /// Asks the new connection for all that is still wanted. Returns what the program must be told.
    pub(super) fn on_welcome(&mut self, welcome: Welcome) -> Vec<Incoming<'static>> {
        let mut news = Vec::from_iter(self.publisher.on_welcome(welcome));
        // The feeds come before the events, so that a program which opens one and then publishes gets
        // its own event. Without a connection, `send` appends to `held_output`.
        let commands = std::mem::take(&mut self.held_output);
        let mut feeds = std::mem::take(&mut self.feeds);
        for (id, feed) in BTreeMap::from_iter(feeds.iter_mut().map(|(id, feed)| (id.0, feed))) {
            let (options, resync) = feed.reopen();
            self.send(Some(id), &Command::Feed(options), None);
            news.extend(resync.map(|resync| Incoming::Feed(FeedId(id), resync)));
        }
        for (id, options) in self.subscriptions.clone() {
            self.send(Some(id.0), &Command::Subscribe(&options), None);
        }
        (self.feeds, self.is_connected) = (feeds, true);
        self.output.append(&mut self.held_output);
        self.flush();
        self.output.extend_from_slice(&commands);
        news
    }

    /// Returns what the program must be told.
    pub(super) fn on_disconnected(&mut self, cause: &Error) -> Vec<Incoming<'static>> {
        self.output.clear();
        if !std::mem::take(&mut self.is_connected) {
            return Vec::new();
        }
        self.acks.clear();
        (self.ack_count, self.connection) = (0, self.connection.wrapping_add(1));
        let unknown = || Err(Error::OutcomeUnknown(cause.to_string()));
        let commands = self.commands.drain().map(|id| Incoming::Answer(id, unknown()));
        let feeds = self
            .feeds
            .iter_mut()
            .filter_map(|(id, feed)| Some(Incoming::Feed(*id, feed.mark_stale()?)));
        self.publisher.on_disconnected().into_iter().chain(commands).chain(feeds).collect()
    }
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
