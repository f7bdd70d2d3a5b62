//! What a shard knows of each connection, and of each request that the core has not yet answered.

use std::collections::VecDeque;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use millrace_bridges::web::Proxies;
use millrace_core::{
    ConnectionId, ConsumerId, FeedId, LitePollId, Millis, Name, Now, RequestId, ShardId, Topics,
};
use millrace_io::{Net, SocketId, Totals};
use slab::Slab;

use super::http::{Http, Manner};
use super::session::Session;
use super::traces::Traces;
use super::websocket::WebSocket;
use super::wiring::{Mail, Postbox, Wiring};
use super::witness::Note;
use crate::api::{Failure, Format, Port, Shape, Site, Transport};
use crate::figures::{ShardFigures, Wire};
use crate::guards::Guards;

/// Credit. A connection with this much unanswered is not read until some is answered.
const REQUESTS_MAX: usize = 1024;
const REQUEST_BYTES_MAX: usize = 4 << 20;

/// With this much unanswered on the whole shard, each connection gets one request at a time.
const SHARD_REQUEST_BYTES_MAX: usize = 64 << 20;

/// A connection that has this much output waiting is not read, since requests would add to it.
const UNSENT_BYTES_MAX: usize = 1 << 20;

pub(super) fn conn_of(id: SocketId) -> ConnectionId {
    ConnectionId(id.to_bits())
}

pub(super) fn id_of(conn: ConnectionId) -> SocketId {
    SocketId::from_bits(conn.0)
}

pub(super) struct Connection {
    pub(super) id: SocketId,
    pub(super) port: Port,
    /// The client. Behind a trusted proxy, that of the latest request.
    pub(super) peer: SocketAddr,
    /// The other end of the socket, if that is a trusted proxy.
    pub(super) proxy: Option<SocketAddr>,
    pub(super) opened_at: Millis,
    pub(super) wire: Wire,
    pub(super) session: Option<Box<Session>>,
    pub(super) protocol: Protocol,
    /// What its stream or feed is in the core.
    pub(super) attachment: Option<Attachment>,
    /// Input that was read and could not be used yet. Empty, and unallocated, on most connections.
    pub(super) leftover: Vec<u8>,
    /// What it has added to the shard's count of incomplete input.
    pub(super) buffered: usize,
    requests: usize,
    request_bytes: usize,
    /// It is not being read, or has leftover input, and wants a look when something changes.
    pub(super) is_held: bool,
    /// The client has said that it will send nothing more.
    pub(super) has_ended: bool,
    /// When the present wait began: for a request, for a keep-alive, or for the client to hang up.
    pub(super) since: Millis,
}

pub(super) enum Protocol {
    Http(Http),
    /// One response that goes on: server-sent events or a document.
    Streaming(Format),
    WebSocket(WebSocket),
    /// All has been said. Input is discarded until the client hangs up, since closing a socket with
    /// unread input resets it, and the client would lose the last answer.
    Closing,
}

#[derive(Clone, Copy)]
pub(super) enum Attachment {
    Consumer(ConsumerId),
    Feed(FeedId),
    LitePoll(LitePollId),
    /// A request that is with the bridge. One that `lingers` only waits, as a poll does.
    Visit {
        lingers: bool,
    },
}

impl Connection {
    pub(super) fn format(&self) -> Option<Format> {
        match self.protocol {
            Protocol::Streaming(format) => Some(format),
            Protocol::WebSocket(_) => Some(Format::WebSocket),
            Protocol::Http(_) | Protocol::Closing => None,
        }
    }

    pub(super) fn has_requests(&self) -> bool {
        self.requests > 0
    }

    /// Whether it has something open that is of no use to a client that has closed its half.
    pub(super) fn is_waiting(&self) -> bool {
        self.attachment.is_some_and(|it| !matches!(it, Attachment::Visit { lingers: false }))
    }

    pub(super) fn has_feed(&self) -> bool {
        matches!(self.attachment, Some(Attachment::Feed(_)))
    }
}

/// A request that is with the core.
pub(super) struct Pending {
    pub(super) id: SocketId,
    pub(super) answer_as: AnswerAs,
    pub(super) began: Instant,
    pub(super) note: Option<Box<Note>>,
    /// The credit that it holds. A request that only waits for its reply holds none.
    bytes: Option<usize>,
}

