//! The client that does nothing unusual. It publishes at a fixed pace, whether or not it has had its
//! answers, so a stall counts for every event that it delays. It reads each event back on a feed and
//! on a subscription.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use serde::Serialize;
use serde_json::{Value, json};

use super::broker::{BYSTANDER, Broker, ThreadTimes};
use crate::http::{Connection, request, wait};

pub(super) const INTERVAL: Duration = Duration::from_micros(200);

/// How long the last answers and events may take before they count as lost.
const DRAIN_TIME: Duration = Duration::from_secs(5);
const ACK_BATCH: usize = 20;

/// How many orders are stored before the heavy client comes, each with a subject of its own.
const ORDERS: usize = 50;

/// The ways on which an event comes back, in the order of [`Sample::latencies`].
pub(super) const PATHS: [&str; 3] = ["publish", "feed", "subscription"];

pub(super) struct Bystander {
    publisher: Connection,
    feed: Connection,
    stream: Connection,
    acks: Connection,
    samples: Vec<Sample>,
    answered: usize,
    unacked: Vec<String>,
    refusals: BTreeMap<String, u64>,
}

/// One event.
struct Sample {
    sent_at: Instant,
    is_refused: bool,
    latencies: [Option<Duration>; 3],
    /// How long the shard and the bystander have waited for their cores since the event before.
    preempted: [Duration; 2],
}

/// What the bystander saw of the events that it sent in one period.
#[derive(Serialize)]
pub(super) struct Period {
    pub events: usize,
    pub paths: [Latency; 3],
    /// The longest that the shard waited for its core. A turn may seem longer by that much.
    pub shard_preempted_ms: f64,
    /// The same for the bystander, whose latencies may seem longer by that much.
    pub bystander_preempted_ms: f64,
}

#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Latency {
    pub p50_us: f64,
    pub p99_us: f64,
    pub slowest_us: f64,
}

