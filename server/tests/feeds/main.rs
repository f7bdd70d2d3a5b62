//! Feeds, caches, patterns, filters and the shaping of output, through the real binary with two shards.

/// Makes three tests of a function that takes a [`reader::Transport`].
macro_rules! on_every_transport {
    ($test:ident) => {
        on_every_transport!($test: sse Sse, bare Bare, multiplexed Multiplexed);
    };
    ($test:ident: $($name:ident $transport:ident),*) => {
        mod $test {
            $(#[test]
            fn $name() {
                super::$test(crate::reader::Transport::$transport);
            })*
        }
    };
}

/// Leaves out the bare WebSocket, which has neither notices nor cursors.
macro_rules! on_transports_with_notices {
    ($test:ident) => {
        on_every_transport!($test: sse Sse, multiplexed Multiplexed);
    };
}

mod caches;
mod dropped_subjects;
mod extras;
mod feed_ids;
mod filtered_subscriptions;
mod golden;
mod helpers;
mod initial_state;
mod pattern_feeds;
mod pattern_subscriptions;
mod reader;
mod restarts;
mod resuming;
mod shaping;
mod slow_readers;
mod snapshot_route;
#[expect(dead_code, reason = "the durability tests use the rest")]
#[path = "../durability/support.rs"]
mod support;
