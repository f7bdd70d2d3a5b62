//! `kill -9` under load. Segments and the budget are so small that kills land in rolls, checkpoints
//! and retention; others land in creation and recovery. `MILLRACE_KILLS` says how many there are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::support::*;

const KILLS: usize = 8;

/// The publisher of this topic resends an unanswered batch, and relies on deduplication. The topic
/// has its own log, so that no other topic can push that batch out of the small deduplication
/// table.
const RETRIED: &str = "retried";
const TOPICS: [&str; 4] = ["a", "b", "c", RETRIED];

/// One run of the broker, as the clients see it.
struct Run {
    client: Client,
    is_over: AtomicBool,
    batches_accepted: AtomicUsize,
}

impl Run {
    /// Returns `None` once the broker is being killed. Until then the broker must answer.
    fn call(&self, method: &str, target: &str, body: &Value) -> Option<Reply> {
        // By now the port could be another test's.
        if self.is_over.load(Relaxed) {
            return None;
        }
        let reply = self.client.try_call(method, target, &[], body.to_string().as_bytes());
        reply.inspect_err(|error| assert!(self.is_over.load(Relaxed), "{target}: {error}")).ok()
    }
}

/// Publishes numbered events to one topic, a batch at a time.
#[derive(Default)]
struct Publisher {
    sent: u64,
    /// The number of each accepted event, by its offset.
    accepted: BTreeMap<u64, u64>,
    /// The batches that got no answer because of a kill.
    in_doubt: Vec<Vec<u64>>,
}

impl Publisher {
    fn work(&mut self, topic: &str, run: &Run) -> Option<()> {
        loop {
            let batch = all(self.sent + 1..=self.sent + 1 + self.sent % 7);
            let events = batch.iter().map(|number| sized(*number, (number * 397 % 4000) as usize));
            let reply = run.call(
                "POST",
                &format!("/events/publish-batch?topic={topic}"),
                &events.collect(),
            );
            match reply {
                None if topic == RETRIED => return None,
                None => {
                    self.sent += batch.len() as u64;
                    self.in_doubt.push(batch);
                    return None;
                }
                Some(Reply { status: 429 | 507, .. }) => thread::sleep(Duration::from_millis(5)),
                Some(reply) => {
                    let first = offset(&reply.expect(202).json()) + 1 - batch.len() as u64;
                    assert!(
                        self.accepted.keys().next_back() < Some(&first),
                        "{topic} reused {first}"
                    );
                    self.sent += batch.len() as u64;
                    self.accepted.extend((first..).zip(batch));
                    run.batches_accepted.fetch_add(1, Relaxed);
                }
            }
        }
    }
}

/// Consumes one topic. It rejects one event in each run, and acks the others.
#[derive(Default)]
struct Subscriber {
    /// The number of each delivered event, by its offset.
    delivered: BTreeMap<u64, u64>,
    rejected: BTreeSet<u64>,
}

impl Subscriber {
    /// Works until the kill, or until it has settled the offset `last`.
    fn work(&mut self, topic: &str, run: &Run, last: u64) -> Option<()> {
        let (mut previous, mut progress_at) = (0, Instant::now());
        while previous < last {
            let poll = format!("/events/poll?clientId={topic}&max=40&timeoutMs=100");
            let polled = run.call("GET", &poll, &Value::Null)?.expect(200).json();
            let deliveries = polled.as_array().unwrap();
            assert!(progress_at.elapsed() < TIMEOUT, "{topic} is stuck after {previous}");
            let (mut acks, mut nacks) = (Vec::new(), Vec::new());
            for (delivery, number) in deliveries.iter().zip(numbers(deliveries)) {
                let offset = offset(delivery);
                assert!(offset > previous, "{topic} delivered {offset} after {previous}");
                assert_eq!(
                    *self.delivered.entry(offset).or_insert(number),
                    number,
                    "{topic} at {offset}"
                );
                if previous == 0 {
                    self.rejected.insert(number);
                }
                (previous, progress_at) = (offset, Instant::now());
                if self.rejected.contains(&number) { &mut nacks } else { &mut acks }
                    .push(&delivery["deliveryId"]);
            }
            for id in nacks {
                run.call("POST", "/events/nack", &json!({"deliveryId": id, "requeue": false}))?
                    .expect(200);
            }
            let answer = run.call("POST", "/events/ack", &json!({"deliveryIds": acks}))?;
            assert_eq!(answer.expect(200).json()["count"], acks.len());
        }
        Some(())
    }
}

fn run_of(broker: &Broker) -> Run {
    Run { client: broker.traffic.clone(), is_over: false.into(), batches_accepted: 0.into() }
}

fn kill_while_starting(launcher: &Launcher, within: Duration, rng: &mut Rng) {
    let mut process = launcher.spawn();
    thread::sleep(within.mul_f64(rng.f64()));
    process.signal(Signal::KILL);
    let exit = process.wait();
    assert_eq!(exit.code, None, "{}", exit.log);
}

