//! The public surface, through the real binary with two shards.

/// Makes two tests of a function that takes a [`Launcher`]: one on io_uring, one on epoll.
macro_rules! on_both_drivers {
    ($test:ident) => {
        mod $test {
            #[test]
            fn on_io_uring() {
                crate::uring_launcher(module_path!()).into_iter().for_each(super::$test);
            }

            #[test]
            fn on_epoll() {
                super::$test(millrace_testkit::launcher!("millrace.io.driver=epoll"));
            }
        }
    };
}

mod backpressure;
mod binary_mode;
mod clients;
mod commands;
mod compression;
mod conformance;
mod examples;
mod feeds;
mod fidelity;
mod framing;
mod load;
mod multiplexed;
mod operations;
mod origins;
mod publishing;
mod readers;
mod repairs;
mod streams;
mod subscriptions;
mod unknown_fields;

use std::io::{self, Write};
use std::ops::RangeInclusive;

use millrace_testkit::{Broker, Launcher, Value, broker, event, ids, launcher};

/// `None` where the kernel or a container forbids io_uring.
#[expect(clippy::explicit_write, reason = "the harness would swallow `eprintln!`")]
fn uring_launcher(test: &str) -> Option<Launcher> {
    let launcher = || launcher!("millrace.io.driver=uring");
    match launcher().try_start() {
        Err(exit) if exit.log.contains("io_uring is not available") => {
            writeln!(io::stderr(), "SKIPPED {test}: io_uring is not available").unwrap();
            None
        }
        _ => Some(launcher()),
    }
}

/// The topics that [`split_broker`] keeps on different shards.
const SPLIT_TOPICS: [&str; 2] = ["left", "right"];

fn split_broker() -> Broker {
    broker!("millrace.wal.logs=2", "millrace.topic.pins=left=0,right=1")
}

/// Events whose ids are these numbers.
fn numbered(numbers: RangeInclusive<usize>) -> impl Iterator<Item = Value> {
    numbers.map(event)
}

/// Asserts that these are exactly the events with these numbers, in order.
#[track_caller]
fn assert_numbered(events: &[Value], numbers: RangeInclusive<usize>) {
    assert_eq!(ids(events), numbers.map(|number| number.to_string()).collect::<Vec<_>>());
}

/// An event on one line with extra members, which are given as JSON text so that nothing rewrites
/// them.
fn event_text(members: &str) -> String {
    format!(r#"{{"specversion":"1.0","id":"a1","source":"/test","type":"test",{members}}}"#)
}

/// An event whose JSON has exactly this many bytes.
fn event_of_size(bytes: usize) -> String {
    let padding = "x".repeat(bytes - event_text(r#""data":"""#).len());
    event_text(&format!(r#""data":"{padding}""#))
}

/// The attributes of [`event_text`], as binary-mode headers.
const ATTRIBUTE_HEADERS: [(&str, &str); 4] =
    [("ce-specversion", "1.0"), ("ce-id", "a1"), ("ce-source", "/test"), ("ce-type", "test")];

/// Asserts that no refused request has stored anything, and that the broker still serves.
#[track_caller]
fn assert_untouched(broker: &Broker, topic: &str) {
    assert_eq!(broker.publish(topic, &event("first"))["offset"], 1);
}
