//! A native connection as a publisher.
//!
//! The events of a frame go to the core in *runs*, each of which is one request. A run ends where the
//! topic changes, and at an event that is invalid or may be too large for a multicast line. So the same
//! frame always gives the same runs, and the core knows each of them again when it is resent.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use millrace_core::{
    Answer, ApiError, AttributeSet, Caller, EventBuf, Events, Name, Numbering, Parser, Request,
};
use millrace_protocol::native::{BATCH_EVENTS_MAX, Decoded, Decoder, Frame, Head, Malformed, Slot};
use ring::digest;

use crate::api::Framing;
use crate::session::{Context, Core};
use crate::transport::Transport;

/// Set in the tags of publishes, and in those of no other request.
const TAG_BIT: u64 = 1 << 63;

/// The work of decoding and checking an event, without its bytes.
const EVENT_WORK: usize = 100;
/// The same for an event that is refused, which takes the slow way to find out why.
const REFUSED_EVENT_WORK: usize = 4000;

pub(super) struct Publishes {
    decoder: Decoder,
    /// The head of the last event that was received.
    head: Head,
    checked: CheckedNames,
    answers: Answers,
    /// What the broker knows this publisher by.
    publisher: [u8; 16],
    /// The number after that of the last event that was received.
    next: u64,
}

/// The topics and attributes that have been used, each checked once.
#[derive(Default)]
struct CheckedNames {
    topics: HashMap<Slot, Name>,
    /// `None` is for attributes that have to be repaired, or refused, in each event.
    sets: HashMap<Slot, Option<Arc<AttributeSet>>>,
    memory_bytes: usize,
}

/// The runs that wait for their answers.
struct Answers {
    framing: Framing,
    /// Oldest first. The first has no answer yet.
    waiting: VecDeque<Waiting>,
    /// The tag of that one, without [`TAG_BIT`].
    first_tag: u64,
    /// Every event below this number has its answer, and the client has not been told.
    unreported_end: Option<u64>,
}

struct Waiting {
    numbers: Range<u64>,
    /// The end of the refused events that follow it, or else its own.
    covers_to: u64,
    is_answered: bool,
}

/// Consecutive events for one topic.
struct Run {
    topic_slot: Slot,
    topic: Name,
    first: u64,
    events: Events,
}

impl Publishes {
    pub(super) fn new(framing: Framing, chosen_id: [u8; 16], caller: &Caller) -> Self {
        // No user can pass for another's publisher, and have its events taken for resent ones.
        let user = caller.name().map(|name| [name.tenant().unwrap_or_default(), name.as_str()]);
        let [tenant, user] = user.unwrap_or_default().map(str::as_bytes);
        let hash = digest::digest(&digest::SHA256, &[&chosen_id, tenant, b"\0", user].concat());
        let publisher = *hash.as_ref().first_chunk().expect("the hash has 32 bytes");
        let (decoder, head, checked, waiting) = Default::default();
        let answers = Answers { framing, waiting, first_tag: 0, unreported_end: None };
        Self { decoder, head, checked, answers, publisher, next: 0 }
    }

    pub(super) fn has_tag(tag: u64) -> bool {
        tag & TAG_BIT != 0
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.decoder.memory_bytes()
            + self.checked.memory_bytes
            + self.answers.waiting.len() * size_of::<Waiting>()
    }

    pub(super) fn on_definition(
        &mut self,
        frame: Frame<'_>,
        cx: &Context<'_, impl Transport>,
    ) -> Result<(), Malformed> {
        let slots_before = self.decoder.slots();
        match frame {
            Frame::DefineText { slot, text } => self.decoder.define_text(slot, text)?,
            Frame::DefineAttributes { slot, attributes } => {
                self.decoder.define_attributes(slot, attributes)?
            }
            _ => {
                self.decoder.forget();
                self.checked = CheckedNames::default();
            }
        }
        cx.shard.pacing.charge(self.decoder.slots().abs_diff(slots_before));
        Ok(())
    }

