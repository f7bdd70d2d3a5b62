//! Events with subjects, and the brokers and calls that many tests share.

use std::ops::RangeInclusive;

pub(crate) use crate::reader::{Reader, Transport};
pub(crate) use crate::support::*;

/// The topic of most tests.
pub(crate) const FX: &str = "fx";

/// Topics that end in `/a` are on one shard, and those that end in `/b` on the other.
pub(crate) fn split() -> Launcher {
    plain().set("millrace.topic.pins=*/a=0,*/b=1,noise=0")
}

/// One small log, in which [`FeedCalls::advance_retention`] soon triggers checkpoints and
/// retention.
pub(crate) fn small_retention() -> Launcher {
    tiny_segments()
        .set("millrace.wal.logs=1")
        .set("millrace.wal.retention.size=64KiB")
        .set("millrace.snapshot.size=32KiB")
}

pub(crate) fn unretained(number: u64, subject: &str) -> Value {
    with(tick(number, subject), json!({"emretain": false}))
}

pub(crate) fn deletion(number: u64, subject: &str) -> Value {
    with(tick(number, subject), json!({"emdelete": true}))
}

/// An event of 8 KiB, whose subject is its number modulo `subjects`.
pub(crate) fn large_event(number: u64, subjects: u64) -> Value {
    with(sized(number, 8 << 10), json!({"subject": format!("s{}", number % subjects)}))
}

pub(crate) fn cursor(message: &Value) -> String {
    text(&message["cursor"]).into()
}

pub(crate) trait FeedCalls {
    /// Publishes one event for each word of `subjects`, numbered from `first`. Returns the last cursor.
    fn publish_ticks(&self, topic: &str, first: u64, subjects: &str) -> String;
    /// Publishes [`large_event`] events.
    fn publish_large(&self, topic: &str, numbers: RangeInclusive<u64>, subjects: u64);
    /// Publishes to another topic until retention has passed all that is in log 0 now.
    fn advance_retention(&self);
    /// The numbers of the events of `GET /snapshot`.
    fn snapshot(&self, query: &str) -> Vec<u64>;
}

impl FeedCalls for Broker {
    fn publish_ticks(&self, topic: &str, first: u64, subjects: &str) -> String {
        let ticks = (first..).zip(subjects.split(' ')).map(|(number, name)| tick(number, name));
        cursor(&self.publish_batch(topic, ticks))
    }

    fn publish_large(&self, topic: &str, numbers: RangeInclusive<u64>, subjects: u64) {
        for batch in all(numbers).chunks(50) {
            self.publish_batch(topic, batch.iter().map(|number| large_event(*number, subjects)));
        }
    }

    fn advance_retention(&self) {
        let start = cursor(&self.publish("noise", &event(0)));
        eventually("retention passes the present", || {
            self.fill_bulky("noise", 1..=50);
            let mut feed = Transport::Sse.open(self, "noise", json!({"after": start}));
            feed.next()["op"] == "resync"
        });
    }

    fn snapshot(&self, query: &str) -> Vec<u64> {
        let document = self.get(&format!("/snapshot?{query}")).expect(200).json();
        numbers(document["events"].as_array().unwrap())
    }
}
