//! A client for a loop that must not block: a [`Session`] on a socket, which reconnects by itself.

use std::io::{self, ErrorKind};
use std::ops::{Deref, DerefMut};
use std::os::fd::BorrowedFd;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use millrace_protocol::native::PUBLISHER_IDLE_MS;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::dial::{Dialled, Server};
use crate::stream::Stream;
use crate::{CommandId, ConnectOptions, Error, Incoming, Sender, Session};

const READ_BYTES: usize = 256 << 10;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// How often a client that waits looks whether its connection has been made.
const DIAL_CHECK_PAUSE: Duration = Duration::from_millis(2);
/// How often the token is asked for again, while it is about to expire.
const RENEWAL_PAUSE: Duration = Duration::from_secs(5);
/// Events are resent for so long, which leaves a margin before the broker forgets their numbers.
const RESEND_PERIOD: Duration = Duration::from_millis(PUBLISHER_IDLE_MS / 3 * 2);

/// A client that does its work in [`Self::poll`]. It derefs to its [`Sender`].
///
/// Once its buffers have grown, publishing and receiving allocate nothing, unless TLS is on. A new
/// connection is made on a thread of its own, so that not even a name lookup holds up the caller.
pub struct PollingClient {
    session: Session,
    options: ConnectOptions,
    servers: Vec<Server>,
    /// The index of the server that is in use, or was tried last.
    server: usize,
    link: Link,
    buffer: Box<[u8]>,
    /// How many tries have failed since the connection last lasted.
    failures: u32,
    /// The oldest event without an outcome, and since when it has been that.
    oldest_unanswered: (u64, Instant),
}

/// What a program with an event loop of its own waits for, before it polls the client again.
#[derive(Clone, Copy, Debug)]
pub struct Wait<'a> {
    /// The socket to wait on until it is readable. It changes with each [`Incoming::Disconnected`].
    pub socket: Option<BorrowedFd<'a>>,
    /// Whether the wait also ends when the socket is writable.
    pub until_writable: bool,
    /// The longest that the wait may take.
    pub timeout: Duration,
}

enum Link {
    Paused { until: Instant },
    Dialling(mpsc::Receiver<Result<Dialled, Error>>),
    Dialled(Result<Dialled, Error>),
    Open(Connection),
}

struct Connection {
    stream: Stream,
    opened_at: Instant,
    heard_at: Instant,
    has_pinged: bool,
    /// Whether a read may find input that the socket does not show.
    may_have_input: bool,
    /// The token that the broker has.
    token: Option<String>,
    /// When to ask for a new one, and the command that has sent it.
    renew_at: Option<Instant>,
    renewal: Option<(CommandId, String)>,
}

impl Deref for PollingClient {
    type Target = Sender;

    fn deref(&self) -> &Sender {
        &self.session
    }
}

impl DerefMut for PollingClient {
    fn deref_mut(&mut self) -> &mut Sender {
        &mut self.session
    }
}

impl PollingClient {
    /// Creates a client without waiting. It connects as it is polled, and never stops trying.
    pub fn new(options: impl Into<ConnectOptions>) -> Result<Self, Error> {
        let (options, now) = (options.into(), Instant::now());
        let servers = options.to_servers()?;
        Ok(Self {
            session: Session::default(),
            options,
            server: servers.len() - 1,
            servers,
            link: Link::Paused { until: now },
            buffer: vec![0; READ_BYTES].into(),
            failures: 0,
            oldest_unanswered: (0, now),
        })
    }

    /// Creates a client, and waits until it is connected. It tries each server once.
    pub fn connect(options: impl Into<ConnectOptions>) -> Result<Self, Error> {
        let mut client = Self::new(options)?;
        let (mut tries_left, mut failure) = (client.servers.len(), None);
        while !client.is_connected() {
            client.wait(Duration::MAX);
            client.poll(|_, incoming| {
                if let Incoming::Disconnected(error) = incoming {
                    (tries_left, failure) = (tries_left - 1, Some(error));
                }
            });
            if let Some(error) = failure.take_if(|_| tries_left == 0) {
                return Err(error);
            }
        }
        Ok(client)
    }

