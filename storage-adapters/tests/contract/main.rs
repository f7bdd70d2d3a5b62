//! What every [`Backend`](millrace_storage_adapters::Backend) must do, checked against real servers.
//!
//! ```sh
//! eval "$(scripts/test-servers start rocketmq)"
//! cargo test -p millrace-storage-adapters --test contract -- --ignored rocketmq
//! ```
//!
//! The tests named `fault_*` kill and pause the server, so it must be the script's. With one of your
//! own, add `--skip fault_`.

#![cfg(any(feature = "kafka", feature = "rocketmq"))]

mod faults;
mod harness;
mod reading;
#[path = "../support/mod.rs"]
mod support;
mod writing;

/// Makes a module with the whole suite for one [`harness::Target`].
macro_rules! contract {
    ($module:ident, $reason:literal, $target:expr) => {
        mod $module {
            use crate::harness::Target;

            const SUBJECT: Target = $target;

            contract! { @tests $reason,
                writing::events_come_back_unchanged_from_where_they_were_stored,
                writing::each_key_keeps_its_order_across_writes,
                writing::an_oversized_event_fails_alone,
                writing::a_topic_without_a_legal_name_is_invalid,
                writing::the_list_has_the_topics_of_the_namespace,
                reading::a_tail_awaits_its_topic_and_does_not_create_it,
                reading::a_tail_starts_at_a_time,
                reading::a_tail_starts_at_records,
                reading::a_position_beyond_the_end_starts_over,
                reading::a_backlog_comes_in_bounded_reports,
                reading::an_unreadable_record_is_counted_and_skipped,
                reading::a_tail_that_is_not_advanced_stops_no_other,
                reading::a_later_run_gets_what_was_not_stored,
                reading::an_ended_tail_reports_no_more_events,
                reading::many_tails_share_few_threads,
                faults::fault_down_at_start,
                faults::fault_killed_while_writing,
                faults::fault_hanging,
                faults::fault_back_without_its_data,
            }
        }
    };
    (@tests $reason:literal, $($file:ident::$test:ident,)*) => {$(
        #[test]
        #[ignore = $reason]
        fn $test() {
            crate::$file::$test(&SUBJECT);
        }
    )*};
}

#[cfg(feature = "rocketmq")]
macro_rules! rocketmq {
    ($consume:ident) => {{
        use millrace_storage_adapters::rocketmq::{Config, Consume, connect};
        Target {
            server: "rocketmq",
            keeps_positions: matches!(Consume::$consume, Consume::Pop),
            connect: |address, options, reporter| {
                let (name_servers, consume) = (vec![address], Consume::$consume);
                connect(Config { name_servers, consume, ..Config::default() }, options, reporter)
                    .unwrap()
            },
        }
    }};
}

#[cfg(feature = "rocketmq")]
contract!(rocketmq_pull, "needs RocketMQ: scripts/test-servers start rocketmq", rocketmq!(Pull));

#[cfg(feature = "rocketmq")]
contract!(rocketmq_pop, "needs RocketMQ: scripts/test-servers start rocketmq", rocketmq!(Pop));

#[cfg(feature = "kafka")]
contract!(
    kafka,
    "needs Kafka: scripts/test-servers start kafka",
    Target {
        server: "kafka",
        keeps_positions: false,
        connect: |servers, options, reporter| {
            use millrace_storage_adapters::kafka::{Config, connect};
            connect(Config { servers, ..Config::default() }, options, reporter).unwrap()
        },
    }
);