impl Bystander {
    /// Stores the orders, and opens the feed and the subscription.
    pub(super) fn connect(port: u16) -> Result<Self> {
        let opened = |requests: Vec<Vec<u8>>| {
            let mut connection = Connection::open(port)?;
            for request in requests {
                connection.call(&request)?.map_err(|it| anyhow!("the bystander got {it}"))?;
            }
            anyhow::Ok(connection)
        };
        let order = |n| publish("orders", n, &format!(r#","subject":"{n}""#));
        Ok(Self {
            publisher: opened((0..ORDERS).map(order).collect())?,
            acks: opened(vec![subscribe("bystander", "bystander")])?,
            feed: opened(vec![get("/feed?topic=bystander")])?,
            stream: opened(vec![get("/events/stream?clientId=bystander")])?,
            // Growing this later would be a stall of the bystander's own.
            samples: Vec::with_capacity(1 << 18),
            answered: 0,
            unacked: Vec::new(),
            refusals: BTreeMap::new(),
        })
    }

    /// Publishes until `stop` is set, and then waits for what is still to come.
    pub(super) fn run(&mut self, broker: &Broker, stop: &AtomicBool) -> Result<()> {
        let threads =
            [ThreadTimes::open(&broker.shard)?, ThreadTimes::open(Path::new("/proc/thread-self"))?];
        let waits = || anyhow::Ok([threads[0].read()?.waiting, threads[1].read()?.waiting]);
        let (mut waited, mut due, mut output) = (waits()?, Instant::now(), Vec::new());
        while !stop.load(Ordering::Relaxed) {
            if due <= Instant::now() {
                due += INTERVAL;
                output.extend(publish("bystander", self.samples.len(), ""));
                let sent_at = Instant::now();
                output.drain(..self.publisher.write(&output)?);
                let before = std::mem::replace(&mut waited, waits()?);
                let preempted = [0, 1].map(|thread| waited[thread] - before[thread]);
                let latencies = [None; 3];
                self.samples.push(Sample { sent_at, is_refused: false, latencies, preempted });
            }
            self.receive(&mut output, due)?;
        }
        let deadline = Instant::now() + DRAIN_TIME;
        while Instant::now() < deadline && self.missing().iter().any(|count| *count > 0) {
            self.receive(&mut output, deadline)?;
        }
        Ok(())
    }

    /// Waits for input until the deadline, and handles it.
    fn receive(&mut self, output: &mut Vec<u8>, deadline: Instant) -> Result<()> {
        let Self { publisher, feed, stream, acks, samples, .. } = self;
        let all =
            [(&*publisher, !output.is_empty()), (feed, false), (stream, false), (acks, false)];
        let ready = wait(all, deadline)?;
        for (connection, _) in
            [&mut *publisher, feed, stream, acks].into_iter().zip(ready).filter(|it| it.1)
        {
            connection.read()?;
        }
        let now = Instant::now();
        output.drain(..publisher.write(output)?);

        while let Some(reply) = publisher.next_reply()? {
            let sample = &mut samples[self.answered];
            self.answered += 1;
            (sample.latencies[0], sample.is_refused) =
                (Some(now - sample.sent_at), !reply.is_success());
            if sample.is_refused {
                *self.refusals.entry(reply.outcome()).or_default() += 1;
            }
        }
        for (path, connection) in [(1, feed), (2, stream)] {
            while let Some(line) = connection.next_line() {
                let Some(id) = string_after(line, r#""id":""#) else { continue };
                let sample = samples.get_mut(id.parse::<usize>()?).context("a strange event")?;
                sample.latencies[path].get_or_insert(now - sample.sent_at);
                self.unacked.extend(string_after(line, r#""deliveryId":""#).map(String::from));
            }
        }
        while let Some(reply) = acks.next_reply()? {
            if !reply.is_success() {
                *self.refusals.entry(reply.outcome()).or_default() += 1;
            }
        }
        if self.unacked.len() >= ACK_BATCH {
            let body = json!({"deliveryIds": std::mem::take(&mut self.unacked)}).to_string();
            let mut ack = &request(BYSTANDER, "POST", "/events/ack", &body)[..];
            while !ack.is_empty() {
                ack = &ack[acks.write(ack)?..];
            }
        }
        Ok(())
    }

    /// For each path, how many events that were not refused have yet to come back.
    fn missing(&self) -> [usize; 3] {
        let wanted = || self.samples.iter().filter(|sample| !sample.is_refused);
        [0, 1, 2].map(|path| wanted().filter(|sample| sample.latencies[path].is_none()).count())
    }

    pub(super) fn period(&self, period: Range<Instant>) -> Period {
        let samples = self.samples.iter().filter(|it| period.contains(&it.sent_at)).collect_vec();
        let [shard_preempted_ms, bystander_preempted_ms] = [0, 1].map(|thread| {
            let longest = samples.iter().map(|sample| sample.preempted[thread]).max();
            longest.unwrap_or_default().as_secs_f64() * 1e3
        });
        let paths =
            [0, 1, 2].map(|path| Latency::of(samples.iter().flat_map(|it| it.latencies[path])));
        Period { events: samples.len(), paths, shard_preempted_ms, bystander_preempted_ms }
    }

    /// Describes all that the bystander has lost or been refused. It also looks for its orders, and
    /// tries a new topic and a new subscription.
    pub(super) fn harm(&self, port: u16) -> Result<Vec<String>> {
        let mut harm =
            self.refusals.iter().map(|(it, count)| format!("{count} × {it}")).collect_vec();
        for (path, count) in PATHS.iter().zip(self.missing()).filter(|(_, count)| *count > 0) {
            harm.push(format!("{count} lost on its {path}"));
        }

        let mut connection = Connection::open(port)?;
        if let Err(outcome) = connection.call(&publish("another", 0, ""))? {
            harm.push(format!("a new topic: {outcome}"));
        }
        if let Err(outcome) = connection.call(&subscribe("orders", "orders"))? {
            harm.push(format!("a new subscription: {outcome}"));
        } else {
            let mut orders = 0;
            while orders < ORDERS {
                let body = connection.call(&get("/events/poll?clientId=orders"))?;
                match serde_json::from_str::<Vec<Value>>(&body.unwrap_or_default()) {
                    Ok(deliveries) if !deliveries.is_empty() => orders += deliveries.len(),
                    _ => break,
                }
            }
            harm.extend((orders < ORDERS).then(|| format!("{orders} of {ORDERS} orders")));
        }
        let subjects = match connection.call(&get("/snapshot?topic=orders&partial=true"))? {
            Ok(_) => connection.rest()?.matches(r#""subject":"#).count(),
            Err(_) => 0,
        };
        harm.extend((subjects < ORDERS).then(|| format!("{subjects} of {ORDERS} snapshots")));
        Ok(harm)
    }
}

impl Latency {
    fn of(latencies: impl Iterator<Item = Duration>) -> Self {
        let sorted = latencies.sorted().collect_vec();
        let [p50_us, p99_us, slowest_us] = [50, 99, 100].map(|percent: usize| {
            let rank = (sorted.len() * percent).div_ceil(100);
            sorted[..rank].last().map_or(f64::INFINITY, |latency| latency.as_secs_f64() * 1e6)
        });
        Self { p50_us, p99_us, slowest_us }
    }
}

fn string_after<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    Some(line.split_once(key)?.1.split_once('"')?.0)
}

fn get(target: &str) -> Vec<u8> {
    request(BYSTANDER, "GET", target, "")
}

fn publish(topic: &str, id: usize, more: &str) -> Vec<u8> {
    let event = format!(r#"{{"specversion":"1.0","id":"{id}","source":"/b","type":"t"{more}}}"#);
    request(BYSTANDER, "POST", &format!("/events/publish?topic={topic}"), &event)
}

fn subscribe(client: &str, topic: &str) -> Vec<u8> {
    let body =
        json!({"clientId": client, "topic": topic, "mode": "BROADCAST", "start": "earliest"});
    request(BYSTANDER, "POST", "/events/subscribe", &body.to_string())
}
