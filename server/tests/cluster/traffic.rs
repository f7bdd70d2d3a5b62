//! Steady load on every instance, and a checker that accounts for each event.
//!
//! Each instance has a publisher, and a worker in each of several groups. One feed reader goes from
//! instance to instance by its cursor.

use std::collections::{HashMap, HashSet};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::harness::*;

const TOPIC: &str = "orders";
const GROUPS: usize = 4;
/// An event that was acked at most this long before a fault may come again.
const GRACE: Duration = Duration::from_secs(2);

pub(crate) struct Traffic {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    clients: Mutex<Vec<Client>>,
    history: Mutex<History>,
    last_number: AtomicU64,
    stops_publishing: AtomicBool,
    stops_reading: AtomicBool,
}

#[derive(Default)]
struct History {
    accepted: HashSet<u64>,
    /// When each ack was first confirmed, by group and event number. An unconfirmed ack has a time
    /// far in the future.
    acked: HashMap<(usize, u64), Instant>,
    /// The time of the ack, for each event that came again after it.
    repeated: Vec<Instant>,
    /// For each group, the time of its last delivery and its longest time without one.
    pauses: HashMap<usize, (Instant, Duration)>,
    feed_counts: HashMap<u64, usize>,
    resyncs: usize,
}

impl Traffic {
    pub(crate) fn start(cluster: &Cluster) -> Self {
        let mut traffic = Self { shared: Arc::default(), threads: Vec::new() };
        traffic.update_clients(cluster);
        let cursor = cluster[0].sse(&format!("/feed?topic={TOPIC}")).event().id.unwrap();
        traffic.spawn(move |shared| shared.read_feed(cursor));
        let instances = 0..cluster.instances.len();
        for (instance, group) in
            instances.clone().flat_map(|it| (0..GROUPS).map(move |group| (it, group)))
        {
            let options =
                json!({"group": format!("g{group}"), "ackTimeoutMs": 2000, "maxAttempts": 0});
            cluster[instance].subscribe_with(
                &worker(group, instance),
                TOPIC,
                "LOAD_BALANCE",
                options,
            );
            traffic.spawn(move |shared| shared.work(instance, group));
        }
        instances.for_each(|instance| traffic.spawn(move |shared| shared.publish(instance)));
        traffic
    }

    fn spawn(&mut self, run: impl FnOnce(&Shared) + Send + 'static) {
        let shared = Arc::clone(&self.shared);
        self.threads.push(thread::spawn(move || run(&shared)));
    }

    pub(crate) fn update_clients(&self, cluster: &Cluster) {
        *self.shared.clients.lock().unwrap() =
            cluster.instances.iter().map(|it| it.broker.traffic.clone()).collect();
    }

    /// Waits until a newly published event has reached the feed and, if `in_groups`, every group.
    #[track_caller]
    pub(crate) fn await_progress(&self, in_groups: bool) {
        let before = self.shared.last_number.load(Relaxed);
        eventually("new events arrive", || {
            let history = self.shared.history();
            let is_through = |number: &u64| {
                !in_groups || (0..GROUPS).all(|group| history.acked.contains_key(&(group, *number)))
            };
            (before + 1..self.shared.last_number.load(Relaxed))
                .any(|it| history.feed_counts.contains_key(&it) && is_through(&it))
        });
    }

    /// Without a `fault`, nothing that was acked may have come again.
    pub(crate) fn check(mut self, fault: Option<Instant>) {
        self.await_progress(true);
        self.shared.stops_publishing.store(true, Relaxed);
        let publishers = self.threads.len() - self.shared.clients.lock().unwrap().len();
        self.threads.drain(publishers..).for_each(|thread| thread.join().unwrap());
        eventually("every accepted event has been acked in every group, and fed", || {
            let History { accepted, acked, feed_counts, .. } = &*self.shared.history();
            accepted.iter().all(|it| {
                feed_counts.contains_key(it)
                    && (0..GROUPS).all(|group| acked.contains_key(&(group, *it)))
            })
        });
        self.shared.stops_reading.store(true, Relaxed);
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());

        let history = self.shared.history();
        let pause = history.pauses.values().map(|(_, longest)| longest).max().unwrap();
        eprintln!(
            "{} accepted, {} repeated after an ack, longest pause of a group {pause:.2?}",
            history.accepted.len(),
            history.repeated.len()
        );
        assert_eq!(history.resyncs, 0, "the feed was told to resync");
        assert_eq!(
            history.feed_counts.iter().find(|(_, times)| **times > 1),
            None,
            "the feed repeated an event"
        );
        let may_repeat = |acked: &Instant| fault.is_some_and(|fault| *acked + GRACE >= fault);
        assert!(
            history.repeated.iter().all(may_repeat),
            "an event came again that was long settled"
        );
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        [&self.shared.stops_publishing, &self.shared.stops_reading]
            .iter()
            .for_each(|it| it.store(true, Relaxed));
    }
}

