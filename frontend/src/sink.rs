//! Takes the core's output to the connections: answers, deliveries, notices and the fan-out of events.

use millrace_core::{
    Answer, ApiError, Caller, ClientSink, ConnectionId, Delivery, EventBatch, FeedNotice, Millis,
    RequestId,
};

use crate::api::{Format, Framing};
use crate::fan_out::FanOut;
use crate::observer::Tracer;
use crate::session::{BlockOf, Push, Session, SessionTable};
use crate::transport::Transport;

pub(crate) struct Sink<'a, T: Transport> {
    pub(crate) sessions: &'a mut SessionTable,
    pub(crate) fan_out: &'a mut FanOut<T::Shared>,
    pub(crate) transport: &'a mut T,
}

impl<T: Transport> Sink<'_, T> {
    /// Answers the requests that the front end itself refuses. Returns when the next one is due.
    pub(crate) fn send_due_errors(&mut self) -> Option<Millis> {
        let now = self.sessions.shard.now.steady;
        while let Some((request_id, error)) = self.sessions.shard.requests.poll_error(now) {
            self.answer(request_id, Err(error));
        }
        self.sessions.shard.requests.next_error_due()
    }

    fn push(&mut self, conn: ConnectionId, push: Push<'_>) {
        self.sessions.call(conn, self.transport, |session, cx| session.on_push(push, cx));
    }

    /// Sends a block to a native reader, after the prefix that its session writes. Returns how many
    /// events it has.
    fn send_block(&mut self, conn: ConnectionId, index: usize, of: BlockOf<'_>) -> usize {
        let (block, prefix) = self.fan_out.begin_block(index);
        let push = Push::Block { of, block, prefix };
        self.sessions.call(conn, self.transport, |session, cx| session.on_push(push, cx));
        let len = block.block.len();
        for bytes in self.fan_out.end_block(index, self.transport).into_iter().flatten() {
            self.transport.write_shared(conn, bytes);
        }
        len
    }
}

impl<T: Transport> ClientSink<Format> for Sink<'_, T> {
    fn answer(&mut self, request_id: RequestId, answer: Result<Answer, ApiError>) {
        if request_id == Tracer::REQUEST_ID {
            return self.sessions.shard.observer.on_spans_published(answer.is_ok());
        }
        self.sessions.shard.pacing.charge_encoding(2, 0);
        let request = self.sessions.remove_request(request_id);
        let (observer, actor) = self.sessions.observe(request.conn);
        match &answer {
            Ok(Answer::Accepted(_) | Answer::Produced(_)) => observer.on_published(request.began),
            Ok(Answer::Deliveries(all)) => {
                observer.on_deliveries(actor, all, self.sessions.shard.now.unix_ms)
            }
            Ok(_) => {}
            Err(error) => observer.on_error(actor, error, request.is_publish),
        }
        if let Some(record) = request.record {
            observer.on_answer(actor, *record, &answer);
        }
        self.sessions.call(request.conn, self.transport, |session, cx| {
            session.on_answer(request.tag, answer, cx)
        });
    }

    fn stored(&mut self, request_id: RequestId) {
        self.sessions.release_credit(request_id);
    }

    fn has_room(&mut self, conn: ConnectionId) -> bool {
        !self.sessions.shard.out_of_credit.contains(&conn) && self.transport.has_room(conn)
    }

    fn restore_login(&mut self, login: &str) -> Option<Caller> {
        let shard = &self.sessions.shard;
        shard.authenticator.restore(&serde_json::from_str(login).ok()?, shard.now.unix_ms)
    }

    fn pending_sends(&self) -> usize {
        self.transport.pending_sends()
    }

    fn is_connected(&mut self, conn: ConnectionId) -> bool {
        !self.transport.has_hung_up(conn)
    }

    fn deliver(
        &mut self,
        conn: ConnectionId,
        format: Format,
        deliveries: Result<&[Delivery], ApiError>,
    ) {
        let (observer, actor) = self.sessions.observe(conn);
        match deliveries {
            Ok(deliveries) => {
                observer.on_deliveries(actor, deliveries, self.sessions.shard.now.unix_ms);
                let pacing = &self.sessions.shard.pacing;
                let Format::Multiplexed {
                    feed,
                    framing: Framing::Native | Framing::NativeInWebSocket,
                } = format
                else {
                    pacing.charge(
                        format.compression_work(
                            deliveries.iter().map(|it| it.event().content.json_len),
                        ),
                    );
                    let write = |out: &mut Vec<u8>| format.write_deliveries(out, deliveries);
                    return self.transport.write(conn, pacing.charged(deliveries.len(), write));
                };
                let mut rest = deliveries;
                for index in self.fan_out.delivery_blocks(deliveries, pacing) {
                    rest = &rest[self.send_block(conn, index, BlockOf::Stream(feed, rest))..];
                }
            }
            Err(error) => {
                observer.on_error(actor, &error, false);
                self.push(conn, Push::StreamFailed(&error));
            }
        }
    }

    fn begin_events(&mut self) {
        self.fan_out.clear();
    }

    /// Runs once for each reader of each batch, so it touches the reader's session only where what is
    /// written depends on what came before: in a document, and in the native protocol.
    fn events(&mut self, conn: ConnectionId, format: Format, batch: EventBatch<'_>, skip: usize) {
        let pacing = &self.sessions.shard.pacing;
        match format {
            Format::Document { .. } => self.push(conn, Push::Events(batch, skip)),
            Format::Multiplexed { feed, framing: Framing::Native | Framing::NativeInWebSocket } => {
                for index in self.fan_out.event_blocks(batch, skip, pacing) {
                    self.send_block(conn, index, BlockOf::Feed(feed, batch.kind));
                }
            }
            _ => {
                self.fan_out.write((conn, format), (batch, skip), self.transport, pacing);
            }
        }
    }

    fn notice(&mut self, conn: ConnectionId, format: Format, notice: FeedNotice) {
        let (observer, actor) = self.sessions.observe(conn);
        match &notice {
            FeedNotice::Ended(error) => observer.on_error(actor, error, false),
            FeedNotice::Resync(reason) => observer.on_resync(actor, reason.name()),
            _ => {}
        }
        self.push(conn, Push::Notice(format, notice));
    }
}
