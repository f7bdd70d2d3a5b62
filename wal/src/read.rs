//! Reads one topic's events in offset order.

use std::sync::Arc;

use rkyv::rend::u32_le;

use crate::index::Run;
use crate::segment::{Segment, Writer};
use crate::{Corruption, Offset, Position, StoredEvent};

/// A request for the next events of a topic.
///
/// The answer has at least one event if the log holds any that match. Its offsets rise, and skip
/// only what the log no longer holds.
#[derive(Clone, Debug)]
pub struct ReadRequest {
    /// The topic's key.
    pub topic: Arc<str>,
    /// The first offset to return.
    pub from: Offset,
    /// Events that arrived before this Unix time are skipped.
    pub not_before_ms: u64,
    /// Segments that end before this position are not searched. Zero is always safe.
    pub hint: Position,
    /// The most events to return.
    pub events_max: usize,
    /// The answer ends with the event that reaches this many stored bytes.
    pub bytes_max: usize,
}

impl ReadRequest {
    /// Reads sealed segments, which may wait for the disk. If corruption follows some valid events,
    /// those are returned, and the next read reports it.
    pub(crate) fn read_sealed(
        &self,
        sealed: &[Arc<Segment>],
    ) -> Result<Vec<StoredEvent>, Corruption> {
        let mut collector = Collector::new(self);
        let start = sealed.partition_point(|segment| segment.id.segment < self.hint.segment());
        for segment in &sealed[start..] {
            let result = segment.index().and_then(|index| {
                let runs = index.runs(&self.topic, collector.next);
                collector.collect_runs(runs, |at| segment.event(at as usize))
            });
            match result {
                Err(corruption) if collector.events.is_empty() => return Err(corruption),
                Ok(()) if !collector.is_full() => {}
                _ => break,
            }
        }
        Ok(collector.events)
    }

    /// Reads the active segment, which this process wrote and so need not check.
    pub(crate) fn read_active(&self, writer: &Writer) -> Vec<StoredEvent> {
        let mut collector = Collector::new(self);
        let Ok(()) = collector.collect_runs(writer.index().runs(&self.topic), |at| {
            Ok::<_, std::convert::Infallible>(writer.event(at))
        });
        collector.events
    }
}

struct Collector<'a> {
    query: &'a ReadRequest,
    events: Vec<StoredEvent>,
    bytes: usize,
    next: u64,
}

impl<'a> Collector<'a> {
    fn new(query: &'a ReadRequest) -> Self {
        Self { query, events: Vec::new(), bytes: 0, next: query.from.0 }
    }

    fn is_full(&self) -> bool {
        self.events.len() >= self.query.events_max || self.bytes >= self.query.bytes_max
    }

    fn collect_runs<'r, E>(
        &mut self,
        runs: impl Iterator<Item = Run<'r>>,
        event_at: impl Fn(u32) -> Result<StoredEvent, E>,
    ) -> Result<(), E> {
        for run in runs {
            let skipped =
                usize::try_from(self.next.saturating_sub(run.first)).unwrap_or(usize::MAX);
            let mut frame_starts = run.frame_starts.get(skipped..).unwrap_or_default();
            if self.events.is_empty() {
                frame_starts =
                    &frame_starts[count_older(frame_starts, self.query.not_before_ms, &event_at)..];
            }
            for at in frame_starts {
                if self.is_full() {
                    return Ok(());
                }
                let event = event_at(at.into())?;
                self.next = event.offset().next().0;
                self.bytes += event.stored_bytes();
                self.events.push(event);
            }
        }
        Ok(())
    }
}

/// Counts the events at `frame_starts` that arrived before `not_before_ms`. A corrupt one counts as
/// new enough, so that it is reported or kept, and never skipped.
pub(crate) fn count_older<E>(
    frame_starts: &[u32_le],
    not_before_ms: u64,
    event_at: impl Fn(u32) -> Result<StoredEvent, E>,
) -> usize {
    if not_before_ms == 0 {
        return 0;
    }
    frame_starts.partition_point(|at| {
        event_at(at.into()).is_ok_and(|event| event.arrival_ms() < not_before_ms)
    })
}