pub(crate) fn worker(group: usize, instance: usize) -> String {
    format!("g{group}-at-{instance}")
}

impl Shared {
    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap()
    }

    fn client(&self, instance: usize) -> Client {
        let clients = self.clients.lock().unwrap();
        clients[instance % clients.len()].clone()
    }

    /// Returns the body, or `None` unless the call succeeded.
    fn call(&self, instance: usize, method: &str, target: &str, body: &str) -> Option<Value> {
        let reply = self.client(instance).try_call(method, target, &[], body.as_bytes()).ok();
        thread::sleep(Duration::from_millis(20));
        reply.filter(|reply| reply.status < 300).map(|reply| reply.json())
    }

    fn publish(&self, instance: usize) {
        while !self.stops_publishing.load(Relaxed) {
            let first = self.last_number.fetch_add(4, Relaxed) + 1;
            let batch = Value::from_iter((first..first + 4).map(spread)).to_string();
            if self
                .call(instance, "POST", &format!("/events/publish-batch?topic={TOPIC}"), &batch)
                .is_some()
            {
                self.history().accepted.extend(first..first + 4);
            }
        }
    }

    fn work(&self, instance: usize, group: usize) {
        let target =
            format!("/events/poll?clientId={}&max=200&timeoutMs=200", worker(group, instance));
        while !self.stops_reading.load(Relaxed) {
            let polled_at = Instant::now();
            let Some(Value::Array(deliveries)) =
                self.call(instance, "GET", &target, "").filter(|it| *it != json!([]))
            else {
                continue;
            };
            let keys: Vec<_> =
                sorted(&deliveries).into_iter().map(|number| (group, number)).collect();
            self.history().record_deliveries(group, &keys, polled_at);
            let ack = json!({"deliveryIds": Value::from_iter(deliveries.iter().map(|it| it["deliveryId"].clone()))});
            let count = self
                .call(instance, "POST", "/events/ack", &ack.to_string())
                .map(|it| it["count"].clone());
            let (mut history, now) = (self.history(), Instant::now());
            for key in keys {
                match count == Some(json!(deliveries.len())) {
                    true => {
                        history.acked.entry(key).and_modify(|at| *at = now.min(*at)).or_insert(now)
                    }
                    // The ack may or may not have been applied, so the event counts as seen and may
                    // come again.
                    false => history.acked.entry(key).or_insert(now + TIMEOUT * 10),
                };
            }
        }
    }

    fn read_feed(&self, mut cursor: String) {
        for instance in (0..).take_while(|_| !self.stops_reading.load(Relaxed)) {
            if self.read_some(instance, &mut cursor).is_none() {
                thread::sleep(Duration::from_millis(20));
            }
        }
    }

    /// Reads a random number of messages, so that the reader also changes instance while it is
    /// catching up.
    fn read_some(&self, instance: usize, cursor: &mut String) -> Option<()> {
        let url = self.client(instance).url("/ws").replace("http", "ws");
        let stream = TcpStream::connect(url.split('/').nth(2)?).ok()?;
        stream.set_read_timeout(Some(Duration::from_millis(500))).ok()?;
        let (mut socket, _) = tungstenite::client(&url, stream).ok()?;
        socket
            .send(
                json!({"op": "feed", "id": 1, "topic": TOPIC, "after": cursor}).to_string().into(),
            )
            .ok()?;
        for _ in 0..fastrand::usize(2..300) {
            let message: Value = serde_json::from_str(socket.read().ok()?.to_text().ok()?).ok()?;
            match text(&message["op"]) {
                "event" => {
                    *self
                        .history()
                        .feed_counts
                        .entry(text(&message["event"]["id"]).parse().unwrap())
                        .or_default() += 1
                }
                "resync" => self.history().resyncs += 1,
                _ => {}
            }
            message["cursor"].as_str().into_iter().for_each(|new| new.clone_into(cursor));
        }
        Some(())
    }
}

impl History {
    fn record_deliveries(&mut self, group: usize, keys: &[(usize, u64)], polled_at: Instant) {
        self.repeated.extend(
            keys.iter().filter_map(|key| self.acked.get(key)).filter(|acked| **acked < polled_at),
        );
        let (last, longest) = self.pauses.entry(group).or_insert((Instant::now(), Duration::ZERO));
        (*longest, *last) = (last.elapsed().max(*longest), Instant::now());
    }
}
