//! A cluster in a namespace of its own, with a proxy on every connection of each instance.

use std::env;
use std::net::SocketAddr;
use std::ops::Index;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

pub(crate) use millrace_testkit::*;

use crate::proxy::Proxy;

pub(crate) const LEASE: Duration = Duration::from_secs(3);

/// A test that stops etcd takes the write lock, and the others take the read lock.
static ETCD: RwLock<()> = RwLock::new(());

pub(crate) struct Cluster {
    pub(crate) instances: Vec<Instance>,
    namespace: String,
    settings: Vec<String>,
    _lock: Result<RwLockReadGuard<'static, ()>, RwLockWriteGuard<'static, ()>>,
}

pub(crate) struct Instance {
    pub(crate) broker: Broker,
    pub(crate) to_etcd: Proxy,
    pub(crate) to_kafka: Proxy,
    pub(crate) from_peers: Proxy,
}

fn servers(name: &str) -> Vec<SocketAddr> {
    let parse = |text: &str| text.parse().expect("the tests need addresses, and no names");
    variable(name).split(',').map(parse).collect()
}

impl Cluster {
    pub(crate) fn of(size: usize, settings: &[&str]) -> Self {
        Self::start(size, settings, Ok(ETCD.read().unwrap_or_else(PoisonError::into_inner)))
    }

    /// A cluster whose test may stop etcd. If `scripts/test-servers` did not start that etcd, this
    /// prints that the test is skipped and returns `None`.
    pub(crate) fn with_own_etcd() -> Option<Self> {
        if env::var_os("MILLRACE_TEST_ETCD_FILES").is_none() {
            eprintln!("SKIPPED: this test stops etcd, which scripts/test-servers did not start");
            return None;
        }
        Some(Self::start(3, &[], Err(ETCD.write().unwrap_or_else(PoisonError::into_inner))))
    }

    fn start(
        size: usize,
        settings: &[&str],
        lock: Result<RwLockReadGuard<'static, ()>, RwLockWriteGuard<'static, ()>>,
    ) -> Self {
        let (namespace, settings) =
            (format!("t{}", fastrand::u32(..)), settings.iter().map(|&it| it.into()).collect());
        let mut cluster = Self { instances: Vec::new(), namespace, settings, _lock: lock };
        (0..size).for_each(|_| cluster.add(&[]));
        cluster.await_healthy();
        cluster
    }

    /// Adds an instance. Each has a different number of logs, so that a log position in one means
    /// nothing in another.
    pub(crate) fn add(&mut self, settings: &[&str]) {
        let [to_etcd, from_peers] = [Some(servers("ETCD")[0]), None].map(Proxy::new);
        let to_kafka = Proxy::to_kafka(&servers("KAFKA"));
        let number = self.instances.len();
        let launcher = launcher!(
            "eventmesh.storage.type=kafka",
            "eventmesh.meta.type=etcd",
            "millrace.cluster.secret=open sesame",
            "millrace.cluster.keepalive.interval=1s",
            "millrace.cluster.leader.interval=200ms",
            "millrace.adapter.retry.interval=200ms",
            format!("millrace.namespace={}", self.namespace),
            format!("millrace.wal.logs={}", 1 + number % 3),
            format!("eventmesh.instance.id=i{number}"),
            format!("eventmesh.http.advertisedAddr=i{number}.example:80"),
            format!("eventmesh.meta.addr={}", to_etcd.address),
            format!("kafka.bootstrap.servers={}", to_kafka.address),
            format!("millrace.cluster.advertisedAddr={}", from_peers.address),
        );
        let settings = self.settings.iter().map(String::as_str).chain(settings.iter().copied());
        let instance = Instance {
            broker: settings.fold(launcher, Launcher::set).start(),
            to_etcd,
            to_kafka,
            from_peers,
        };
        instance.connect_proxy();
        self.instances.push(instance);
    }

    pub(crate) fn restart(&mut self, number: usize) {
        self.instances[number].broker.restart();
        self.instances[number].connect_proxy();
    }

    /// Waits until every instance is a member, can own groups and is linked, and every group has an
    /// owner.
    #[track_caller]
    pub(crate) fn await_healthy(&self) {
        let is_healthy = |instance: &Instance| {
            let status = status(&instance.broker);
            let members = status["members"].as_array().into_iter().flatten();
            members.map(|it| it["able"] == true && it["linked"] == true).eq(vec![
                true;
                self.instances
                    .len()
            ]) && status["unownedGroups"] == 0
        };
        eventually("the cluster is whole", || self.instances.iter().all(is_healthy));
    }

    /// The instance that owns a client's subscription.
    #[track_caller]
    pub(crate) fn owner_of(&self, client: &str) -> usize {
        let owns = |instance: &Instance| {
            let rows = instance.broker.admin.get("/admin/subscriptions").expect(200).json();
            rows.as_array().unwrap().iter().any(|row| row["clientId"] == client)
        };
        wait_for("an instance owns it", || self.instances.iter().position(owns))
    }

    /// Runs a command of `scripts/test-servers`.
    pub(crate) fn etcd(&self, action: &str) {
        control_server(action, "etcd");
    }

    /// Compacts etcd up to its current revision.
    pub(crate) fn compact(&self) {
        let etcd = Client::new(servers("ETCD")[0]);
        let now = etcd.post("/v3/kv/range", json!({"key": "AA=="})).expect(200).json();
        etcd.post("/v3/kv/compaction", json!({"revision": now["header"]["revision"]})).expect(200);
    }
}

impl Index<usize> for Cluster {
    type Output = Broker;

    /// Wraps around, so that `owner + 1` is always another instance.
    fn index(&self, number: usize) -> &Broker {
        &self.instances[number % self.instances.len()].broker
    }
}

impl Instance {
    fn connect_proxy(&self) {
        let log = self.broker.process.log();
        let address = log
            .lines()
            .find_map(|line| line.split_once("listener=cluster address=")?.1.parse().ok());
        self.from_peers.set_target(address.unwrap());
    }
}

pub(crate) fn status(broker: &Broker) -> Value {
    broker.admin.get("/admin/cluster").expect(200).json()
}

/// A numbered event, whose subject spreads the numbers over the partitions.
pub(crate) fn spread(number: u64) -> Value {
    tick(number, &format!("s{}", number % 7))
}
