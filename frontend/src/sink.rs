//! Takes the core's output to the connections: answers, deliveries, notices and the fan-out of events.

use foldhash::HashMap;
use millrace_core::{
    Answer, ApiError, ClientSink, ConnectionId, Delivery, EventBatch, FeedNotice, Millis, RequestId,
};

use crate::api::Format;
use crate::observer::Tracer;
use crate::session::{Push, Session, SessionTable, ShardState};
use crate::transport::Transport;

/// The work of encoding one event or answer, without its bytes.
const ITEM_WORK: usize = 80;
/// How many bytes are encoded for a unit of work.
const BYTES_PER_WORK: usize = 4;

pub(crate) struct Sink<'a, T: Transport> {
    pub(crate) sessions: &'a mut SessionTable,
    pub(crate) encodings: &'a mut Encodings<T::Shared>,
    pub(crate) transport: &'a mut T,
}

/// The batch of events that is being fanned out, in each format that a reader has needed so far.
pub(crate) struct Encodings<S> {
    /// Most batches need only one format, which is found without hashing.
    first: Option<(Format, S)>,
    others: HashMap<Format, S>,
}

impl<S> Default for Encodings<S> {
    fn default() -> Self {
        Self { first: None, others: HashMap::default() }
    }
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
}

/// Adds to `write`, which encodes so many items, the charge for that.
fn charged(
    shard: &ShardState,
    items: usize,
    write: impl FnOnce(&mut Vec<u8>),
) -> impl FnOnce(&mut Vec<u8>) {
    move |out| {
        let before = out.len();
        write(out);
        shard.pacing.charge(items * ITEM_WORK + (out.len() - before) / BYTES_PER_WORK);
    }
}

impl<T: Transport> ClientSink<Format> for Sink<'_, T> {
    fn answer(&mut self, request_id: RequestId, answer: Result<Answer, ApiError>) {
        if request_id == Tracer::REQUEST_ID {
            return self.sessions.shard.observer.on_spans_published(answer.is_ok());
        }
        self.sessions.shard.pacing.charge(2 * ITEM_WORK);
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
        self.transport.has_room(conn)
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
                let write = |out: &mut Vec<u8>| format.write_deliveries(out, deliveries);
                self.transport.write(conn, charged(&self.sessions.shard, deliveries.len(), write));
            }
            Err(error) => {
                observer.on_error(actor, &error, false);
                self.push(conn, Push::StreamFailed(&error));
            }
        }
    }

    fn begin_events(&mut self) {
        self.encodings.first = None;
        self.encodings.others.clear();
    }

    /// Runs once for each reader of each batch, so it does not touch the reader's session. Only a
    /// document needs its session, because its first event is written differently.
    fn events(&mut self, conn: ConnectionId, format: Format, batch: EventBatch<'_>, skip: usize) {
        if let Format::Document { .. } = format {
            return self.push(conn, Push::Events(batch, skip));
        }
        let write = |out: &mut Vec<u8>| format.write_events(out, batch, skip);
        let mut encode =
            || self.transport.share(charged(&self.sessions.shard, batch.events.len(), write));
        let bytes = match &self.encodings.first {
            _ if skip > 0 => encode(),
            Some((first, bytes)) if *first == format => bytes.clone(),
            Some(_) => self.encodings.others.entry(format).or_insert_with(encode).clone(),
            None => self.encodings.first.insert((format, encode())).1.clone(),
        };
        self.transport.write_shared(conn, bytes);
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
