//! The client's core, which has no socket, thread or clock.
//!
//! A [`Session`] outlives its connections. It is told when one begins and ends, and is given what that
//! receives. Each connection starts with all that is still wanted: the feeds from their cursors, the
//! subscriptions, wills and demands, and the events that have had no answer.

mod commands;
mod feeds;
mod messages;
mod publisher;
mod sender;
mod standing;
mod states;
mod upgrade;

use std::ops::{Deref, DerefMut};

use millrace_protocol::native::{Decoder, EventKind, Frame, Head, VERSION};

use self::messages::on_message;
pub use self::sender::Sender;
use self::states::Parts;
use crate::{DeliveryTag, Error, FeedId, Incoming, SubscriptionId};

/// How much the broker may send ahead of what the program has handled.
const WINDOW_BYTES: i64 = 4 << 20;

/// A client without I/O, for a program that has sockets of its own. It derefs to its [`Sender`].
///
/// Each method that takes a `handler` calls it for what has happened, and lends it the sender.
pub struct Session {
    sender: Sender,
    stage: Stage,
    decoder: Decoder,
    /// The head of the last delivery.
    delivery_head: Head,
    whole_state: Parts,
    /// The start of a frame that has not arrived whole.
    incomplete: Vec<u8>,
    /// How much more the broker may send, as it reckons.
    credit: i64,
    held_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Disconnected,
    /// It waits for the response to its HTTP request.
    Upgrading,
    /// It reads frames.
    Upgraded,
}

impl Default for Session {
    fn default() -> Self {
        let (sender, decoder, delivery_head, incomplete, credit, held_bytes) = Default::default();
        Self {
            sender,
            stage: Stage::Disconnected,
            decoder,
            delivery_head,
            whole_state: Parts::default(),
            incomplete,
            credit,
            held_bytes,
        }
    }
}

impl Deref for Session {
    type Target = Sender;

    fn deref(&self) -> &Sender {
        &self.sender
    }
}

impl DerefMut for Session {
    fn deref_mut(&mut self) -> &mut Sender {
        &mut self.sender
    }
}

impl Session {
    /// Begins a connection with a request for `path`, which is `/native` after any context path.
    /// `headers` are whole lines, and include `Host`.
    pub fn on_connected(&mut self, path: &str, headers: &str) {
        debug_assert!(self.stage == Stage::Disconnected);
        upgrade::write_request(path, headers, &mut self.sender.output);
        self.stage = Stage::Upgrading;
    }