fn kill_under_load(mut broker: Broker, clients: &mut [(Publisher, Subscriber)], rng: &mut Rng) {
    let run = &run_of(&broker);
    thread::scope(|scope| {
        for (topic, (publisher, subscriber)) in TOPICS.into_iter().zip(clients) {
            scope.spawn(move || publisher.work(topic, run));
            scope.spawn(move || subscriber.work(topic, run, u64::MAX));
        }
        // A panic here would wait for the clients for ever, so the assertions follow the kill.
        let started = Instant::now();
        while run.batches_accepted.load(Relaxed) < 40 && started.elapsed() < TIMEOUT {
            thread::sleep(Duration::from_millis(1));
        }
        thread::sleep(Duration::from_millis(rng.u64(..300)));
        run.is_over.store(true, Relaxed);
        broker.process.signal(Signal::KILL);
        assert!(started.elapsed() < TIMEOUT, "publishing is stuck");
    });
    assert!(!broker.process.wait().log.contains("ERROR"), "{}", broker.process.log());
}

/// Lets the subscriber catch up, and checks all that it and the publisher have seen.
fn settle(broker: &Broker, topic: &str, publisher: &Publisher, subscriber: &mut Subscriber) {
    let run = run_of(broker);
    // Raise the cap, so that the last event is accepted whatever the backlog.
    broker.subscribe_broadcast(topic, topic, json!({"maxAttempts": 0}));
    let last = wait_for("the last event is accepted", || {
        let reply = broker.try_publish(topic, &event(u64::MAX));
        (reply.status == 202).then(|| offset(&reply.json()))
    });
    subscriber.work(topic, &run, last);
    broker.assert_drained(topic);

    let Subscriber { delivered, rejected } = subscriber;
    assert!(delivered.keys().copied().eq(1..=last), "{topic} has holes");
    assert!(delivered.values().is_sorted_by(|a, b| a < b), "{topic} is out of order or repeats");
    for (offset, number) in &publisher.accepted {
        assert_eq!(delivered.get(offset), Some(number), "{topic} lost offset {offset}");
    }
    let stored: BTreeSet<_> = delivered.values().collect();
    for batch in &publisher.in_doubt {
        let found = batch.iter().filter(|number| stored.contains(number)).count();
        assert!(found == 0 || found == batch.len(), "{topic} has a part of {batch:?}");
    }
    let mut dead_letters = numbers(&broker.dead_letters(topic, rejected.len()));
    dead_letters.sort_unstable();
    assert!(
        dead_letters.iter().eq(&*rejected),
        "{topic} has the letters {dead_letters:?}, not {rejected:?}"
    );
}

fn survives_kills(sync: &str) {
    let kills = std::env::var("MILLRACE_KILLS").map_or(KILLS, |kills| kills.parse().unwrap());
    let launcher = plain()
        .set(format!("millrace.wal.sync={sync}"))
        .set("millrace.wal.logs=3")
        .set("millrace.topic.pins=a=0,b=0,c=1,retried=2")
        .set("millrace.wal.segment.size=32KiB")
        // The dead letters of every run stay, in a quarter of this.
        .set(format!("millrace.wal.retention.size={}KiB", 256 + 64 * kills))
        .set("millrace.dedup.window=1h")
        .set("millrace.dedup.size=64KiB");
    let mut rng = Rng::new();
    let mut clients = TOPICS.map(|_| <(Publisher, Subscriber)>::default());
    let mut start_up = Duration::from_millis(20);
    for kill in 0..kills {
        kill_while_starting(&launcher, start_up, &mut rng);
        let started = Instant::now();
        let broker = launcher.start();
        start_up = started.elapsed();
        for topic in TOPICS.iter().filter(|_| kill == 0) {
            broker.subscribe_broadcast(
                topic,
                topic,
                json!({"maxAttempts": 0, "maxBacklogBytes": 65536}),
            );
        }
        kill_under_load(broker, &mut clients, &mut rng);
    }
    assert_verifies(&launcher);
    let has_trimmed = files(&launcher.data_dir())
        .iter()
        .any(|file| file.file_name().is_some_and(|name| name.to_string_lossy().contains('-')));
    assert!(has_trimmed || kills < KILLS, "the load never made retention rewrite a segment");

    // The acks that were lost in the last kill can fill the small budget, and topics settle one by
    // one.
    let broker = launcher.set("millrace.wal.retention.size=64MiB").start();
    for (topic, (publisher, subscriber)) in TOPICS.into_iter().zip(&mut clients) {
        settle(&broker, topic, publisher, subscriber);
    }
    let accepted: usize = clients.iter().map(|(publisher, _)| publisher.accepted.len()).sum();
    println!(
        "wal.sync={sync}: {kills} kills under load, {kills} in start-up, {accepted} events accepted, none lost"
    );
}

#[test]
fn nothing_accepted_is_lost_when_each_answer_waits_for_a_sync() {
    survives_kills("always");
}

#[test]
fn nothing_accepted_is_lost_when_syncs_come_at_intervals() {
    survives_kills("50ms");
}
