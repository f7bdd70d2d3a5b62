//! Measures what some code costs, without a clock and without the code's help.
//!
//! Linking this crate replaces the allocator with one that counts. `sim/count-blocks` also has the
//! compiler put a call into each basic block of the other crates, which is why this one stands alone.
//! All counts are for the calling thread.

mod hooks;

use std::backtrace::Backtrace;
use std::cell::{Cell, RefCell};
use std::fmt;

/// Whether the crates were built by `sim/count-blocks`. Otherwise [`Cost::blocks`] stays zero.
pub const COUNTS_BLOCKS: bool = cfg!(counts_blocks);

/// The work that some code has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Basic blocks run. One takes about a nanosecond.
    pub blocks: u64,
    /// Allocations and frees.
    pub allocator_calls: u64,
    /// Bytes allocated. They show the copying of a large table, which takes few blocks.
    pub bytes: u64,
}

/// A cost beyond its limit.
pub struct Overrun {
    /// The whole cost.
    pub cost: Cost,
    /// The limit that it passed.
    pub limit: Cost,
    /// Where the code was as it passed the limit.
    place: Backtrace,
}

/// A count, and the value at which the place is noted.
struct Counter {
    value: Cell<u64>,
    limit: Cell<u64>,
}

thread_local! {
    static BLOCKS: Counter = const { Counter::new() };
    static ALLOCATOR_CALLS: Counter = const { Counter::new() };
    static BYTES: Counter = const { Counter::new() };
    static HEAP_BYTES: Cell<i64> = const { Cell::new(0) };
    static PEAK_HEAP_BYTES: Cell<i64> = const { Cell::new(0) };
    static PLACE: RefCell<Option<Backtrace>> = const { RefCell::new(None) };
}

impl Cost {
    const UNLIMITED: Self = Self { blocks: u64::MAX, allocator_calls: u64::MAX, bytes: u64::MAX };

    /// Combines each count with the same one of `other`.
    #[must_use]
    pub fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            blocks: combine(self.blocks, other.blocks),
            allocator_calls: combine(self.allocator_calls, other.allocator_calls),
            bytes: combine(self.bytes, other.bytes),
        }
    }
}

impl Counter {
    const fn new() -> Self {
        Self { value: Cell::new(0), limit: Cell::new(u64::MAX) }
    }

    fn add(&self, amount: u64) {
        self.value.set(self.value.get() + amount);
        if self.value.get() > self.limit.get() {
            note_place();
        }
    }
}

/// Runs `work`, and returns what it cost. Calls do not nest.
pub fn measure(limit: Cost, work: impl FnOnce()) -> Result<Cost, Overrun> {
    restart(Cost::default(), limit);
    work();
    let cost = restart(Cost::default(), Cost::UNLIMITED);
    PLACE.take().map_or(Ok(cost), |place| Err(Overrun { cost, limit, place }))
}

/// The bytes that this thread has allocated, less those that it has freed.
pub fn heap_bytes() -> i64 {
    HEAP_BYTES.get()
}

/// Runs `work`, and also returns the most that [`heap_bytes`] was meanwhile.
pub fn with_peak<T>(work: impl FnOnce() -> T) -> (T, i64) {
    PEAK_HEAP_BYTES.set(heap_bytes());
    (work(), PEAK_HEAP_BYTES.get())
}

/// Sets the counts and their limits, and returns the counts that there were.
fn restart(from: Cost, limit: Cost) -> Cost {
    let swap = |counter: &Counter, from, limit| {
        counter.limit.set(limit);
        counter.value.replace(from)
    };
    Cost {
        blocks: BLOCKS.with(|it| swap(it, from.blocks, limit.blocks)),
        allocator_calls: ALLOCATOR_CALLS
            .with(|it| swap(it, from.allocator_calls, limit.allocator_calls)),
        bytes: BYTES.with(|it| swap(it, from.bytes, limit.bytes)),
    }
}

/// The limits are lifted first, since a backtrace allocates.
#[cold]
fn note_place() {
    let cost = restart(Cost::default(), Cost::UNLIMITED);
    PLACE.set(Some(Backtrace::force_capture()));
    restart(cost, Cost::UNLIMITED);
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { blocks, allocator_calls, bytes } = self;
        write!(f, "{blocks} blocks, {allocator_calls} allocator calls and {bytes} bytes")
    }
}

impl fmt::Display for Overrun {
    /// Shows the broker's own functions, from the innermost out.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, where the limit is {}", self.cost, self.limit)?;
        let place = self.place.to_string();
        let functions = place.lines().filter_map(|line| Some(line.split_once(": ")?.1));
        functions
            .filter(|name| ["millrace_core", "millrace_wal"].iter().any(|it| name.contains(it)))
            .try_for_each(|name| write!(f, "\n    in {name}"))
    }
}