pub(super) enum AnswerAs {
    /// The response with this number on its connection.
    Http {
        number: u64,
        manner: Manner,
        shape: Shape,
    },
    /// The head of a feed on these topics.
    Opening {
        number: u64,
        manner: Manner,
        transport: Transport,
        topics: Topics,
    },
    Multiplexed {
        id: Option<i64>,
        shape: Shape,
        then: Option<FollowUp>,
    },
    /// The bridge's answer, or the head of its stream.
    Visit {
        number: u64,
        manner: Manner,
        is_publish: bool,
        chunked: bool,
    },
    /// A publish on a feed's WebSocket, which a refusal closes.
    Published,
    Nothing,
}

impl AnswerAs {
    pub(super) fn is_for_publish(&self) -> bool {
        match self {
            Self::Http { shape, .. } | Self::Multiplexed { shape, .. } => {
                matches!(shape, Shape::Publish | Shape::Batch { .. } | Shape::LitePublish)
            }
            Self::Visit { is_publish, .. } => *is_publish,
            Self::Published => true,
            Self::Opening { .. } | Self::Nothing => false,
        }
    }
}

/// Work for the core that comes up while the core is running.
pub(super) enum FollowUp {
    /// The connection may be able to go on.
    Resume,
    /// It has said its last word, so its feeds and streams end.
    Retire,
    OpenStream(Name),
    CloseStream(Name),
}

pub(super) struct Connections {
    pub(super) site: Arc<Site>,
    pub(super) shard: ShardId,
    pub(super) bridge: ShardId,
    pub(super) figures: Arc<ShardFigures>,
    pub(super) guards: Guards,
    pub(super) postbox: Postbox,
    /// For other shards, and this one.
    pub(super) outgoing: Vec<(ShardId, Mail)>,
    pub(super) traces: Traces,
    pub(super) now: Millis,
    pub(super) unix_ms: u64,
    turn_began: Instant,
    /// The `Date` header, and the Unix second that it is for.
    date: (String, u64),
    pub(super) is_draining: bool,
    /// By slot.
    table: Vec<Option<Connection>>,
    pending: Slab<Pending>,
    request_bytes: usize,
    /// Incomplete input on all connections.
    pub(super) buffered: usize,
    pub(super) follow_ups: Vec<(SocketId, FollowUp)>,
    /// Refusals that do not come from the core, in the order they are due.
    pub(super) refusals: VecDeque<(Millis, RequestId, Failure)>,
}

impl Connections {
    pub(super) fn new(site: Arc<Site>, wiring: &Wiring) -> Self {
        let (shard, bridge, postbox) = (wiring.shard(), wiring.bridge(), wiring.postbox());
        Self {
            figures: Arc::clone(&site.figures.shards[usize::from(shard.0)]),
            guards: site.guards.get(),
            site,
            shard,
            bridge,
            postbox,
            outgoing: Vec::new(),
            traces: Traces::default(),
            unix_ms: 0,
            turn_began: Instant::now(),
            now: Millis(0),
            date: (String::new(), u64::MAX),
            is_draining: false,
            table: Vec::new(),
            pending: Slab::new(),
            request_bytes: 0,
            buffered: 0,
            follow_ups: Vec::new(),
            refusals: VecDeque::new(),
        }
    }

    pub(super) fn begin_turn(&mut self, now: Now, instant: Instant) {
        (self.now, self.unix_ms, self.turn_began) = (now.steady, now.unix_ms, instant);
        self.site.guards.refresh(&mut self.guards);
        let second = now.unix_ms / 1000;
        if second != self.date.1 {
            self.date = (
                httpdate::fmt_http_date(SystemTime::UNIX_EPOCH + Duration::from_secs(second)),
                second,
            );
        }
    }

    pub(super) fn end_turn(&self, totals: Totals) {
        let traffic = &self.figures.traffic;
        traffic.received_bytes.set(totals.received);
        traffic.sent_bytes.set(totals.sent);
        traffic.sends.set(totals.sends);
        traffic.closed_tls.set(totals.tls_failures);
        self.figures.turns.observe(self.turn_began.elapsed());
    }

    pub(super) fn date(&self) -> &str {
        &self.date.0
    }

