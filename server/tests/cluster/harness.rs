//! A cluster in a namespace of its own, with a valve on every line of each instance.

use std::env;
use std::net::SocketAddr;
use std::ops::Index;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

pub(crate) use millrace_testkit::*;

use crate::valve::Valve;

pub(crate) const LEASE: Duration = Duration::from_secs(3);

/// A test that stops etcd has it to itself.
static ETCD: RwLock<()> = RwLock::new(());

pub(crate) struct Cluster {
    pub(crate) instances: Vec<Instance>,
    namespace: String,
    settings: Vec<String>,
    _turn: Result<RwLockReadGuard<'static, ()>, RwLockWriteGuard<'static, ()>>,
}

pub(crate) struct Instance {
    pub(crate) broker: Broker,
    pub(crate) to_etcd: Valve,
    pub(crate) to_kafka: Valve,
    pub(crate) from_peers: Valve,
}

fn servers(name: &str) -> Vec<SocketAddr> {
    let parse = |text: &str| text.parse().expect("the tests need addresses, and no names");
    variable(name).split(',').map(parse).collect()
}

impl Cluster {
    pub(crate) fn of(size: usize, settings: &[&str]) -> Self {
        Self::start(size, settings, Ok(ETCD.read().unwrap_or_else(PoisonError::into_inner)))
    }

    /// Only an etcd that the script started may be stopped, so with any other this says so and is `None`.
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
        turn: Result<RwLockReadGuard<'static, ()>, RwLockWriteGuard<'static, ()>>,
    ) -> Self {
        let (namespace, settings) =
            (format!("t{}", fastrand::u32(..)), settings.iter().map(|&it| it.into()).collect());
        let mut cluster = Self { instances: Vec::new(), namespace, settings, _turn: turn };
        (0..size).for_each(|_| cluster.add(&[]));
        cluster.await_whole();
        cluster
    }

    /// Each has another number of logs, so that no place in one means anything in another.
    pub(crate) fn add(&mut self, settings: &[&str]) {
        let [to_etcd, from_peers] = [Some(servers("ETCD")[0]), None].map(Valve::new);
        let to_kafka = Valve::to_kafka(&servers("KAFKA"));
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
        instance.connect_valve();
        self.instances.push(instance);
    }

    pub(crate) fn restart(&mut self, number: usize) {
        self.instances[number].broker.restart();
        self.instances[number].connect_valve();
    }

    /// Waits until all instances are members, able and linked, and every group has an owner.
    #[track_caller]
    pub(crate) fn await_whole(&self) {
        let is_whole = |instance: &Instance| {
            let status = status(&instance.broker);
            let members = status["members"].as_array().into_iter().flatten();
            members.map(|it| it["able"] == true && it["linked"] == true).eq(vec![
                true;
                self.instances
                    .len()
            ]) && status["unownedGroups"] == 0
        };
        eventually("the cluster is whole", || self.instances.iter().all(is_whole));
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

    /// Has etcd forget all but its present state.
    pub(crate) fn compact(&self) {
        let etcd = Client::new(servers("ETCD")[0]);
        let now = etcd.post("/v3/kv/range", json!({"key": "AA=="})).expect(200).json();
        etcd.post("/v3/kv/compaction", json!({"revision": now["header"]["revision"]})).expect(200);
    }
}

impl Index<usize> for Cluster {
    type Output = Broker;

    /// Counts round, so that `owner + 1` is another instance.
    fn index(&self, number: usize) -> &Broker {
        &self.instances[number % self.instances.len()].broker
    }
}

impl Instance {
    fn connect_valve(&self) {
        let log = self.broker.process.log();
        let address = log
            .lines()
            .find_map(|line| line.split_once("listener=cluster address=")?.1.parse().ok());
        self.from_peers.lead_to(address.unwrap());
    }
}

pub(crate) fn status(broker: &Broker) -> Value {
    broker.admin.get("/admin/cluster").expect(200).json()
}

/// Its subject spreads the numbers over the partitions.
pub(crate) fn spread(number: u64) -> Value {
    tick(number, &format!("s{}", number % 7))
}
