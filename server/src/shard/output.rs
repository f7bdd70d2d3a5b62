//! From the core to the sockets: answers, deliveries and the fan-out.

use std::mem;

use foldhash::HashMap;
use millrace_core::{
    Answer, ApiError, ClientSink, ConnectionId, Delivery, EventBatch, FeedNotice, Millis, RequestId,
};
use millrace_io::{Net, SharedId, SocketId};

use super::connection::{AnswerAs, Connections, FollowUp, Pending, Protocol, id_of};
use super::traces;
use super::websocket::Purpose;
use crate::api::{self, Failure, Format, Shape};
use crate::audit::Trail;

const KEPT_BODY_BYTES: usize = 64 << 10;

pub(super) struct Output<'a> {
    pub(super) net: &'a mut Net,
    pub(super) connections: &'a mut Connections,
    pub(super) encodings: &'a mut Encodings,
}

/// The events being fanned out, in each format that a reader has needed so far.
#[derive(Default)]
pub(super) struct Encodings {
    /// Most often the only one.
    first: Option<(Format, SharedId)>,
    others: HashMap<Format, SharedId>,
    /// For the body of the next HTTP answer.
    body: Vec<u8>,
}

impl Output<'_> {
    /// Returns when the next is due.
    pub(super) fn send_due_refusals(&mut self) -> Option<Millis> {
        let now = self.connections.now;
        while let Some((_, request_id, failure)) =
            self.connections.refusals.pop_front_if(|(due, ..)| *due <= now)
        {
            self.conclude(request_id, Err(failure));
        }
        self.connections.refusals.front().map(|(due, ..)| *due)
    }

    fn conclude(&mut self, request_id: RequestId, answer: Result<Answer, Failure>) {
        let Self { net, connections, encodings } = self;
        let mut pending = connections.redeem(request_id);
        connections.witness_answer(&mut pending, &answer);
        let Pending { id, answer_as, .. } = pending;
        match answer_as {
            AnswerAs::Http { number, manner, shape } => {
                let mut reply = api::http_answer(
                    &connections.site,
                    &shape,
                    answer,
                    mem::take(&mut encodings.body),
                );
                connections.respond(net, id, number, &manner, &reply);
                reply.body.clear();
                reply.body.shrink_to(KEPT_BODY_BYTES);
                encodings.body = reply.body;
            }
            AnswerAs::Opening { number, manner, transport, topics } => match answer {
                Ok(_) => {
                    connections.open_stream(net, id, &manner, &transport, Purpose::Feed(topics));
                    // A snapshot's first page is asked for in this turn, and so comes after this.
                    connections.follow_ups.extend(manner.is_head.then_some((id, FollowUp::Retire)));
                }
                Err(failure) => connections.respond(net, id, number, &manner, &failure.into()),
            },
            AnswerAs::Multiplexed { id: message_id, shape, then } => {
                if let (Some(FollowUp::OpenStream(client)), Err(_)) = (&then, &answer) {
                    connections.multiplexed(id).map(|state| state.joining.remove(client));
                }
                connections
                    .follow_ups
                    .extend(then.filter(|_| answer.is_ok()).map(|follow_up| (id, follow_up)));
                if let Some(state) = connections.multiplexed(id) {
                    let is_sent = message_id.is_some() || answer.is_err();
                    if let (Shape::Plain, Some(feed), Err(_)) = (&shape, message_id, &answer) {
                        state.feeds.remove(&feed);
                    }
                    state.asking -= usize::from(matches!(shape, Shape::Ask));
                    net.write(id, |out| {
                        api::ws_answer(out, &connections.site, message_id, &shape, answer)
                    });
                    if is_sent {
                        net.hurry(id);
                    }
                }
            }
            AnswerAs::Published => {
                if let Err(failure) = answer {
                    self.end_with(id, Format::WebSocket, &failure);
                }
            }
            AnswerAs::Visit { .. } => unreachable!("the bridge answers a visit"),
            AnswerAs::Nothing => {}
        }
    }

    /// The format for a feed's next write. That of a document changes with its first.
    fn advance(&mut self, id: SocketId, format: Format) -> Format {
        let Format::Document { chunked, .. } = format else { return format };
        match self.connections.get(id).map(|connection| &mut connection.protocol) {
            Some(Protocol::Streaming(own)) => {
                mem::replace(own, Format::Document { chunked, has_begun: true })
            }
            _ => format,
        }
    }

    fn end_with(&mut self, id: SocketId, format: Format, failure: &Failure) {
        self.net.write(id, |out| format.write_failure(out, failure));
        self.connections.finish(self.net, id);
    }
}

