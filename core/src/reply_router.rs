//! Matches replies to requests.
//!
//! A request waits on the shard that its correlation id hashes to, so a reply from any connection
//! finds it. The request is registered before its event is published, so no reply can arrive too
//! early. Whoever started a request counts its memory against the user's account.

use std::collections::BTreeMap;

use crate::message::{Context, IfUnknown, Notice, Registration, Reply, ReplyCommand, ReturnTo};
use crate::tables::ChunkedMap;
use crate::timers::Timers;
use crate::{Answer, ApiError, Caller, ErrorCode, Millis, Name, Verb};

/// The work of ending a request, and of writing its answer.
const TIMEOUT_WORK: usize = 1000;

#[derive(Default)]
pub(crate) struct ReplyRouter {
    last_serial: u64,
    waiting: BTreeMap<u64, Waiting>,
    serials: ChunkedMap<Name, u64>,
    deadlines: Timers<u64>,
}

struct Waiting {
    request: Registration,
    deadline: Millis,
}

impl Waiting {
    /// A reply may come from the requester, or from anyone who could have received the request.
    fn accepts_reply_from(&self, caller: &Caller) -> bool {
        let Registration { requester, topic, subject, .. } = &self.request;
        caller.name() == requester.as_ref() || caller.may(Verb::Subscribe, topic, subject)
    }
}

impl ReplyRouter {
    pub(crate) fn handle(&mut self, command: ReplyCommand, cx: &mut Context) {
        match command {
            ReplyCommand::Register(registration) => self.register(*registration, cx),
            ReplyCommand::Published(serial, Ok(_)) => {
                if let Some(Waiting { request, .. }) = self.waiting.get(&serial) {
                    cx.notify(request.shard, Notice::Stored(request.request_id));
                }
            }
            ReplyCommand::Published(serial, error) => self.end(serial, error, cx),
            ReplyCommand::Reply(reply) => self.reply(reply, cx),
        }
    }

    fn reply(&mut self, reply: Box<Reply>, cx: &mut Context) {
        let serial = self.serials.get(&reply.correlation).copied();
        let serial = serial.filter(|serial| self.waiting[serial].accepts_reply_from(&reply.caller));
        match (serial, reply.if_unknown, cx.placement.relay()) {
            (Some(serial), ..) => self.end(serial, Ok(Answer::Reply(reply.event)), cx),
            (None, IfUnknown::Search, Some(relay)) => {
                return cx.reply_command(relay, ReplyCommand::Reply(reply));
            }
            (None, IfUnknown::Decline, _) => {}
            (None, ..) => cx.stats.replies_dropped.add(1),
        }
        cx.answer(reply.to, Ok(Answer::Count(serial.is_some().into())));
    }

    fn register(&mut self, request: Registration, cx: &mut Context) {
        let Registration { sequence, timeout_ms, shard, request_id, .. } = request;
        let topic = request.topic.clone();
        if let Err(error) = self.check_unique(&request.correlation) {
            cx.notify(shard, Notice::Registered { topic, sequence, to: None });
            return cx.notify(shard, Notice::Answer(request_id, Err(error)));
        }
        self.last_serial += 1;
        let (serial, deadline) = (self.last_serial, cx.now.steady.after(timeout_ms));
        self.serials.insert(request.correlation.clone(), serial);
        self.deadlines.insert(deadline, serial);
        self.waiting.insert(serial, Waiting { request, deadline });
        let to = Some(ReturnTo::ReplyRouter(cx.shard, serial));
        cx.notify(shard, Notice::Registered { topic, sequence, to });
    }

    fn check_unique(&self, correlation: &Name) -> Result<(), ApiError> {
        if self.serials.contains_key(correlation) {
            let message = "another request is waiting with this emcorrelationid";
            return Err(ApiError::new(ErrorCode::Conflict, message));
        }
        Ok(())
    }

    fn end(&mut self, serial: u64, answer: Result<Answer, ApiError>, cx: &mut Context) {
        if let Some(Waiting { request, deadline }) = self.waiting.remove(&serial) {
            self.serials.remove(&request.correlation);
            self.deadlines.remove(deadline, serial);
            cx.notify(request.shard, Notice::Answer(request.request_id, answer));
        }
    }

    pub(crate) fn deadline(&self) -> Option<Millis> {
        self.deadlines.deadline()
    }

    pub(crate) fn handle_timeout(&mut self, cx: &mut Context) {
        let slice = cx.background_slice();
        while !slice.is_over(&cx.stats)
            && let Some(serial) = self.deadlines.pop_due(cx.now.steady)
        {
            cx.stats.charge(TIMEOUT_WORK);
            cx.stats.requests_timed_out.add(1);
            let error = ApiError::new(ErrorCode::ReplyTimeout, "no reply came within timeoutMs");
            self.end(serial, Err(error), cx);
        }
    }

    pub(crate) fn drain(&mut self, cx: &mut Context) {
        while let Some(&serial) = self.waiting.keys().next() {
            self.end(serial, Err(ApiError::draining()), cx);
        }
    }
}
