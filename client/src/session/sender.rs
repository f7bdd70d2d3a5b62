//! All that a program can ask of the broker.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use millrace_protocol::native::{AttributeListBuf, Frame, Ranges, Welcome, WholeEvent};

use super::commands::Command;
use super::feeds::Feed;
use super::publisher::Publisher;
use super::standing::{Standing, StandingCommands, Will};
use crate::{
    CommandId, DeliveryTag, DemandId, Error, Event, FeedId, FeedNotice, FeedOptions, FeedUpdate,
    Incoming, Nack, SubscribeOptions, SubscriptionId, WillOptions,
};

/// The most commands that may wait for their answers, and the most bytes that may wait to be sent.
const COMMANDS_MAX: usize = 10_000;
const UNSENT_BYTES_MAX: usize = 16 << 20;
/// What a watch list leaves for the other options of its feed.
const FEED_OPTIONS_BYTES: usize = 64 << 10;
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
    pub(super) standing: StandingCommands,
    /// What the program is told at the next pong, since a call has no handler to tell.
    pub(super) unreported: Vec<Incoming<'static>>,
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
        if self.is_connected && !self.send(Some(id), &Command::Feed(&options), None) {
            self.unreported.push(Incoming::Feed(FeedId(id), FeedNotice::Ended(self.too_large())));
            self.ping();
        } else {
            self.feeds.insert(FeedId(id), Feed::new(options));
        }
        FeedId(id)
    }

    /// Changes a feed's watch list or its interval. The answer comes when the change is in force, which is
    /// once the feed is live. Until then, each new connection is sent it again.
    pub fn update(&mut self, feed: FeedId, update: FeedUpdate) -> Result<CommandId, Error> {
        let open =
            self.feeds.get(&feed).ok_or_else(|| Error::Invalid("the feed has ended".into()))?;
        if !update.add.is_empty()
            && open.list_bytes_after(&update) + FEED_OPTIONS_BYTES
                > self.publisher.frame_bytes_max()
        {
            return Err(self.too_large());
        }
        self.stand(Standing::Update(feed, update))
    }

    /// Leaves an event that the broker publishes when the connection ends, unless it has been withdrawn. It replaces
    /// an earlier will with the same topic, `source` and `subject`. Each new connection leaves it again, and is
    /// answered again. After an error, the client has given it up.
    pub fn will(
        &mut self,
        topic: &str,
        event: Event<'_>,
        options: WillOptions,
    ) -> Result<CommandId, Error> {
        let mut attributes = AttributeListBuf::default();
        self.publisher.write_attributes(&event, &mut self.scratch.id, &mut attributes);
        let (topic, encoding, data) = (topic.into(), event.data.encoding, event.data.bytes.into());
        self.stand(Standing::Will(Box::new(Will { topic, options, attributes, encoding, data })))
    }

    /// Removes the client's wills for a topic. Wait for the answer before closing the client.
    pub fn withdraw(&mut self, topic: &str) -> Result<CommandId, Error> {
        self.stand(Standing::Withdraw { topic: topic.into() })
    }

    /// Asks which subjects of a topic have readers, now and from now on.
    pub fn demand(&mut self, topic: &str) -> Result<DemandId, Error> {
        if self.standing.demand_for(topic).is_some() {
            return Err(Error::Invalid(format!("the client has a demand for {topic:?} already")));
        }
        self.stand(Standing::Demand { topic: topic.into(), wanted: Default::default() })
            .map(|id| DemandId(id.0))
    }

    /// Ends a demand. Nothing more is reported of it.
    pub fn cancel_demand(&mut self, demand: DemandId) {
        if self.standing.0.remove(&demand.0).is_some() {
            self.send_if_connected(None, &Command::Cancel { feed: demand.0 });
        }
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
            return Err(self.too_large());
        }
        Ok(id)
    }

    fn stand(&mut self, standing: Standing) -> Result<CommandId, Error> {
        if self.standing.0.len() >= COMMANDS_MAX {
            return Err(Error::Full);
        }
        let (id, (command, event)) = (self.next_id(), standing.command());
        if self.is_connected && !self.send_whole(Some(id), &command, event) {
            return Err(self.too_large());
        }
        self.standing.0.insert(id, standing);
        Ok(CommandId(id))
    }

    fn too_large(&self) -> Error {
        Error::Invalid(format!(
            "a command may have {} bytes, also one that opens a feed with its whole watch list",
            self.publisher.frame_bytes_max()
        ))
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
        let Some(event) = event else { return self.send_whole(id, command, None) };
        let mut attributes = std::mem::take(&mut self.scratch.attributes);
        self.publisher.write_attributes(&event, &mut self.scratch.id, &mut attributes);
        let fits = self.send_whole(
            id,
            command,
            Some(WholeEvent { attributes: attributes.as_list(), data: event.data }),
        );
        self.scratch.attributes = attributes;
        fits
    }

    fn send_whole(
        &mut self,
        id: Option<i64>,
        command: &Command<'_>,
        event: Option<WholeEvent<'_>>,
    ) -> bool {
        if self.is_connected {
            self.flush();
        }
        let json = &mut self.scratch.bytes;
        json.clear();
        command.write(id, json);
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
        let feeds = BTreeMap::from_iter(self.feeds.drain().map(|(id, feed)| (id.0, feed)));
        for (id, mut feed) in feeds {
            let (options, mut notice) = feed.reopen();
            if self.send(Some(id), &Command::Feed(options), None) {
                self.feeds.insert(FeedId(id), feed);
            } else {
                notice = Some(FeedNotice::Ended(self.too_large()));
            }
            news.extend(notice.map(|notice| Incoming::Feed(FeedId(id), notice)));
        }
        for (id, standing) in std::mem::take(&mut self.standing.0) {
            let (command, event) = standing.command();
            if self.send_whole(Some(id), &command, event) {
                self.standing.0.insert(id, standing);
            } else {
                news.push(Incoming::Answer(CommandId(id), Err(self.too_large())));
            }
        }
        for (id, options) in self.subscriptions.clone() {
            self.send(Some(id.0), &Command::Subscribe(&options), None);
        }
        self.is_connected = true;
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
        let others = self.unreported.drain(..).chain(self.standing.reset_demands(|_| true));
        self.publisher
            .on_disconnected()
            .into_iter()
            .chain(commands)
            .chain(feeds)
            .chain(others)
            .collect()
    }
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
