//! The servers that `scripts/test-servers` runs, and brokers in front of them.

use std::env;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

pub(crate) use crate::support::*;

/// A test that stops a server takes the write lock, and the others take the read lock.
static SERVERS: RwLock<()> = RwLock::new(());

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Backend {
    Kafka,
    Pull,
    Pop,
}

/// One test's own namespace in a backend.
pub(crate) struct Deployment {
    backend: Backend,
    pub(crate) namespace: String,
    _lock: Result<RwLockReadGuard<'static, ()>, RwLockWriteGuard<'static, ()>>,
}

impl Backend {
    pub(crate) fn shared(self) -> Deployment {
        self.deploy(Ok(SERVERS.read().unwrap_or_else(PoisonError::into_inner)))
    }

    /// Takes a server that the test may stop or damage. If `scripts/test-servers` did not start it,
    /// this prints that the test is skipped and returns `None`.
    pub(crate) fn exclusive(self) -> Option<Deployment> {
        if env::var_os("MILLRACE_TEST_STATE").is_none() {
            eprintln!(
                "SKIPPED: this test harms the server, which scripts/test-servers did not start"
            );
            return None;
        }
        Some(self.deploy(Err(SERVERS.write().unwrap_or_else(PoisonError::into_inner))))
    }

    fn deploy(
        self,
        lock: Result<RwLockReadGuard<'static, ()>, RwLockWriteGuard<'static, ()>>,
    ) -> Deployment {
        Deployment { backend: self, namespace: format!("t{}", fastrand::u32(..)), _lock: lock }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Kafka => "kafka",
            Self::Pull => "rocketmq",
            Self::Pop => "rocketmq5",
        }
    }

    fn server(self) -> &'static str {
        if self == Self::Kafka { "kafka" } else { "rocketmq" }
    }

    /// A broker that has this backend's address configured, but does not use the backend yet.
    pub(crate) fn at(self, address: &str) -> Launcher {
        plain()
            .set(format!("eventMesh.server.{}.namesrvAddr={address}", self.name()))
            .set("millrace.adapter.retry.interval=200ms")
    }
}

impl Deployment {
    fn launcher(&self, backend: Backend) -> Launcher {
        let address = variable(&backend.server().to_uppercase());
        backend.at(&address).set(format!("millrace.namespace={}", self.namespace))
    }

    /// A broker with a new directory, whose storage is the backend.
    pub(crate) fn store(&self) -> Launcher {
        self.launcher(self.backend).set(format!("eventmesh.storage.type={}", self.backend.name()))
    }

    /// A broker that forwards these topics to the backend.
    pub(crate) fn forward(&self, topics: &str) -> Launcher {
        (self.launcher(self.backend).set(format!("millrace.forward.to={}", self.backend.name())))
            .set(format!("millrace.forward.topics={topics}"))
    }

    /// Starts another broker, which reads by offset and so takes no message away from the first.
    pub(crate) fn observer(&self) -> Broker {
        let backend = if self.backend == Backend::Pop { Backend::Pull } else { self.backend };
        self.launcher(backend).set(format!("eventmesh.storage.type={}", backend.name())).start()
    }

    /// Runs a command of `scripts/test-servers`.
    pub(crate) fn server(&self, action: &str) {
        control_server(action, self.backend.server());
    }
}

pub(crate) fn backend_health(broker: &Broker) -> Value {
    broker.admin.get("/admin/health").expect(200).json()["backend"].clone()
}

pub(crate) fn await_backend(broker: &Broker, status: &str) {
    eventually(&format!("the backend is {status}"), || backend_health(broker)["status"] == status);
}

/// Waits until a topic's snapshot is that of these numbers.
pub(crate) fn await_snapshot(broker: &Broker, topic: &str, wanted: &[u64]) {
    eventually(&format!("the snapshot of {topic} is {wanted:?}"), || {
        let reply = broker.get(&format!("/snapshot?topic={}", encode(topic)));
        reply.status != 503
            && sorted(reply.expect(200).json()["events"].as_array().unwrap()) == wanted
    });
}

/// Reads a feed on `/ws` up to a notice. Returns the events and notices before it.
pub(crate) fn ops_until(feed: &mut Socket, last: &str) -> Vec<String> {
    let ops = std::iter::repeat_with(|| text(&feed.json()["op"]).to_owned());
    ops.take_while(|op| op != last).filter(|op| !["ok", "position"].contains(&&**op)).collect()
}

/// Takes and acks deliveries until it has had each of `wanted`. Returns all, in order.
pub(crate) fn collect(broker: &Broker, client: &str, wanted: &[u64]) -> Vec<Value> {
    let mut missing: std::collections::BTreeSet<_> = wanted.iter().copied().collect();
    let mut found = Vec::new();
    // What a dead consumer had popped comes again only when its invisibility time is over.
    let deadline = std::time::Instant::now() + 3 * millrace_testkit::TIMEOUT;
    while !missing.is_empty() {
        assert!(std::time::Instant::now() < deadline, "{client} never had {missing:?}");
        let taken = broker.poll(client, 1000, SHORT_WAIT);
        broker.ack(&taken);
        numbers(&taken).iter().for_each(|number| _ = missing.remove(number));
        found.extend(taken);
    }
    found
}

/// Asserts that the events of each subject first came in the order of their numbers.
pub(crate) fn assert_in_order(deliveries: &[Value]) {
    let (mut seen, mut last) = (std::collections::HashSet::new(), std::collections::HashMap::new());
    for (delivery, number) in deliveries.iter().zip(numbers(deliveries)) {
        if seen.insert(number) {
            let before = last.insert(delivery["event"]["subject"].to_string(), number);
            assert!(before < Some(number), "{number} came after {before:?}");
        }
    }
}
