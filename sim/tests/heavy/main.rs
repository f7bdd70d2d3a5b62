//! Heavy clients on the real core, each beside a bystander.
//!
//! A scenario is a script that takes a size. It is run at two sizes, and no turn at the larger may
//! cost much more than the longest at the smaller. A walk that is not cut into slices therefore
//! fails, whether or not it charges its work. The heap is compared with what the broker has counted.

/// Declares a test for each script, with the changes that it makes to the usual settings.
macro_rules! scenarios {
    ($($(#[$meta:meta])* fn $name:ident($run:ident, $size:ident $(, $key:ident = $value:expr)*) $script:block)*) => {$(
        #[test]
        $(#[$meta])*
        fn $name() {
            #[allow(unused_variables, reason = "few settings depend on the size")]
            let config = |$size: usize| millrace_core::Config { $($key: $value,)* ..crate::usual_config() };
            crate::check(config, |$run, $size| $script);
        }
    )*};
}

mod bystander;
mod client;
mod feeds;
mod memory;
mod process;
mod requests;
mod run;
mod self_check;
mod subscriptions;
mod topics;

use millrace_core::Config;
use millrace_meter::{COUNTS_BLOCKS, Cost};
use millrace_sim::TURN_COST_MAX;

use crate::run::Run;

/// The build that counts blocks is optimised, so it can afford sizes that show a cheap walk.
const SIZES: [usize; 2] = if COUNTS_BLOCKS { [4000, 32_000] } else { [500, 4000] };

/// How much a turn may cost beyond twice the longest at the smaller size. A few slices fit, since
/// the smaller size may not fill them.
const SLACK: Cost = Cost { blocks: 150_000, allocator_calls: 4000, bytes: 512 << 10 };

/// The times are short, so that each run can end with all of them passing.
fn usual_config() -> Config {
    Config {
        sync_interval_ms: Some(50),
        segment_bytes: 4 << 20,
        retention_bytes: 1 << 30,
        retention_ms: 5000,
        ack_timeout_ms: 3000,
        idle_expiry_ms: 12_000,
        cache_expiry_ms: 4000,
        topics_max: 1_000_000,
        cache_bytes: 128 << 10,
        subjects_memory_bytes: 128 << 10,
        ..Config::example()
    }
}

fn check(config: impl Fn(usize) -> Config, script: impl Fn(&mut Run, usize)) {
    let mut limit = TURN_COST_MAX;
    let mut faults = String::new();
    for size in SIZES {
        let mut run = Run::start(config(size), limit);
        script(&mut run, size);
        let report = run.finish();
        println!("size {size}: the longest turns cost {}", report.longest);
        faults.extend(report.faults.iter().map(|fault| format!("\nsize {size}, {fault}")));
        let allowed = report.longest.zip(SLACK, |longest, slack| 2 * longest + slack);
        limit = allowed.zip(TURN_COST_MAX, u64::min);
    }
    assert!(faults.is_empty(), "{faults}");
}