    pub(super) fn adopt(&mut self, net: &mut Net, port: Port, stream: TcpStream) {
        let adopt = || {
            Ok::<_, std::io::Error>((
                stream.peer_addr()?,
                net.adopt(stream, self.guards.tls.clone())?,
            ))
        };
        let (peer, id) = match adopt() {
            Ok(adopted) => adopted,
            Err(error) => {
                self.site.connections.fetch_sub(1, Ordering::Relaxed);
                return tracing::debug!(%error, "a new connection is gone already");
            }
        };
        let slot = id.slot as usize;
        self.table.resize_with(self.table.len().max(slot + 1), || None);
        self.table[slot] = Some(Connection {
            id,
            port,
            peer,
            proxy: Some(peer)
                .filter(|it| Proxies(&self.site.settings.trusted_proxies).include(*it)),
            opened_at: self.now,
            wire: Wire::Http,
            session: None,
            protocol: Protocol::Http(Http::new()),
            attachment: None,
            leftover: Vec::new(),
            buffered: 0,
            requests: 0,
            request_bytes: 0,
            is_held: false,
            has_ended: false,
            since: self.now,
        });
        self.figures.traffic.accepted.add(1);
        self.figures.traffic.connections.add(1);
        self.figures.by_wire[Wire::Http as usize].add(1);
    }

    pub(super) fn remove(&mut self, id: SocketId) {
        if let Some(connection) =
            self.table[id.slot as usize].take_if(|connection| connection.id == id)
        {
            self.buffered -= connection.buffered;
            self.figures.traffic.connections.subtract(1);
            self.figures.by_wire[connection.wire as usize].subtract(1);
            self.site.connections.fetch_sub(1, Ordering::Relaxed);
        }
    }

    pub(super) fn get(&mut self, id: SocketId) -> Option<&mut Connection> {
        self.table.get_mut(id.slot as usize)?.as_mut().filter(|connection| connection.id == id)
    }

    pub(super) fn peek(&self, id: SocketId) -> Option<&Connection> {
        self.table.get(id.slot as usize)?.as_ref().filter(|connection| connection.id == id)
    }

    /// One that the caller knows to be open.
    pub(super) fn connection(&mut self, id: SocketId) -> &mut Connection {
        self.get(id).expect("the caller found it")
    }

    pub(super) fn slots(&self) -> usize {
        self.table.len()
    }

    pub(super) fn id_in(&self, slot: usize) -> Option<SocketId> {
        self.table.get(slot)?.as_ref().map(|connection| connection.id)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.figures.traffic.connections.get() == 0
    }

    pub(super) fn has_requests(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Whether the connection may start another request. If not, an answer or a drained socket follows.
    pub(super) fn has_credit(&mut self, net: &mut Net, id: SocketId) -> bool {
        let shard_has_credit = self.request_bytes < SHARD_REQUEST_BYTES_MAX;
        let has_credit = |connection: &mut Connection| {
            let is_within =
                connection.requests < REQUESTS_MAX && connection.request_bytes < REQUEST_BYTES_MAX;
            connection.requests == 0 || (is_within && shard_has_credit)
        };
        self.get(id).is_some_and(has_credit)
            && (net.unsent(id) < UNSENT_BYTES_MAX || net.has_room(id))
    }

    /// Notes a request of so many bytes that is about to go to the core.
    pub(super) fn issue(
        &mut self,
        id: SocketId,
        bytes: usize,
        answer_as: AnswerAs,
        note: Option<Box<Note>>,
    ) -> RequestId {
        let connection = self.get(id).expect("only an open connection makes requests");
        connection.requests += 1;
        connection.request_bytes += bytes;
        self.request_bytes += bytes;
        RequestId(self.pending.insert(Pending {
            id,
            answer_as,
            began: self.turn_began,
            note,
            bytes: Some(bytes),
        }))
    }

    /// Has a request refused before the turn ends, without the core.
    pub(super) fn refuse(&mut self, request_id: RequestId, failure: Failure) {
        self.refusals.push_front((Millis(0), request_id, failure));
    }

    /// Gives a request's credit back.
    pub(super) fn release(&mut self, request_id: RequestId) {
        let Pending { id, bytes, .. } = &mut self.pending[request_id.0];
        let (id, Some(bytes)) = (*id, bytes.take()) else { return };
        self.request_bytes -= bytes;
        if let Some(connection) = self.get(id) {
            connection.requests -= 1;
            connection.request_bytes -= bytes;
            self.nudge(id);
        }
    }

    pub(super) fn redeem(&mut self, request_id: RequestId) -> Pending {
        self.release(request_id);
        self.pending.remove(request_id.0)
    }

    /// Has a held connection looked at again before the turn ends.
    pub(super) fn nudge(&mut self, id: SocketId) {
        if self.get(id).is_some_and(|connection| std::mem::take(&mut connection.is_held)) {
            self.follow_ups.push((id, FollowUp::Resume));
        }
    }

    /// Sends nothing after what has been written.
    pub(super) fn finish(&mut self, net: &mut Net, id: SocketId) {
        net.finish_output(id);
        self.follow_ups.push((id, FollowUp::Retire));
    }
}
