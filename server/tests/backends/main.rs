//! The real binary in front of a backend. `CONTRIBUTING.md` says how to start the servers.

#![cfg(all(feature = "kafka", feature = "rocketmq"))]

/// Makes one test for each backend from each function that takes a [`servers::Backend`].
macro_rules! on_every_backend {
    ($($test:ident),* $(,)?) => {
        on_every_backend!(on_kafka, Kafka, "needs a Kafka server": $($test)*);
        on_every_backend!(on_rocketmq_pull, Pull, "needs a RocketMQ server": $($test)*);
        on_every_backend!(on_rocketmq_pop, Pop, "needs a RocketMQ server": $($test)*);
    };
    ($module:ident, $backend:ident, $reason:literal: $($test:ident)*) => {
        mod $module {
            $(#[test]
            #[ignore = $reason]
            fn $test() {
                super::$test(crate::servers::Backend::$backend);
            })*
        }
    };
}

mod contract;
mod faults;
mod kafka_tools;
mod no_server;
mod on_kafka;
mod on_kafka_history;
mod on_kafka_logins;
mod on_kafka_snapshots;
mod on_rocketmq;
mod servers;
#[expect(dead_code, reason = "the durability tests use the rest")]
#[path = "../durability/support.rs"]
mod support;
