//! The most that one turn of a shard may cost.

use millrace_meter::Cost;

/// No turn costs more than this, whatever the clients do. Each count is a millisecond or two.
pub const TURN_COST_MAX: Cost = Cost { blocks: 2_000_000, allocator_calls: 30_000, bytes: 4 << 20 };
