//! Publishes a will, one step at a time. A step that fails for a passing reason is tried again.

use super::{State, Wills, event_of};
use crate::message::{
    Context, Notice, PublishProgress, ReturnTo, StaleCursor, StaleScan, WillCommand, Write,
};
use crate::store::Store;
use crate::store::commit_log::CommitLog;
use crate::{Answer, ApiError, Caller, LogId, Step, Verb};

const RETRY_MS: u64 = 1000;

/// The work of starting a step.
const STEP_WORK: usize = 2000;

pub(super) struct Publishing {
    caller: Caller,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Event,
    /// The stale subjects are marked from here on. `next` is where the step under way ends.
    Marking {
        from: Option<StaleCursor>,
        next: Option<StaleCursor>,
    },
    Removal,
}

impl Wills {
    /// Makes a will due. Without a caller, its user is gone.
    pub(super) fn begin_publishing(&mut self, id: u64, caller: Option<Caller>, cx: &Context) {
        let Some(mut will) = self.take(id) else { return };
        let caller = caller.unwrap_or_else(|| Caller::default().without_rights());
        will.state = State::Publishing(Publishing { caller, stage: Stage::Event });
        self.insert(will);
        self.timers.insert(cx.now.steady, id);
    }

    /// Starts a slice of the steps that are due.
    pub(in crate::store) fn step(&mut self, log: &mut CommitLog, cx: &mut Context) -> Step {
        if !std::mem::replace(&mut self.has_begun_grace, true) {
            let due = cx.now.steady.after(self.broker.config.will_grace_ms);
            self.all.keys().for_each(|id| _ = self.timers.insert(due, *id));
        }
        let slice = cx.background_slice();
        while let Some(id) = self.timers.pop_due(cx.now.steady) {
            self.start_step(id, log, cx);
            if slice.is_over(&cx.stats) {
                return Step::More;
            }
        }
        Step::Done
    }

    fn start_step(&mut self, id: u64, log: &mut CommitLog, cx: &mut Context) {
        cx.stats.charge(STEP_WORK);
        let Some(will) = self.all.get(&id) else { return };
        let (topic, to) = (will.topic.clone(), ReturnTo::Will(self.log, id));
        let (caller, stage) = match &will.state {
            State::Publishing(Publishing { stage: Stage::Removal, .. }) => {
                if self.append_removals(&[id], None, log.wal_mut()).is_err() {
                    self.timers.insert(cx.now.steady.after(RETRY_MS), id);
                }
                return;
            }
            // The next start goes on with it.
            _ if log.is_closing() => return,
            State::Publishing(Publishing { caller, stage }) => (caller.clone(), *stage),
            // Its publisher may have come back to another instance.
            State::Recovered if cx.placement.relay().is_some() => {
                return cx
                    .will_command(LogId::REMOTE, WillCommand::Find(topic, will.publisher, to));
            }
            State::Recovered => return cx.answer(to, Ok(Answer::Count(0))),
            State::Connected(_) => return,
        };
        let event = event_of(&will.record);
        cx.stats.charge(event.json_len());
        let write = match stage {
            Stage::Marking { from, .. } => {
                let [source, event_id] = ["source", "id"]
                    .map(|name| event.text_attribute(name).unwrap_or_default().into());
                let scan = StaleScan {
                    topic: topic.clone(),
                    will: (self.log, id),
                    source,
                    event_id,
                    caller,
                    cursor: from,
                    read: None,
                };
                Write::MarkStale(Box::new(scan))
            }
            _ if let Err(error) = caller.check_events(Verb::Publish, &topic, (&event).into()) => {
                return cx.answer(to, Err(error));
            }
            _ => {
                let progress = PublishProgress { is_own: true, ..PublishProgress::default() };
                Write::Publish { topic: topic.clone(), events: event.into(), caller, progress }
            }
        };
        cx.write(cx.placement.log_of(&topic), write, to);
    }

    fn on_answer(&mut self, id: u64, answer: Result<Answer, ApiError>, cx: &mut Context) {
        let Some(will) = self.all.get_mut(&id) else { return };
        let stage = match &mut will.state {
            State::Publishing(publishing) => &mut publishing.stage,
            State::Recovered if matches!(answer, Ok(Answer::Count(1..))) => {
                let mut will = self.take(id).expect("it was just found");
                will.state = State::Publishing(Publishing {
                    caller: Caller::default(),
                    stage: Stage::Removal,
                });
                self.insert(will);
                self.timers.insert(cx.now.steady, id);
                return;
            }
            State::Recovered => {
                let login = will.record.login.clone();
                return cx.notify(cx.shard, Notice::WillLogin { log: self.log, id, login });
            }
            State::Connected(_) => return,
        };
        match &answer {
            Err(error) if matches!(error.status(), 429 | 500..) => {
                self.timers.insert(cx.now.steady.after(RETRY_MS), id);
                return;
            }
            Err(error) => {
                tracing::warn!(topic = ?will.topic, %error, "a will cannot be published");
                cx.stats.wills_dropped.add(1);
            }
            Ok(_) => cx.stats.wills_published.add(matches!(stage, Stage::Event).into()),
        }
        *stage = match *stage {
            Stage::Event if will.record.marks_stale => Stage::Marking { from: None, next: None },
            Stage::Marking { next: from @ Some(_), .. } => Stage::Marking { from, next: None },
            _ => Stage::Removal,
        };
        self.timers.insert(cx.now.steady, id);
    }
}

impl Store {
    pub(in crate::store) fn on_will_command(&mut self, command: WillCommand, cx: &mut Context) {
        let wills = &mut self.wills;
        match command {
            WillCommand::Login(id, caller) => wills.begin_publishing(id, caller, cx),
            WillCommand::Marking(id, cursor) => {
                if let Some(State::Publishing(Publishing {
                    stage: Stage::Marking { next, .. },
                    ..
                })) = wills.all.get_mut(&id).map(|will| &mut will.state)
                {
                    *next = cursor;
                }
            }
            WillCommand::Answered(id, answer) => wills.on_answer(id, answer, cx),
            WillCommand::Find(..) => unreachable!("that goes to the relay"),
        }
    }
}
