//! Requests that the bridge answers. The shard has read each and judged its credential, and writes
//! whatever the bridge says to it.

use millrace_bridges::eventmesh::{Arrival, Endpoint, Inquiry, ReturnAddress, Signal, Utterance};
use millrace_io::SocketId;

use super::connection::{AnswerAs, Attachment, Connections, conn_of, id_of};
use super::input::Input;
use super::websocket::Purpose;
use super::wiring::Mail;
use crate::api::{Format, Transport};

impl Connections {
    pub(super) fn begin_visit(
        &mut self,
        id: SocketId,
        answer_as: AnswerAs,
        inquiry: Inquiry,
    ) -> Attachment {
        use Endpoint::{AwaitTask, StreamTask, SubscribeToChunks, Turn};
        let lingers = matches!(inquiry.endpoint, AwaitTask | StreamTask | SubscribeToChunks | Turn);
        let request_id = self.issue(id, inquiry.body.len(), answer_as, None);
        let from = ReturnAddress { shard: self.shard, conn: conn_of(id), request_id };
        let visitor = self.connection(id).visitor();
        self.tell_bridge(Arrival::Visit(from, Box::new((visitor, inquiry))));
        Attachment::Visit { lingers }
    }

    pub(super) fn signal(&mut self, id: SocketId, signal: Signal) {
        self.tell_bridge(Arrival::Signal(self.shard, conn_of(id), signal));
    }

    fn tell_bridge(&mut self, arrival: Arrival) {
        self.outgoing.push((self.bridge, Mail::ToBridge(Box::new(arrival))));
    }

    /// Present while the connection carries a stream from the bridge.
    fn visit_format(&self, id: SocketId) -> Option<Format> {
        self.peek(id).filter(|it| matches!(it.attachment, Some(Attachment::Visit { .. })))?.format()
    }
}

impl Input<'_> {
    pub(super) fn on_utterance(&mut self, to: ReturnAddress, utterance: Utterance) {
        let (id, connections) = (id_of(to.conn), &mut *self.connections);
        match (utterance, connections.visit_format(id)) {
            (Utterance::More(events), Some(format)) => {
                self.net.write(id, |out| format.write_verbatim(out, &events));
                self.offer_room(id);
            }
            (Utterance::End, Some(format)) => {
                self.net.write(id, |out| format.write_goodbye(out));
                self.retire(id);
            }
            (Utterance::More(_) | Utterance::End, None) => {}
            (first, _) => {
                let AnswerAs::Visit { number, manner, is_publish, chunked } =
                    connections.redeem(to.request_id).answer_as
                else {
                    unreachable!("the bridge has only the tickets of visits")
                };
                let Utterance::Respond(response) = first else {
                    return connections.open_stream(
                        self.net,
                        id,
                        &manner,
                        &Transport::Sse { chunked },
                        Purpose::Stream,
                    );
                };
                if let Some(failure) = response.failure.clone() {
                    connections.figures.traffic.publishes_refused.add(is_publish.into());
                    connections.witness_refusal(id, &failure.into());
                }
                connections.respond(self.net, id, number, &manner, &(*response).into());
            }
        }
    }

    /// If there is none now, the socket's draining brings this call again.
    pub(super) fn offer_room(&mut self, id: SocketId) {
        if self.connections.visit_format(id).is_some() && self.net.has_room(id) {
            self.connections.signal(id, Signal::Room);
        }
    }
}