    /// Sends what has been gathered, reads once, and calls `handler` for all that has happened. What
    /// the handler sends goes out before this returns. It never blocks.
    pub fn poll(&mut self, mut handler: impl FnMut(&mut Sender, Incoming<'_>)) {
        let now = Instant::now();
        let unanswered = self.session.unanswered();
        if unanswered.is_empty() || unanswered.start != self.oldest_unanswered.0 {
            self.oldest_unanswered = (unanswered.start, now);
        }
        let Err(error) = self.advance(now, &mut handler) else { return };
        let has_lasted = matches!(&self.link, Link::Open(it) if now - it.opened_at > self.options.reconnect_pause_max);
        self.failures = if has_lasted { 0 } else { self.failures.saturating_add(1) };
        // Each server is tried once before the pause grows. It is random, so that many clients do not
        // come back at the same moment.
        let rounds = (self.failures / self.servers.len() as u32).min(20);
        let pause = self.options.reconnect_pause_max.min(FIRST_PAUSE * ((1 << rounds) - 1));
        self.link = Link::Paused { until: now + pause.mul_f64(fastrand::f64()) };
        self.session.on_disconnected(error, handler);
    }

    /// Sends what has been gathered, without reading. A failure is reported by the next poll.
    #[inline]
    pub fn flush(&mut self) {
        if let Link::Open(connection) = &mut self.link {
            connection.may_have_input |= connection.write(&mut self.session).is_err();
        }
    }

    /// Sleeps until [`Self::poll`] has something to do, but no longer than `timeout`.
    pub fn wait(&mut self, timeout: Duration) {
        self.flush();
        if let Link::Dialling(dialling) = &self.link {
            let timeout = timeout.min(DIAL_CHECK_PAUSE);
            self.link = Link::Dialled(match dialling.recv_timeout(timeout) {
                Err(RecvTimeoutError::Timeout) => return,
                result => {
                    result.unwrap_or_else(|error| Err(self.servers[self.server].error(error)))
                }
            });
            return;
        }
        let wait = self.prepare_to_wait();
        let events =
            if wait.until_writable { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        let timeout = timeout.min(wait.timeout);
        match wait.socket {
            _ if timeout.is_zero() => {}
            // After an error the caller polls, and finds out about the socket from that.
            Some(socket) => {
                _ = poll(
                    &mut [PollFd::new(&socket, events)],
                    Timespec::try_from(timeout).ok().as_ref(),
                )
            }
            None => thread::sleep(timeout),
        }
    }

    /// Whether there is output that the connection has not taken.
    pub fn has_unsent(&mut self) -> bool {
        matches!(&self.link, Link::Open(it) if it.stream.has_unsent() || !self.session.output().is_empty())
    }

    /// For a program that does its own waiting, in place of [`Self::wait`]. It must be called before each
    /// wait, since a broker in shared memory wakes only a client that has asked for that.
    pub fn prepare_to_wait(&mut self) -> Wait<'_> {
        let (has_unsent, now) = (self.has_unsent(), Instant::now());
        let (due, stream) = match &mut self.link {
            Link::Paused { until } => (*until, None),
            Link::Dialling(_) => (now + DIAL_CHECK_PAUSE, None),
            Link::Dialled(_) => (now, None),
            Link::Open(it) => {
                let may_sleep = !it.may_have_input && it.stream.prepare_to_sleep(has_unsent);
                let silence =
                    if it.has_pinged { self.options.timeout() } else { self.options.heartbeat };
                let due = it.renew_at.into_iter().fold(it.heard_at + silence, Instant::min);
                (if may_sleep { due } else { now }, Some(&it.stream))
            }
        };
        Wait {
            socket: stream.map(Stream::socket),
            until_writable: has_unsent && stream.is_some_and(Stream::writes_to_socket),
            timeout: due.saturating_duration_since(now),
        }
    }

    /// Says how much the program has put aside unhandled, so that the broker sends that much less.
    pub fn set_held_bytes(&mut self, bytes: usize) {
        self.session.set_held_bytes(bytes);
    }

    /// An error ends the connection, or the try to make one.
    fn advance(
        &mut self,
        now: Instant,
        handler: &mut impl FnMut(&mut Sender, Incoming<'_>),
    ) -> Result<(), Error> {
        let Self { session, options, link, buffer, .. } = self;
        match link {
            Link::Open(connection) => {
                let server = &self.servers[self.server];
                connection.write(session).map_err(|error| server.error(error))?;
                let bytes = connection.read(buffer, now).map_err(|error| server.error(error))?;
                connection.receive(&buffer[..bytes], session, handler)?;
                connection
                    .check_timers(now, options, session)
                    .map_err(|error| server.error(error))?;
                connection.write(session).map_err(|error| server.error(error))
            }
            Link::Paused { until } if now < *until => Ok(()),
            Link::Paused { .. } => {
                self.server = (self.server + 1) % self.servers.len();
                let ((done, dialling), server, options) =
                    (mpsc::channel(), self.servers[self.server].clone(), options.clone());
                *link = Link::Dialling(dialling);
                let thread = thread::Builder::new().name("millrace-dial".into());
                let started = thread.spawn(move || drop(done.send(server.dial(&options))));
                started.map(drop).map_err(|error| self.servers[self.server].error(error))
            }
            Link::Dialling(_) | Link::Dialled(_) => {
                self.wait(Duration::ZERO);
                self.open_if_dialled(now, handler)
            }
        }
    }

    fn open_if_dialled(
        &mut self,
        now: Instant,
        handler: &mut impl FnMut(&mut Sender, Incoming<'_>),
    ) -> Result<(), Error> {
        let Link::Dialled(result) = &mut self.link else { return Ok(()) };
        let Dialled { stream, headers, token } = std::mem::replace(result, Err(Error::Closed))?;
        if now - self.oldest_unanswered.1 > RESEND_PERIOD {
            self.session.give_up_resending(handler);
        }
        self.session.on_connected(&self.servers[self.server].path, &headers);
        let (has_pinged, may_have_input, renew_at, renewal) = Default::default();
        self.link = Link::Open(Connection {
            stream,
            opened_at: now,
            heard_at: now,
            has_pinged,
            may_have_input,
            token,
            renew_at,
            renewal,
        });
        self.flush();
        Ok(())
    }
}

impl Connection {
    #[inline]
    fn write(&mut self, session: &mut Session) -> io::Result<()> {
        while !session.output().is_empty() || self.stream.has_unsent() {
            match self.stream.write(session.output()) {
                Ok(bytes) => session.on_sent(bytes),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Returns how many bytes it has read, which may be none.
    #[inline]
    fn read(&mut self, buffer: &mut [u8], now: Instant) -> io::Result<usize> {
        let bytes = match self.stream.read(buffer, now) {
            Ok(0) => return Err(io::Error::other("the broker closed the connection")),
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            result => result?,
        };
        self.may_have_input =
            bytes == buffer.len() || (bytes > 0 && matches!(self.stream, Stream::Tls(_)));
        if bytes > 0 {
            (self.heard_at, self.has_pinged) = (now, false);
        }
        Ok(bytes)
    }

    /// Passes input to the session, and keeps the answer to a renewal of the token from the program.
    #[inline]
    fn receive(
        &mut self,
        input: &[u8],
        session: &mut Session,
        handler: &mut impl FnMut(&mut Sender, Incoming<'_>),
    ) -> Result<(), Error> {
        session.receive(input, |sender, incoming| match incoming {
            Incoming::Answer(id, result)
                if let Some((_, token)) = self.renewal.take_if(|it| it.0 == id) =>
            {
                if result.is_ok() {
                    (self.token, self.renew_at) = (Some(token), None);
                }
            }
            other => handler(sender, other),
        })
    }

    fn check_timers(
        &mut self,
        now: Instant,
        options: &ConnectOptions,
        sender: &mut Sender,
    ) -> io::Result<()> {
        let silence = now - self.heard_at;
        // After a long pause between two polls, the broker still gets its time to answer the ping.
        if silence >= options.heartbeat && !std::mem::replace(&mut self.has_pinged, true) {
            self.heard_at = now - options.heartbeat;
            sender.ping();
        } else if silence >= options.timeout() {
            return Err(io::Error::other(format!("nothing came for {:?}", options.timeout())));
        }
        if sender.take_token_warning() || self.renew_at.is_some_and(|at| at <= now) {
            self.renew_at = Some(now + RENEWAL_PAUSE);
            // A cache may keep giving the old token for a while.
            let token = options.current_token().filter(|token| Some(token) != self.token.as_ref());
            self.renewal = token.and_then(|token| Some((sender.authenticate(&token).ok()?, token)));
        }
        Ok(())
    }
}
