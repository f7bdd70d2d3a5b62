//! A receiver of a multicast line: a [`Sequencer`] on sockets, with a snapshot over TCP.

mod gaps;
mod sequencer;
mod sockets;

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::ops::Range;
use std::time::{Duration, Instant};

use millrace_protocol::Data;
use millrace_protocol::mold::{PACKET_BYTES_MAX, Payload, Session};
use millrace_protocol::native::{AttributeList, Cursor, WholeEvent};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub use self::sequencer::{Sequenced, Sequencer};
use crate::{ConnectOptions, Error, FeedNotice, FeedOptions, Incoming, Message, PollingClient};

/// The most packets that one poll reads from each socket.
const POLL_PACKETS_MAX: usize = 64;
/// How long a snapshot that has failed waits for its next try.
const SNAPSHOT_PAUSE: Duration = Duration::from_secs(1);

/// Which line to join, and where to start.
#[derive(Clone)]
pub struct LineOptions {
    /// The line's topic.
    pub topic: String,
    /// Each address of the line, with the address of the interface to join it on. With
    /// [`Ipv4Addr::UNSPECIFIED`], the kernel chooses the interface.
    pub addresses: Vec<(SocketAddrV4, Ipv4Addr)>,
    /// The broker's address with the line's `request_port`. Without it, only another line fills a gap.
    pub request_address: Option<SocketAddrV4>,
    /// How long the first gap may stay as it is before its events count as lost. It is 5 s at first.
    pub gap_timeout: Duration,
    /// Where to start.
    pub start: LineStart,
}

impl LineOptions {
    /// The new events of a line with one address.
    pub fn new(topic: impl Into<String>, address: SocketAddrV4) -> Self {
        Self {
            topic: topic.into(),
            addresses: vec![(address, Ipv4Addr::UNSPECIFIED)],
            request_address: None,
            gap_timeout: Duration::from_secs(5),
            start: LineStart::Next,
        }
    }
}

/// Where a receiver starts.
#[derive(Clone)]
pub enum LineStart {
    /// With the first packet that comes.
    Next,
    /// With a snapshot from this broker. Another is taken in place of each [`LineItem::Lost`], and in each
    /// new session.
    Snapshot(ConnectOptions),
    /// With the event at an offset. If the line is in another session than the one that is given, the
    /// receiver resyncs instead.
    Offset(u64, Option<Session>),
}