    /// Starts the requests of one frame. An error is about the frame, and not about its events.
    pub(super) fn on_publish(
        &mut self,
        is_atomic: bool,
        (skip, unanswered): (u64, u64),
        mut bytes: &[u8],
        cx: &mut Context<'_, impl Transport>,
        core: &mut Core,
    ) -> Result<(), ApiError> {
        let first = self.next.checked_add(skip).filter(|first| *first < 1 << 63);
        let first = first.ok_or(Malformed("an event's number must be below 2^63"))?;
        let floor = first
            .checked_sub(unanswered)
            .ok_or(Malformed("more events are unanswered than there are"))?;
        let Self { decoder, head, checked, answers, publisher, next } = self;
        let submit =
            |run: Option<Run>, answers: &mut Answers, cx: &mut Context<'_, _>, core: &mut Core| {
                let Some(Run { topic, first, mut events, .. }) =
                    run.filter(|run| !run.events.is_empty())
                else {
                    return;
                };
                events.set_numbering(Numbering { publisher: *publisher, first, floor, is_atomic });
                let tag = answers.add(first..first + events.len() as u64);
                cx.charge_request(0);
                cx.shard.traffic().requests.add(1);
                cx.submit(tag, events.json_bytes() / 2, Request::Publish { topic, events }, core);
            };
        let (mut run, mut refusal, frame_bytes) = (None::<Run>, None, bytes.len());
        let mut bytes_left = cx.config.message_bytes_max();
        let mut is_last_alone = false;
        *next = first;
        cx.shard.pacing.charge(EVENT_WORK);
        while !bytes.is_empty() {
            let (event, number) = (decoder.decode(&mut bytes, head)?, *next);
            *next += 1;
            bytes_left = (bytes_left
                .checked_sub(event.expanded_bytes())
                .filter(|_| *next - first <= BATCH_EVENTS_MAX as u64))
            .ok_or(Malformed(
                "a frame has more than 512 events, or is too large with its names written out",
            ))?;
            cx.shard.pacing.charge(EVENT_WORK + event.expanded_bytes() / 2);
            if !is_atomic {
                let is_alone =
                    core.payload_limits().may_refuse(event.topic, event.expanded_bytes());
                let ends_run = std::mem::replace(&mut is_last_alone, is_alone) || is_alone;
                let ended = run.take_if(|run| ends_run || run.topic_slot != event.topic_slot);
                submit(ended, answers, cx, core);
            }
            let bytes_max = cx.config.event_bytes_max();
            let Err(error) = checked.add(
                &mut run,
                (number, &event),
                frame_bytes,
                &mut cx.shard.parser,
                bytes_max,
            ) else {
                continue;
            };
            cx.shard.pacing.charge(REFUSED_EVENT_WORK);
            if is_atomic {
                let message = format!("event at index {}: {error}", number - first);
                refusal.get_or_insert(ApiError::new(error.code, message));
            } else {
                submit(run.take(), answers, cx, core);
                answers.refuse_now(number..*next, &error, cx);
            }
        }
        match refusal {
            Some(error) => answers.refuse_now(first..*next, &error, cx),
            None => submit(run, answers, cx, core),
        }
        Ok(())
    }

    pub(super) fn on_answer(
        &mut self,
        tag: u64,
        answer: Result<Answer, ApiError>,
        cx: &mut Context<'_, impl Transport>,
    ) {
        let answers = &mut self.answers;
        let run = &mut answers.waiting[((tag & !TAG_BIT) - answers.first_tag) as usize];
        run.is_answered = true;
        if let Err(error) = answer {
            write_refused(answers.framing, run.numbers.clone(), &error, cx);
        }
        while let Some(run) = answers.waiting.pop_front_if(|run| run.is_answered) {
            (answers.first_tag, answers.unreported_end) =
                (answers.first_tag + 1, Some(run.covers_to));
        }
        answers.report_soon(cx);
    }

    /// Tells the client how far its events have been answered, unless it knows.
    pub(super) fn write_accepted(&mut self, cx: &mut Context<'_, impl Transport>) {
        self.answers.report(cx);
    }
}

impl CheckedNames {
    /// Checks an event and adds it to the run, which it begins if there is none.
    #[inline]
    fn add(
        &mut self,
        run: &mut Option<Run>,
        (number, event): (u64, &Decoded<'_>),
        frame_bytes: usize,
        parser: &mut Parser,
        bytes_max: usize,
    ) -> Result<(), ApiError> {
        let events = match run {
            Some(run) if run.topic_slot == event.topic_slot => &mut run.events,
            Some(_) => {
                return Err(ApiError::parameter(
                    "the events of an atomic batch must have one topic",
                ));
            }
            None => {
                let (topic, events) = (self.topic(event)?, Events::with_capacity(4 * frame_bytes));
                &mut run
                    .insert(Run { topic_slot: event.topic_slot, topic, first: number, events })
                    .events
            }
        };
        let set = self.sets.entry(event.shared_slot).or_insert_with(|| {
            let set = AttributeSet::new(event.shared.iter());
            self.memory_bytes += 64 + set.as_ref().map_or(0, AttributeSet::memory_bytes);
            set.map(Arc::new)
        });
        match set {
            Some(set) => events.push_binary(parser, set, event.unshared(), event.data, bytes_max),
            None => EventBuf::from_attributes(parser, event.attributes(), event.data, bytes_max)
                .map(|it| events.push(&it)),
        }
    }

    fn topic(&mut self, event: &Decoded<'_>) -> Result<Name, ApiError> {
        if let Some(topic) = self.topics.get(&event.topic_slot) {
            return Ok(topic.clone());
        }
        let topic = Name::topic(event.topic)?;
        self.memory_bytes += 96 + event.topic.len();
        self.topics.insert(event.topic_slot, topic.clone());
        Ok(topic)
    }
}

impl Answers {
    /// Returns the tag for a run's request.
    fn add(&mut self, numbers: Range<u64>) -> u64 {
        self.waiting.push_back(Waiting { covers_to: numbers.end, numbers, is_answered: false });
        TAG_BIT | (self.first_tag + self.waiting.len() as u64 - 1)
    }

    /// Refuses the latest events, for which no request was started.
    fn refuse_now(
        &mut self,
        numbers: Range<u64>,
        error: &ApiError,
        cx: &mut Context<'_, impl Transport>,
    ) {
        cx.observe_error(error, true);
        write_refused(self.framing, numbers.clone(), error, cx);
        match self.waiting.back_mut() {
            Some(last) => last.covers_to = numbers.end,
            None => self.unreported_end = Some(numbers.end),
        }
        self.report_soon(cx);
    }

    /// While more answers may come in this turn, one frame at its end covers them all.
    fn report_soon(&mut self, cx: &mut Context<'_, impl Transport>) {
        match self.unreported_end {
            Some(_) if self.waiting.is_empty() => self.report(cx),
            Some(_) => cx.shard.schedule(cx.conn),
            None => {}
        }
    }

    fn report(&mut self, cx: &mut Context<'_, impl Transport>) {
        if let Some(end) = self.unreported_end.take() {
            cx.write_now(|out| self.framing.write_frame(out, Frame::Accepted { end }));
        }
    }
}

fn write_refused(
    framing: Framing,
    numbers: Range<u64>,
    error: &ApiError,
    cx: &mut Context<'_, impl Transport>,
) {
    let (first, count) = (numbers.start, numbers.end - numbers.start);
    cx.write_now(|out| {
        framing.write_frame(out, Frame::Refused { first, count, failure: error.into() })
    });
}
