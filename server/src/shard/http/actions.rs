//! Starts what a request has come to: a response at once, or work for the core or the bridge.

use millrace_core::{Name, Request};
use millrace_io::SocketId;

use super::{CLOSE, Flow, Manner};
use crate::api::{Action, Shape};
use crate::shard::connection::{AnswerAs, Attachment, conn_of};
use crate::shard::input::Input;
use crate::shard::websocket::Purpose;

const SLOW_REFUSAL_MS: u64 = 250;

impl Input<'_> {
    pub(super) fn start(&mut self, id: SocketId, action: Action, manner: Manner, bytes: usize) {
        let (connections, conn) = (&mut *self.connections, conn_of(id));
        let mut check_client = |client: &Name| {
            self.core.check_client(&connections.connection(id).caller(), client.clone())
        };
        let action = match &action {
            Action::Poll { client, .. } => {
                check_client(client).err().map(|it| Action::RefuseSlowly(it.into()))
            }
            Action::Stream { client, .. } => {
                check_client(client).err().map(|it| Action::Refuse(it.into()))
            }
            _ => None,
        }
        .unwrap_or(action);
        let http = connections.http(id).expect("the caller found it");
        http.flow = match manner.connection {
            CLOSE => Flow::Last,
            _ if runs_alone(&action) => Flow::Alone,
            _ => Flow::Open,
        };
        let number = http.owe();
        let attachment = match action {
            Action::Respond(reply) => {
                return connections.respond(self.net, id, number, &manner, &reply);
            }
            Action::Refuse(failure) => {
                connections.witness_refusal(id, &failure);
                return connections.respond(self.net, id, number, &manner, &failure.into());
            }
            Action::Request(request, shape) => {
                return self.submit(id, bytes, AnswerAs::Http { number, manner, shape }, request);
            }
            Action::RefuseSlowly(failure) => {
                let request_id = connections.issue(
                    id,
                    0,
                    AnswerAs::Http { number, manner, shape: Shape::Plain },
                    None,
                );
                let due = connections.now.after(SLOW_REFUSAL_MS);
                return connections.refusals.push_back((due, request_id, failure));
            }
            Action::Census { from, max } => {
                let request_id = connections.issue(
                    id,
                    0,
                    AnswerAs::Http { number, manner, shape: Shape::Plain },
                    None,
                );
                return self.start_census(request_id, from, max);
            }
            Action::Poll { client, max, timeout_ms } => {
                self.net.shape(id, false);
                let request_id = connections.issue(
                    id,
                    0,
                    AnswerAs::Http { number, manner, shape: Shape::Poll },
                    None,
                );
                let caller = connections.connection(id).caller();
                Attachment::Consumer(
                    self.core.poll(request_id, conn, &caller, client, max, timeout_ms),
                )
            }
            Action::PollLite(poll, shape) => {
                self.net.shape(id, false);
                let request_id =
                    connections.issue(id, 0, AnswerAs::Http { number, manner, shape }, None);
                let caller = connections.connection(id).caller();
                Attachment::LitePoll(self.core.poll_lite(request_id, conn, &caller, *poll))
            }
            Action::Visit { inquiry, is_publish, chunked } => connections.begin_visit(
                id,
                AnswerAs::Visit { number, manner, is_publish, chunked },
                *inquiry,
            ),
            Action::Stream { client, transport } => {
                connections.open_stream(self.net, id, &manner, &transport, Purpose::Stream);
                let caller = connections.connection(id).caller();
                Attachment::Consumer(self.core.open_stream(
                    conn,
                    transport.format(),
                    &caller,
                    client,
                ))
            }
            Action::Feed { request, transport } => {
                let (format, topics) = (transport.format(), request.topics.clone());
                let answer_as = AnswerAs::Opening { number, manner, transport, topics };
                Attachment::Feed(self.open_feed(id, 0, answer_as, format, *request))
            }
            Action::Multiplex(transport) => {
                return connections.open_stream(
                    self.net,
                    id,
                    &manner,
                    &transport,
                    Purpose::Multiplexed(Box::default()),
                );
            }
        };
        self.connections.get(id).expect("the caller found it").attachment = Some(attachment);
    }
}

pub(super) fn runs_alone(action: &Action) -> bool {
    match action {
        Action::Respond(_) | Action::Refuse(_) => false,
        Action::Request(request, _) => {
            matches!(
                request,
                Request::RequestReply { .. } | Request::BrowseLetters { .. } | Request::List(_)
            )
        }
        _ => true,
    }
}
