//! From a socket to the core: reading, holding back, and ending a connection.

use std::mem;

use millrace_bridges::eventmesh::Signal;
use millrace_core::{FeedId, FeedRequest, Parser, Request, Shard};
use millrace_io::{Net, Received, SocketId};

use super::connection::{AnswerAs, Attachment, Connections, FollowUp, Protocol, conn_of};
use crate::api::{Failure, Format, Port};

/// A connection that is held goes on being read up to this, so that its hanging up is noticed.
const LEFTOVER_BYTES_MAX: usize = 128 << 10;

/// The most incomplete input on one shard. Beyond it, a connection that adds much is closed.
const SHARD_BUFFERED_BYTES_MAX: usize = 1 << 30;
const SMALL_BUFFER_BYTES: usize = 16 << 10;

pub(super) struct Input<'a> {
    pub(super) core: &'a mut Shard<Format>,
    pub(super) net: &'a mut Net,
    pub(super) connections: &'a mut Connections,
    pub(super) parser: &'a mut Parser,
}

/// Why a protocol stopped taking input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stop {
    /// It needs more.
    Starved,
    /// It has to wait for an answer, or for the client to read.
    Held,
    /// The connection speaks another protocol now.
    Switched,
}

impl Input<'_> {
    pub(super) fn read(&mut self, id: SocketId, buffer: &mut [u8]) {
        match (self.net.receive(id, buffer), self.connections.get(id)) {
            (Received::Bytes(len), Some(_)) => self.take(id, &mut buffer[..len]),
            // An HTTP client may close its half and still wait for its answers.
            (Received::End, Some(connection))
                if matches!(&connection.protocol, Protocol::Http(_) | Protocol::Closing)
                    || !connection.leftover.is_empty() =>
            {
                connection.has_ended = true;
                self.resume(id);
            }
            _ => self.close(id),
        }
    }

    pub(super) fn resume(&mut self, id: SocketId) {
        self.take(id, &mut []);
    }

    /// Handles leftover and new input as far as the connection may go, and keeps the rest.
    fn take(&mut self, id: SocketId, new: &mut [u8]) {
        let Some(connection) = self.connections.get(id) else { return };
        let mut leftover = mem::take(&mut connection.leftover);
        let stop = if leftover.is_empty() {
            let (used, stop) = self.parse(id, new);
            leftover.extend_from_slice(&new[used..]);
            stop
        } else {
            leftover.extend_from_slice(new);
            let (used, stop) = self.parse(id, &mut leftover);
            leftover.drain(..used);
            stop
        };

        let is_draining = self.connections.is_draining;
        let Some(connection) = self.connections.get(id) else { return };
        let wants_input =
            !connection.has_ended && (stop == Stop::Starved || leftover.len() < LEFTOVER_BYTES_MAX);
        let buffered = leftover.len()
            + match &connection.protocol {
                Protocol::Http(http) => http.buffered(),
                Protocol::WebSocket(websocket) => websocket.buffered(),
                Protocol::Streaming(_) | Protocol::Closing => 0,
            };
        let before = mem::replace(&mut connection.buffered, buffered);
        connection.is_held = stop == Stop::Held || connection.has_ended || is_draining;
        if !leftover.is_empty() {
            connection.leftover = leftover;
        }
        let has_ended = connection.has_ended;
        self.connections.buffered = self.connections.buffered - before + buffered;
        if wants_input {
            self.net.want_input(id);
        }

        if buffered > before.max(SMALL_BUFFER_BYTES)
            && self.connections.buffered > SHARD_BUFFERED_BYTES_MAX
        {
            self.connections.figures.traffic.closed_overloaded.add(1);
            self.fail(id, Failure::overloaded("the broker holds too many incomplete requests"));
        } else if has_ended || is_draining {
            self.wind_down(id, stop);
        }
    }

    /// Returns how many bytes it used.
    fn parse(&mut self, id: SocketId, bytes: &mut [u8]) -> (usize, Stop) {
        let mut used = 0;
        loop {
            let rest = &mut bytes[used..];
            let (more, stop) = match self.connections.get(id).map(|connection| &connection.protocol)
            {
                Some(Protocol::Http(_)) => self.parse_http(id, rest),
                Some(Protocol::WebSocket(_)) => self.parse_websocket(id, rest),
                Some(Protocol::Streaming(_) | Protocol::Closing) | None => {
                    (rest.len(), Stop::Starved)
                }
            };
            used += more;
            if stop != Stop::Switched {
                return (used, stop);
            }
        }
    }

    /// Ends a connection whose client or broker is leaving, once nothing is owed to it.
    fn wind_down(&mut self, id: SocketId, stop: Stop) {
        let Some(connection) = self.connections.get(id) else { return };
        let has_ended = connection.has_ended;
        match &connection.protocol {
            // Nobody would read the answer to a poll, or a stream.
            _ if has_ended && connection.is_waiting() && connection.leftover.is_empty() => {
                self.close(id)
            }
            Protocol::Closing if has_ended && self.net.unsent(id) == 0 => self.close(id),
            Protocol::Closing => {}
            // These end by themselves.
            Protocol::Streaming(Format::Document { .. }) => {}
            Protocol::Streaming(_)
                if !has_ended
                    && matches!(connection.attachment, Some(Attachment::Visit { .. })) => {}
            _ if connection.has_requests() || (has_ended && stop == Stop::Held) => {}
            Protocol::Http(http)
                if http.owes_answers() || (!has_ended && connection.buffered > 0) => {}
            Protocol::Http(_) if self.net.unsent(id) == 0 => self.close(id),
            _ => {
                if let Some(format) = connection.format().filter(|_| !has_ended) {
                    self.net.write(id, |out| format.write_goodbye(out));
                }
                self.connections.finish(self.net, id);
            }
        }
    }

    /// Says what went wrong, in whatever way the protocol has, and ends the connection.
    pub(super) fn fail(&mut self, id: SocketId, failure: Failure) {
        match self.connections.get(id).map(|connection| connection.format()) {
            Some(Some(format)) => {
                self.net.write(id, |out| format.write_failure(out, &failure));
                self.retire(id);
            }
            Some(None) => self.fail_http(id, failure),
            None => {}
        }
    }

    /// Ends the connection's feeds and streams, and sends nothing after what has been written.
    pub(super) fn retire(&mut self, id: SocketId) {
        if self.detach(id) {
            self.net.finish_output(id);
            // Whatever held it back, it must now be read until the client hangs up.
            self.connections.follow_ups.push((id, FollowUp::Resume));
        }
    }

    pub(super) fn close(&mut self, id: SocketId) {
        self.detach(id);
        self.connections.remove(id);
        self.net.close(id);
    }

    /// Returns false if it was done before.
    fn detach(&mut self, id: SocketId) -> bool {
        let now = self.connections.now;
        let Some(connection) = self.connections.get(id) else { return false };
        let multiplexed = match mem::replace(&mut connection.protocol, Protocol::Closing) {
            Protocol::Closing => return false,
            Protocol::WebSocket(websocket) => websocket.attachments(),
            Protocol::Http(_) | Protocol::Streaming(_) => Vec::new(),
        };
        connection.since = now;
        for attachment in multiplexed.into_iter().chain(connection.attachment.take()) {
            match attachment {
                Attachment::Consumer(consumer) => self.core.hang_up(consumer),
                Attachment::Feed(feed) => self.core.close_feed(feed),
                Attachment::LitePoll(poll) => self.core.abandon(poll),
                Attachment::Visit { .. } => self.connections.signal(id, Signal::HangUp),
            }
        }
        true
    }

    /// The one way from a connection to the core for a request.
    pub(super) fn submit(
        &mut self,
        id: SocketId,
        bytes: usize,
        answer_as: AnswerAs,
        request: Request,
    ) {
        let (verdict, note) =
            (self.check_events(id, &request), self.connections.note_request(id, &request));
        let request_id = self.connections.issue(id, bytes, answer_as, note);
        match verdict {
            Ok(()) => {
                self.core.request(request_id, &self.connections.connection(id).caller(), request)
            }
            Err(failure) => self.connections.refuse(request_id, failure),
        }
    }

    fn check_events(&self, id: SocketId, request: &Request) -> Result<(), Failure> {
        let Connections { site, guards, .. } = &*self.connections;
        let connection = self.connections.peek(id).filter(|it| it.port != Port::Admin);
        let publish = request.events().zip(connection);
        publish.map_or(Ok(()), |((_, events), it)| {
            guards.check_publish(&site.settings, it.peer, events)
        })
    }

    pub(super) fn open_feed(
        &mut self,
        id: SocketId,
        bytes: usize,
        answer_as: AnswerAs,
        format: Format,
        request: FeedRequest,
    ) -> FeedId {
        if request.conflates() {
            self.net.keep_fresh(id);
        }
        let request_id =
            self.connections.issue(id, bytes, answer_as, self.connections.note_feed(&request));
        self.core.open_feed(
            request_id,
            conn_of(id),
            format,
            &self.connections.connection(id).caller(),
            request,
        )
    }

    pub(super) fn drain(&mut self) {
        self.core.drain();
        self.connections.is_draining = true;
        for slot in 0..self.connections.slots() {
            self.connections.id_in(slot).into_iter().for_each(|id| self.resume(id));
        }
    }

    /// Does what came up while the core ran. Returns whether there was anything, in which case the
    /// core needs another turn.
    pub(super) fn follow_up(&mut self) -> bool {
        let mut follow_ups = mem::take(&mut self.connections.follow_ups);
        let any = !follow_ups.is_empty();
        for (id, follow_up) in follow_ups.drain(..) {
            match follow_up {
                FollowUp::Resume => self.resume(id),
                FollowUp::Retire => self.retire(id),
                FollowUp::OpenStream(client) => self.open_multiplexed_stream(id, client),
                FollowUp::CloseStream(client) => self.close_multiplexed_stream(id, &client),
            }
        }
        // The buffer is kept, with whatever has come up since.
        follow_ups.append(&mut self.connections.follow_ups);
        self.connections.follow_ups = follow_ups;
        any
    }
}