/// What a [`LineClient`] tells its program.
#[derive(Debug)]
#[non_exhaustive]
pub enum LineItem<'a> {
    /// An event that came over TCP, to bring its subject up to date.
    Snapshot(Message<'a>),
    /// The line's next event. Under `payload = "data"`, it has only its offset and its data, as bytes.
    Event(Message<'a>),
    /// The program holds the present.
    Live,
    /// The line is silent, so what the program holds may be out of date until the next `Live`.
    Stale,
    /// The program must discard what it holds, for this reason.
    Resync(&'a str),
    /// The events with these offsets could not be had.
    Lost(Range<u64>),
    /// A packet was of no use, or a snapshot has failed. The client goes on by itself.
    Error(Error),
}

/// Receives a multicast line. It merges the line's addresses, repairs gaps, and gives each event once and
/// in order. While nothing is lost, [`Self::poll`] allocates nothing.
pub struct LineClient {
    options: LineOptions,
    /// One for each address, and then that of the requests.
    sockets: Vec<UdpSocket>,
    sequencer: Sequencer,
    has_started: bool,
    snapshot: Option<Snapshot>,
    buffer: Box<[u8]>,
}

enum Snapshot {
    Due(Instant),
    Running(Box<PollingClient>),
}

impl LineClient {
    /// Opens the sockets, and joins the groups. The first event follows the first packet, which may take
    /// a second on an idle line.
    pub fn join(options: LineOptions) -> Result<Self, Error> {
        if options.addresses.is_empty() {
            return Err(Error::Invalid("a line needs an address".into()));
        }
        if let LineStart::Snapshot(broker) = &options.start {
            broker.to_servers()?;
        }
        let requests = options.request_address.map(|broker| {
            let own =
                if broker.ip().is_loopback() { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
            (SocketAddrV4::new(own, 0), own)
        });
        let open = |(address, interface)| {
            sockets::open(address, interface)
                .map_err(|error| Error::Connection(format!("cannot receive on {address}: {error}")))
        };
        Ok(Self {
            sockets: options
                .addresses
                .iter()
                .copied()
                .chain(requests)
                .map(open)
                .collect::<Result<_, _>>()?,
            sequencer: Sequencer::new(&options.topic, options.gap_timeout, Instant::now()),
            options,
            has_started: false,
            snapshot: None,
            buffer: vec![0; PACKET_BYTES_MAX].into(),
        })
    }

    /// The address that each socket of the line is bound to, which tells the port if that was given as 0.
    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.sockets[..self.options.addresses.len()].iter().filter_map(|it| it.local_addr().ok())
    }

    /// The session to which the offsets belong. Keep it with an offset from which to start again.
    pub fn session(&self) -> Option<Session> {
        self.sequencer.session()
    }

    /// Reads what has come, calls `handler` for all that follows from it, and requests what is missing.
    /// It never blocks.
    pub fn poll(&mut self, mut handler: impl FnMut(LineItem<'_>)) {
        let now = Instant::now();
        for _ in 0..POLL_PACKETS_MAX {
            let mut has_read = false;
            for index in 0..self.sockets.len() {
                let Ok(len) = self.sockets[index].recv(&mut self.buffer) else { continue };
                has_read = true;
                self.sequence(Some(len), now, &mut handler);
            }
            if !has_read {
                break;
            }
        }
        self.poll_snapshot(now, &mut handler);
        self.sequence(None, now, &mut handler);
        while let Some(request) = self.sequencer.poll_request(now) {
            if let Some((socket, broker)) = self.sockets.last().zip(self.options.request_address) {
                // A request that cannot be sent is made again, like one that is lost.
                _ = socket.send_to(&request, broker);
            }
        }
    }

    /// Gives the sequencer the packet in the buffer, or polls it if there is none.
    fn sequence(
        &mut self,
        packet_len: Option<usize>,
        now: Instant,
        handler: &mut impl FnMut(LineItem<'_>),
    ) {
        let Self { options, sequencer, buffer, .. } = self;
        let payload = sequencer.session().map_or(Payload::Data, Session::payload);
        let (mut new_session, mut lost) = (None, None);
        let tell = |sequenced: Sequenced<'_>| match sequenced {
            Sequenced::Message(offset, bytes) => handler(match read_event(payload, bytes) {
                Ok(event) => LineItem::Event(Message::on_line(&options.topic, offset, event)),
                Err(error) => LineItem::Error(error),
            }),
            Sequenced::Live => handler(LineItem::Live),
            Sequenced::Stale => handler(LineItem::Stale),
            Sequenced::Lost(offsets) => lost = Some(offsets),
            Sequenced::Session(session) => new_session = Some(session),
        };
        let result = match packet_len {
            Some(len) => sequencer.on_packet(&buffer[..len], now, tell),
            None => {
                sequencer.poll(now, tell);
                Ok(())
            }
        };
        if let Err(error) = result {
            handler(LineItem::Error(error));
        }
        if let Some(session) = new_session {
            self.begin_session(session, now, handler);
        }
        match (lost, &self.options.start) {
            (Some(_), LineStart::Snapshot(_)) => self.resync("lost", now, handler),
            (Some(offsets), _) => handler(LineItem::Lost(offsets)),
            (None, _) => {}
        }
    }

    fn begin_session(
        &mut self,
        session: Session,
        now: Instant,
        handler: &mut impl FnMut(LineItem<'_>),
    ) {
        match (std::mem::replace(&mut self.has_started, true), &self.options.start) {
            (false, LineStart::Next) => {}
            (false, LineStart::Snapshot(_)) => self.await_snapshot(now),
            (false, LineStart::Offset(offset, own)) if own.is_none_or(|own| own == session) => {
                self.sequencer.resume_at(*offset, now);
            }
            _ => self.resync("other_history", now, handler),
        }
    }

    fn resync(&mut self, reason: &str, now: Instant, handler: &mut impl FnMut(LineItem<'_>)) {
        handler(LineItem::Resync(reason));
        if let LineStart::Snapshot(_) = self.options.start {
            self.await_snapshot(now);
        }
    }

    /// A snapshot is taken only after a packet has come, so it is at least as new as the packets that
    /// are held meanwhile, and of their session.
    fn await_snapshot(&mut self, at: Instant) {
        self.sequencer.pause();
        self.snapshot = Some(Snapshot::Due(at));
    }

    fn poll_snapshot(&mut self, now: Instant, handler: &mut impl FnMut(LineItem<'_>)) {
        if let (Some(Snapshot::Due(at)), LineStart::Snapshot(broker)) =
            (&self.snapshot, &self.options.start)
            && *at <= now
        {
            let mut client = PollingClient::new(broker.clone()).expect("the options were checked");
            client.feed(FeedOptions { snapshot: true, ..FeedOptions::new(&self.options.topic) });
            self.snapshot = Some(Snapshot::Running(client.into()));
        }
        let Some(Snapshot::Running(client)) = &mut self.snapshot else { return };
        let mut outcome = None;
        client.poll(|_, incoming| match incoming {
            _ if outcome.is_some() => {}
            Incoming::Event(_, _, message) => handler(LineItem::Snapshot(message)),
            Incoming::Feed(_, FeedNotice::Resync(reason)) => handler(LineItem::Resync(&reason)),
            Incoming::Feed(_, FeedNotice::Live(cursor)) => {
                let offset = Cursor::Text(&cursor).offset();
                outcome = Some(offset.ok_or_else(|| Error::unreadable("a cursor has no offset")));
            }
            Incoming::Feed(_, FeedNotice::Ended(error)) => outcome = Some(Err(error)),
            Incoming::Disconnected(error) => handler(LineItem::Error(error)),
            _ => {}
        });
        match outcome {
            Some(Ok(offset)) => {
                self.snapshot = None;
                self.sequencer.resume_at(offset + 1, now);
            }
            Some(Err(error)) => {
                handler(LineItem::Error(error));
                self.resync("interrupted", now + SNAPSHOT_PAUSE, handler);
            }
            None => {}
        }
    }

    /// Sleeps until [`Self::poll`] has something to do, but no longer than `timeout`.
    pub fn wait(&mut self, mut timeout: Duration) {
        let (mut due, mut watched) = (self.sequencer.deadline(), Vec::new());
        match &mut self.snapshot {
            Some(Snapshot::Due(at)) => due = Some(due.map_or(*at, |due| due.min(*at))),
            Some(Snapshot::Running(client)) => {
                let wait = client.prepare_to_wait();
                let events = if wait.until_writable {
                    PollFlags::IN | PollFlags::OUT
                } else {
                    PollFlags::IN
                };
                watched.extend(wait.socket.map(|socket| PollFd::from_borrowed_fd(socket, events)));
                timeout = timeout.min(wait.timeout);
            }
            None => {}
        }
        timeout =
            due.map_or(timeout, |due| timeout.min(due.saturating_duration_since(Instant::now())));
        watched.extend(self.sockets.iter().map(|socket| PollFd::new(socket, PollFlags::IN)));
        // After an error the caller polls, and waits again.
        _ = poll(&mut watched, Timespec::try_from(timeout).ok().as_ref());
    }
}

fn read_event(payload: Payload, bytes: &[u8]) -> Result<WholeEvent<'_>, Error> {
    match payload {
        Payload::Data => {
            Ok(WholeEvent { attributes: AttributeList::default(), data: Data::bytes(bytes) })
        }
        Payload::Event => Ok(WholeEvent::read(bytes)?),
    }
}
