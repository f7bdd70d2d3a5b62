//! Which unsettled events of a group have changed since its progress was stored.
//!
//! A small window is stored whole, and nothing is noted for it. A large one is stored by its changes,
//! so that no record takes long to make, however many events are in flight.

use millrace_wal::Offset;
use millrace_wal::record::Span;

pub(super) struct Unsaved {
    /// In the order of the changes. Spans may overlap.
    spans: Vec<Span>,
    /// How many offsets the spans have, counting those twice that are in two.
    count: usize,
    /// The `next` that was stored last.
    pub(super) saved_next: Offset,
}

impl Unsaved {
    pub(super) fn new(saved_next: Offset) -> Box<Self> {
        Box::new(Self { spans: Vec::new(), count: 0, saved_next })
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn add(&mut self, Offset(offset): Offset) {
        match self.spans.last_mut() {
            Some(span) if span.last == offset => return,
            Some(span) if span.last == offset - 1 => span.last = offset,
            _ => self.spans.push(Span { first: offset, last: offset }),
        }
        self.count += 1;
    }

    /// Has the next record replace all that was stored from this offset on, where the window has nothing.
    pub(super) fn add_all_from(&mut self, first: Offset) {
        self.spans.push(Span { first: first.0, last: u64::MAX });
        self.count += 1;
    }

    /// The changed offsets and those of `more`, in rising order and each once.
    pub(super) fn spans(&self, more: Option<Span>) -> Vec<Span> {
        let mut spans = Vec::from_iter(self.spans.iter().copied().chain(more));
        spans.sort_unstable_by_key(|span| span.first);
        spans.dedup_by(|later, earlier| {
            let touches = later.first <= earlier.last.saturating_add(1);
            earlier.last = if touches { earlier.last.max(later.last) } else { earlier.last };
            touches
        });
        spans
    }
}