    /// Ends the connection, or a try to make one.
    pub fn on_disconnected(
        &mut self,
        cause: Error,
        mut handler: impl FnMut(&mut Sender, Incoming<'_>),
    ) {
        self.stage = Stage::Disconnected;
        self.decoder.forget();
        self.delivery_head = Head::default();
        self.incomplete.clear();
        let sender = &mut self.sender;
        for incoming in sender.on_disconnected(&cause) {
            handler(sender, incoming);
        }
        handler(sender, Incoming::Disconnected(cause));
    }

    /// Reports the events as unknown that were sent and have had no answer, so that the next connection
    /// does not resend them. Call it between connections, once the broker may have
    /// [forgotten](millrace_protocol::native::PUBLISHER_IDLE_MS) their numbers.
    pub fn give_up_resending(&mut self, mut handler: impl FnMut(&mut Sender, Incoming<'_>)) {
        if let Some(incoming) =
            self.sender.publisher.give_up("the broker has been away for too long")
        {
            handler(&mut self.sender, incoming);
        }
    }

    /// Says how much the program has put aside unhandled, so that the broker sends that much less.
    pub fn set_held_bytes(&mut self, bytes: usize) {
        self.held_bytes = bytes;
    }

    /// What there is to send. This ends the present batch of events and of acks.
    #[inline]
    pub fn output(&mut self) -> &[u8] {
        if self.sender.is_connected() {
            self.sender.flush();
            let bytes = WINDOW_BYTES.saturating_sub_unsigned(self.held_bytes as u64) - self.credit;
            if bytes >= WINDOW_BYTES / 4 {
                self.credit += bytes;
                Frame::Credit { bytes: bytes.cast_unsigned() }.write(&mut self.sender.output);
            }
        }
        &self.sender.output
    }

    /// Drops the first bytes of [`Self::output`], which have been sent.
    #[inline]
    pub fn on_sent(&mut self, bytes: usize) {
        self.sender.output.drain(..bytes);
    }

    /// Handles what the connection has received. After an error, the connection must be closed.
    pub fn receive(
        &mut self,
        mut input: &[u8],
        mut handler: impl FnMut(&mut Sender, Incoming<'_>),
    ) -> Result<(), Error> {
        let mut kept = std::mem::take(&mut self.incomplete);
        let result = if kept.is_empty() {
            self.read(&mut input, &mut handler).map(|()| kept.extend_from_slice(input))
        } else {
            kept.extend_from_slice(input);
            let mut rest = &kept[..];
            let used = self.read(&mut rest, &mut handler).map(|()| kept.len() - rest.len());
            used.map(|used| drop(kept.drain(..used)))
        };
        self.incomplete = kept;
        result
    }

    fn read(
        &mut self,
        input: &mut &[u8],
        handler: &mut impl FnMut(&mut Sender, Incoming<'_>),
    ) -> Result<(), Error> {
        if self.stage == Stage::Upgrading && upgrade::read_response(input)? {
            (self.stage, self.credit) = (Stage::Upgraded, 0);
            let hello =
                Frame::Hello { version: VERSION, publisher: self.sender.publisher.id(), credit: 0 };
            hello.write(&mut self.sender.output);
        }
        while self.stage == Stage::Upgraded {
            let before = input.len();
            let Some(frame) = Frame::read(input, u32::MAX as usize).map_err(Error::unreadable)?
            else {
                break;
            };
            if matches!(frame, Frame::Events { .. } | Frame::Deliveries { .. }) {
                self.credit -= (before - input.len()) as i64;
            }
            self.on_frame(frame, handler)?;
        }
        Ok(())
    }

    fn on_frame(
        &mut self,
        frame: Frame<'_>,
        handler: &mut impl FnMut(&mut Sender, Incoming<'_>),
    ) -> Result<(), Error> {
        let Self { sender, decoder, .. } = self;
        match frame {
            Frame::Events { feed, kind, events, .. } => {
                self.on_events(FeedId(feed), kind, events, handler)?
            }
            Frame::Deliveries { subscribe, first, events } => {
                self.on_deliveries(SubscriptionId(subscribe), first, events, handler)?
            }
            Frame::Accepted { end } => {
                while let Some(outcome) = sender.publisher.pop_outcome(end) {
                    handler(sender, outcome);
                }
            }
            Frame::Refused { first, count, failure } => {
                sender.publisher.on_refused(first..first.saturating_add(count), failure.into())
            }
            Frame::DefineText { slot, text } => decoder.define_text(slot, text)?,
            Frame::DefineAttributes { slot, attributes } => {
                decoder.define_attributes(slot, attributes)?
            }
            Frame::Forget => decoder.forget(),
            Frame::Message { json, event } => on_message(sender, json, event, handler)?,
            Frame::Welcome(welcome) if !sender.is_connected() => {
                for incoming in sender.on_welcome(welcome).into_iter().chain([Incoming::Connected])
                {
                    handler(sender, incoming);
                }
            }
            Frame::Error(failure) => return Err(failure.into()),
            Frame::Ping => Frame::Pong.write(&mut sender.output),
            Frame::Pong => std::mem::take(&mut sender.unreported)
                .into_iter()
                .for_each(|it| handler(sender, it)),
            Frame::Optional { .. } => {}
            _ => return Err(Error::unreadable("a frame that a broker does not send")),
        }
        Ok(())
    }

    fn on_events(
        &mut self,
        id: FeedId,
        kind: EventKind,
        mut events: &[u8],
        handler: &mut impl FnMut(&mut Sender, Incoming<'_>),
    ) -> Result<(), Error> {
        // The handler may cancel the feed, so it is looked up for each event.
        while let Some(feed) = self.sender.feeds.get_mut(&id).filter(|_| !events.is_empty()) {
            let mut event = self.decoder.decode(&mut events, &mut feed.head)?;
            // The broker's next delta builds on this event, also if the program has had it before.
            if let Some(states) = &mut feed.states {
                states.apply(&mut event, &mut self.whole_state)?;
            }
            if feed.on_event(&event) {
                handler(&mut self.sender, Incoming::Event(id, kind, (&event).into()));
            }
        }
        Ok(())
    }

    fn on_deliveries(
        &mut self,
        id: SubscriptionId,
        mut number: u64,
        mut events: &[u8],
        handler: &mut impl FnMut(&mut Sender, Incoming<'_>),
    ) -> Result<(), Error> {
        let Self { sender, decoder, delivery_head, .. } = self;
        while !events.is_empty() {
            let event = decoder.decode(&mut events, delivery_head)?;
            if sender.subscriptions.contains_key(&id) {
                let tag = DeliveryTag { connection: sender.connection, number };
                handler(sender, Incoming::Delivery(id, tag, (&event).into()));
            }
            number = number.wrapping_add(1);
        }
        Ok(())
    }
}
