//! Numbers events, gathers them into batches, and keeps each batch until it has been answered.
//!
//! A batch is resent whole. So its outcomes are reported only once all of it has been answered: an
//! event that one connection has refused may still be stored by the next.

use std::collections::VecDeque;
use std::ops::Range;

use millrace_protocol::Value;
use millrace_protocol::native::{
    AttributeListBuf, BATCH_EVENTS_MAX, Block, Encoder, EventFields, Frame, Head, Id, Slot, Welcome,
};

use crate::{Error, Event, Incoming};

/// A batch ends at this size, with its names written out. Larger ones would gain nothing.
const BATCH_BYTES: usize = 256 << 10;
/// How much memory is kept for later batches.
const SPARE_BYTES_MAX: usize = 16 << 20;

/// What every broker allows. It holds until the first has said more.
const FIRST_LIMITS: Welcome = Welcome {
    version: 1,
    remembers_numbers: false,
    frame_bytes_max: 2 << 20,
    credit_frames: 1000,
    credit_bytes: 4 << 20,
    keepalive_ms: 0,
};

pub(super) struct Publisher {
    id: [u8; 16],
    /// An event that has no id of its own gets this and a count.
    id_prefix: String,
    ids_made: u64,
    limits: Welcome,
    encoder: Encoder,
    /// The number of the next event.
    next: u64,
    /// The events that have no outcome yet, oldest first.
    batches: VecDeque<Batch>,
    batches_bytes: usize,
    /// Whether the last batch takes more events.
    is_open: bool,
    spare: Vec<Block>,
    spare_bytes: usize,
    /// Every event below this number has had its outcome reported.
    reported: u64,
    /// The refusals of this connection that have not been reported, in the order of their numbers.
    refusals: VecDeque<(Range<u64>, Error)>,
    wire: Wire,
}

struct Batch {
    first: u64,
    block: Block,
    is_atomic: bool,
    times_sent: u32,
}

/// What the present connection has been sent.
#[derive(Default)]
struct Wire {
    batches: usize,
    slots: usize,
    must_forget: bool,
    head: Head,
    next: u64,
}

impl Batch {
    fn end(&self) -> u64 {
        self.first + self.block.len() as u64
    }
}

impl Default for Publisher {
    fn default() -> Self {
        let random = || getrandom::u64().expect("the system has random numbers");
        let id = (u128::from(random()) << 64 | u128::from(random())).to_le_bytes();
        let id_prefix = format!("{:016x}-", random());
        let (ids_made, encoder, next, batches, batches_bytes, is_open) = Default::default();
        let (spare, spare_bytes, reported, refusals, wire) = Default::default();
        let limits = FIRST_LIMITS;
        Self {
            id,
            id_prefix,
            ids_made,
            limits,
            encoder,
            next,
            batches,
            batches_bytes,
            is_open,
            spare,
            spare_bytes,
            reported,
            refusals,
            wire,
        }
    }
}

impl Publisher {
    pub(super) fn id(&self) -> [u8; 16] {
        self.id
    }

    pub(super) fn frame_bytes_max(&self) -> usize {
        self.limits.frame_bytes_max as usize
    }

    /// The numbers of the events that have no outcome yet.
    pub(super) fn unanswered(&self) -> Range<u64> {
        self.reported..self.next
    }

