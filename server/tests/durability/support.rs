//! Numbered events, the calls that many tests make, and the offline tools.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

pub(crate) use millrace_testkit::*;

pub(crate) const TOPIC: &str = "orders";
pub(crate) const SHORT_WAIT: Duration = Duration::from_millis(200);

/// Numbers that do not survive being parsed and printed again.
pub(crate) const DIGITS: &str =
    r#""data":[9007199254740993,0.1234567890123456789,1.10,123456789012345678901234567890]"#;

/// Two logs on two shards. No ack times out unless a test asks for that.
pub(crate) fn plain() -> Launcher {
    launcher!("millrace.wal.logs=2", "millrace.delivery.ack.timeout=1h")
}

/// A few dozen events fill a segment, and a few hundred trigger a checkpoint.
pub(crate) fn tiny_segments() -> Launcher {
    plain().set("millrace.wal.segment.size=4KiB")
}

/// An event whose id is `number`, with this many bytes of data.
pub(crate) fn sized(number: u64, bytes: usize) -> Value {
    with(event(number), json!({"data": "x".repeat(bytes)}))
}

pub(crate) fn keyed(number: u64, key: impl Into<Value>) -> Value {
    with(event(number), json!({"partitionkey": key.into()}))
}

pub(crate) fn with_digits(number: u64) -> String {
    format!("{},{DIGITS}}}", event(number).to_string().trim_end_matches('}'))
}

/// Each delivery's number and attempt.
pub(crate) fn attempts_of(deliveries: &[Value]) -> Vec<(u64, u64)> {
    let attempts = deliveries.iter().map(|delivery| delivery["attempt"].as_u64().unwrap());
    numbers(deliveries).into_iter().zip(attempts).collect()
}

pub(crate) fn offset(receipt: &Value) -> u64 {
    receipt["offset"].as_u64().unwrap()
}

/// More of the broker's routes. Each call must succeed, unless it returns the reply.
pub(crate) trait Calls {
    /// Publishes bare numbered events as one batch.
    fn fill(&self, topic: &str, numbers: impl IntoIterator<Item = u64>);
    /// Publishes numbered events of about 400 bytes, five to a batch.
    fn fill_bulky(&self, topic: &str, numbers: impl IntoIterator<Item = u64>);
    fn try_publish(&self, topic: &str, event: &Value) -> Reply;
    /// Joins a group on [`TOPIC`].
    fn join(&self, client: &str, options: Value);
    /// Subscribes in `BROADCAST` mode.
    fn subscribe_broadcast(&self, client: &str, topic: &str, options: Value);
    fn nack(&self, delivery: &Value, options: Value);
    fn reject(&self, deliveries: &[Value]);
    /// Takes and acks `count` deliveries, and checks that no more follow.
    fn consume(&self, client: &str, count: usize) -> Vec<Value>;
    /// Waits until a topic has exactly `count` dead letters, and returns them.
    fn dead_letters(&self, topic: &str, count: usize) -> Vec<Value>;
    /// Returns how many dead letters were replayed, and how many were skipped.
    fn replay(&self, query: &str) -> (u64, u64);
}

impl Calls for Broker {
    fn fill(&self, topic: &str, numbers: impl IntoIterator<Item = u64>) {
        self.publish_batch(topic, numbers.into_iter().map(event));
    }

    fn fill_bulky(&self, topic: &str, numbers: impl IntoIterator<Item = u64>) {
        for batch in all(numbers).chunks(5) {
            self.publish_batch(topic, batch.iter().map(|number| sized(*number, 330)));
        }
    }

    fn try_publish(&self, topic: &str, event: &Value) -> Reply {
        self.post(&format!("/events/publish?topic={topic}"), event)
    }

    fn join(&self, client: &str, options: Value) {
        self.subscribe_with(client, TOPIC, "LOAD_BALANCE", options);
    }

    fn subscribe_broadcast(&self, client: &str, topic: &str, options: Value) {
        self.subscribe_with(client, topic, "BROADCAST", options);
    }

    fn nack(&self, delivery: &Value, options: Value) {
        self.post("/events/nack", with(options, json!({"deliveryId": delivery["deliveryId"]})))
            .expect(200);
    }

    fn reject(&self, deliveries: &[Value]) {
        deliveries.iter().for_each(|delivery| self.nack(delivery, json!({"requeue": false})));
    }

    fn consume(&self, client: &str, count: usize) -> Vec<Value> {
        let mut consumed = Vec::new();
        while consumed.len() < count {
            let taken = self.take(client, (count - consumed.len()).min(500));
            assert_eq!(self.ack(&taken), taken.len());
            consumed.extend(taken);
        }
        self.assert_drained(client);
        consumed
    }

    fn dead_letters(&self, topic: &str, count: usize) -> Vec<Value> {
        let target = format!("/admin/dlq/browse?topic={topic}&full=true&max=100000");
        wait_for(&format!("{topic} has {count} dead letters"), || {
            let dead_letters =
                self.admin.get(&target).expect(200).json().as_array().cloned().unwrap();
            (dead_letters.len() == count).then_some(dead_letters)
        })
    }

    fn replay(&self, query: &str) -> (u64, u64) {
        let answer = self.admin.post(&format!("/admin/dlq/replay?{query}"), "").expect(200).json();
        (answer["replayed"].as_u64().unwrap(), answer["skipped"].as_u64().unwrap())
    }
}

/// Runs `millrace wal TOOL` on the launcher's directory. Returns the exit code and all that it printed.
pub(crate) fn wal(launcher: &Launcher, tool: &str, more: &[&str]) -> (i32, String) {
    let mut run = command(binary!());
    run.args(["wal", tool]).arg(launcher.data_dir()).args(more).stdin(Stdio::null());
    let output = run.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[track_caller]
pub(crate) fn assert_verifies(launcher: &Launcher) {
    let (code, report) = wal(launcher, "verify", &[]);
    assert!(code == 0 && report.ends_with("no damage\n"), "{report}");
}

/// What `millrace wal inspect` says of each stored event of a topic.
pub(crate) fn stored(launcher: &Launcher, topic: &str) -> Vec<Value> {
    let (code, lines) = wal(launcher, "inspect", &["--topic", topic]);
    assert_eq!(code, 0, "{lines}");
    lines
        .lines()
        .filter(|line| !line.starts_with("warning: damage"))
        .map(|line| line.parse().unwrap())
        .collect()
}

/// Every file below `folder` but the lock, sorted.
pub(crate) fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = paths
        .flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] })
        .filter(|path| !path.ends_with("lock"))
        .collect();
    files.sort();
    files
}

#[track_caller]
pub(crate) fn assert_contains(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in:\n{text}"));
}