impl ClientSink<Format> for Output<'_> {
    fn answer(&mut self, request_id: RequestId, answer: Result<Answer, ApiError>) {
        match request_id {
            traces::TICKET => self.connections.on_traces_answered(answer.is_ok()),
            _ => self.conclude(request_id, answer.map_err(Failure::from)),
        }
    }

    fn stored(&mut self, request_id: RequestId) {
        self.connections.release(request_id);
    }

    fn has_room(&mut self, conn: ConnectionId) -> bool {
        self.net.has_room(id_of(conn))
    }

    fn is_connected(&mut self, conn: ConnectionId) -> bool {
        !self.net.has_hung_up(id_of(conn))
    }

    fn deliver(
        &mut self,
        conn: ConnectionId,
        format: Format,
        deliveries: Result<&[Delivery], ApiError>,
    ) {
        match &deliveries {
            Ok(deliveries) => self.connections.witness_deliveries(id_of(conn), deliveries),
            Err(refusal) => self.connections.witness_refusal(id_of(conn), &refusal.clone().into()),
        }
        match (deliveries, format) {
            (Ok(deliveries), _) => {
                self.net.write(id_of(conn), |out| format.write_deliveries(out, deliveries))
            }
            (Err(refusal), Format::Sse { .. }) => {
                self.end_with(id_of(conn), format, &refusal.into())
            }
            // On `/ws` no message stands for a stream, so there too the socket has to close.
            (Err(refusal), _) => self.end_with(id_of(conn), Format::WebSocket, &refusal.into()),
        }
    }

    fn begin_events(&mut self) {
        self.encodings.first = None;
        self.encodings.others.clear();
    }

    fn events(&mut self, conn: ConnectionId, format: Format, run: EventBatch<'_>, skip: usize) {
        let format = self.advance(id_of(conn), format);
        let mut encode = || self.net.share(|out| format.write_events(out, run, skip));
        let bytes = match &self.encodings.first {
            _ if skip > 0 => encode(),
            Some((first, bytes)) if *first == format => bytes.clone(),
            Some(_) => self.encodings.others.entry(format).or_insert_with(encode).clone(),
            None => self.encodings.first.insert((format, encode())).1.clone(),
        };
        self.net.write_shared(id_of(conn), bytes);
    }

    fn notice(&mut self, conn: ConnectionId, format: Format, notice: FeedNotice) {
        let (id, mut is_over) = (id_of(conn), false);
        match &notice {
            FeedNotice::Ended(refusal) => {
                self.connections.witness_refusal(id, &refusal.clone().into())
            }
            FeedNotice::Resync(reason) => self.connections.audit(
                Trail::Cache,
                id,
                "resync",
                || serde_json::json!({"reason": reason.name()}),
            ),
            _ => {}
        }
        let format = self.advance(id, format);
        self.net.write(id, |out| is_over = format.write_feed_notice(out, notice));
        match format {
            _ if !is_over => {}
            Format::Multiplexed { feed } => {
                _ = self.connections.multiplexed(id).map(|it| it.feeds.remove(&feed))
            }
            _ => self.connections.finish(self.net, id),
        }
    }
}