    /// Adds events to the last batch, or to a new one. Returns their numbers.
    #[inline]
    pub(super) fn publish(
        &mut self,
        topic: &str,
        events: &[Event<'_>],
        is_atomic: bool,
    ) -> Result<Range<u64>, Error> {
        let (mut bytes, mut has_short_names) = (0, true);
        for event in events {
            let fields = fields_of(topic, event, &self.id_prefix, 0);
            (bytes, has_short_names) =
                (bytes + fields.expanded_bytes_max(), has_short_names & fields.has_short_names());
        }
        if !has_short_names
            || bytes > self.frame_bytes_max()
            || !(1..=BATCH_EVENTS_MAX).contains(&events.len())
        {
            return Err(self.too_large(has_short_names));
        }
        let has_room = |last: &Batch| {
            last.block.len() < BATCH_EVENTS_MAX
                && last.block.expanded_bytes() + bytes <= BATCH_BYTES
        };
        let joins_last = self.is_open && !is_atomic && self.batches.back().is_some_and(has_room);
        let frames = self.batches.len() + usize::from(!joins_last);
        let has_credit = frames <= self.limits.credit_frames as usize
            && self.batches_bytes + bytes <= self.limits.credit_bytes as usize;
        // The unanswered batches need their names, so those are forgotten only when there are none.
        let has_slots = self.encoder.has_room_for(events.len(), bytes);
        if !(self.batches.is_empty() || (has_credit && has_slots)) {
            return Err(Error::Full);
        }
        if !has_slots {
            self.encoder.forget();
            (self.wire.slots, self.wire.must_forget) = (0, true);
            self.encoder
                .has_room_for(events.len(), bytes)
                .then_some(())
                .ok_or_else(|| self.too_large(true))?;
        }
        if !joins_last {
            let mut block = self.spare.pop().unwrap_or_default();
            self.spare_bytes -= block.memory_bytes();
            block.clear();
            self.batches.push_back(Batch { first: self.next, block, is_atomic, times_sent: 0 });
            self.is_open = !is_atomic;
        }
        let block = &mut self.batches.back_mut().expect("there is one now").block;
        self.batches_bytes -= block.expanded_bytes();
        for event in events {
            self.ids_made += 1;
            self.encoder.encode(&fields_of(topic, event, &self.id_prefix, self.ids_made), block);
        }
        self.batches_bytes += block.expanded_bytes();
        self.next += events.len() as u64;
        Ok(self.next - events.len() as u64..self.next)
    }

    #[cold]
    fn too_large(&self, has_short_names: bool) -> Error {
        Error::Invalid(match has_short_names {
            true => format!(
                "one publish may have 1 to {BATCH_EVENTS_MAX} events, and {} bytes",
                self.frame_bytes_max()
            ),
            false => "a topic, a subject, an id and a template may each have 65,535 bytes".into(),
        })
    }

    /// Writes out all attributes of an event that is sent by itself. `id` is a buffer.
    pub(super) fn write_attributes(
        &mut self,
        event: &Event<'_>,
        id: &mut String,
        out: &mut AttributeListBuf,
    ) {
        self.ids_made += 1;
        id.clear();
        fields_of("", event, &self.id_prefix, self.ids_made).id.write(id);
        out.clear();
        [event.shared, event.own].into_iter().for_each(|list| out.append(list));
        let time = event.time.and_then(|time| self.encoder.write_time(time));
        for (name, text) in [("id", Some(&**id)), ("subject", event.subject), ("time", time)] {
            text.into_iter().for_each(|text| out.push(name, Value::Text(text)));
        }
    }

    /// Appends the batches that this connection has not been sent, and the names that they need.
    #[inline]
    pub(super) fn write(&mut self, out: &mut Vec<u8>) {
        let Self { batches, wire, encoder, .. } = self;
        let Some(floor) =
            batches.front().map(|oldest| oldest.first).filter(|_| wire.batches < batches.len())
        else {
            return;
        };
        if std::mem::take(&mut wire.must_forget) {
            Frame::Forget.write(out);
        }
        (wire.slots..encoder.slots()).for_each(|slot| encoder.definition(slot as Slot).write(out));
        for batch in batches.range_mut(wire.batches..) {
            let (is_atomic, skip, unanswered) =
                (batch.is_atomic, batch.first - wire.next, batch.first - floor);
            batch.block.write_start(
                Frame::Publish { is_atomic, skip, unanswered, events: &[] },
                &mut wire.head,
                out,
            );
            out.extend_from_slice(batch.block.body());
            (wire.next, batch.times_sent) = (batch.end(), batch.times_sent.saturating_add(1));
        }
        (wire.batches, wire.slots, self.is_open) = (batches.len(), encoder.slots(), false);
    }

    pub(super) fn on_refused(&mut self, numbers: Range<u64>, error: Error) {
        let index = self.refusals.partition_point(|(other, _)| other.start < numbers.start);
        self.refusals.insert(index, (numbers, error));
    }

    /// The next outcome, now that all events below `answered` have had their answers.
    pub(super) fn pop_outcome(&mut self, answered: u64) -> Option<Incoming<'static>> {
        let batch =
            self.batches.front().filter(|it| self.wire.batches > 0 && it.end() <= answered)?;
        let (end, result) = match self
            .refusals
            .pop_front_if(|(numbers, _)| numbers.start <= self.reported)
        {
            // These are refused before the broker looks whether it has the events already.
            Some((numbers, error))
                if batch.times_sent > 1
                    && !matches!(
                        error.code(),
                        Some("invalid_event" | "invalid_json" | "invalid_parameter" | "too_large")
                    ) =>
            {
                (
                    numbers.end,
                    Err(Error::OutcomeUnknown(format!("the events were resent, and {error}"))),
                )
            }
            Some((numbers, error)) => (numbers.end, Err(error)),
            None => (self.refusals.front().map_or(u64::MAX, |(numbers, _)| numbers.start), Ok(())),
        };
        let numbers = self.reported..end.clamp(self.reported, batch.end());
        self.reported = numbers.end;
        if numbers.end == batch.end() {
            self.pop_batch();
            self.wire.batches -= 1;
        }
        Some(Incoming::Published(numbers, result))
    }

    fn pop_batch(&mut self) {
        let Some(Batch { block, .. }) = self.batches.pop_front() else { return };
        self.batches_bytes -= block.expanded_bytes();
        if self.spare_bytes + block.memory_bytes() <= SPARE_BYTES_MAX {
            self.spare_bytes += block.memory_bytes();
            self.spare.push(block);
        }
    }

    /// Returns the outcome of the events that cannot be resent to this broker.
    pub(super) fn on_welcome(&mut self, welcome: Welcome) -> Option<Incoming<'static>> {
        self.limits = welcome;
        self.give_up_unless_remembered()
    }

    /// Returns the outcome of the events that the broker would not know again.
    pub(super) fn on_disconnected(&mut self) -> Option<Incoming<'static>> {
        self.refusals.clear();
        self.wire = Wire::default();
        self.give_up_unless_remembered()
    }

    fn give_up_unless_remembered(&mut self) -> Option<Incoming<'static>> {
        (!self.limits.remembers_numbers).then_some(())?;
        self.give_up(
            "the connection was lost, and a broker with a backend would store resent events twice",
        )
    }

    /// Drops the batches that earlier connections have been sent, and returns their outcome.
    pub(super) fn give_up(&mut self, reason: &str) -> Option<Incoming<'static>> {
        let first = self.reported;
        while let Some(batch) =
            self.batches.front().filter(|it| it.times_sent > 0 && self.wire.batches == 0)
        {
            self.reported = batch.end();
            self.pop_batch();
        }
        (first < self.reported).then(|| {
            Incoming::Published(first..self.reported, Err(Error::OutcomeUnknown(reason.into())))
        })
    }
}

#[inline]
fn fields_of<'a>(
    topic: &'a str,
    event: &Event<'a>,
    id_prefix: &'a str,
    count: u64,
) -> EventFields<'a> {
    let Event { shared, id, subject, time, own, data } = *event;
    let id = id.map_or(Id::Numbered(id_prefix, count), Id::of);
    EventFields { topic, id, subject, time, shared, own, data, place: None }
}
