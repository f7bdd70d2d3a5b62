//! The cluster's settings, and the conflicts among them.

use std::path::PathBuf;
use std::time::Duration;

use http::Uri;
use millrace_cluster::LagLimit;
use millrace_core::Name;

use super::declare::settings;
use super::key::key;
use super::syntax::{
    duration, flag, host_and_port, lag_limit, name, number, one_of, path, text, topic, urls,
};
use super::{Settings, SettingsError, check_conflicts};

settings! {
    /// The settings of a cluster.
    struct ClusterSettings;

    /// The meta store. With its address, it makes the broker an instance of a cluster.
    meta_type: Option<()> = key("eventmesh.meta.type"), one_of(&[("etcd", ())]).optional();

    /// The members of etcd. Without a scheme, TLS is used if any `millrace.etcd.tls` key is set.
    meta_addr: Vec<String> = key("eventmesh.meta.addr"), urls();

    /// This instance's name. Unset, its address and traffic port.
    instance_id: Option<Name> = key("eventmesh.instance.id"), name().optional();

    /// Changes nothing: a cluster always keeps its positions in the meta store.
    offset_meta: bool = key("eventmesh.offset.meta").defaults_to("false"), flag();

    /// Both mean that one instance owns each group. The second insists on a cluster.
    needs_cluster: bool =
        key("eventmesh.delivery.topology").defaults_to("LOCAL_STICKY_PULL"),
        one_of(&[("LOCAL_STICKY_PULL", false), ("PARTITION_OWNED_PULL", true)]);

    /// The user to be in etcd.
    etcd_user: Option<String> = key("millrace.etcd.user"), text().optional();

    /// That user's password.
    etcd_password: Option<String> = key("millrace.etcd.password").secret(), text().optional();

    /// The authorities that vouch for etcd, in PEM. Unset, the system's.
    etcd_tls_ca: Option<PathBuf> = key("millrace.etcd.tls.ca"), path().optional();

    /// A certificate to show etcd, in PEM.
    etcd_tls_cert: Option<PathBuf> = key("millrace.etcd.tls.cert"), path().optional();

    /// Its private key, in PEM.
    etcd_tls_key: Option<PathBuf> = key("millrace.etcd.tls.key"), path().optional();

    /// What instances know each other by, and encrypt their links with. A cluster needs it.
    secret: Option<String> = key("millrace.cluster.secret").secret(), text().optional();

    /// The port for other instances. 0 picks a free one.
    port: u16 = key("millrace.cluster.port").defaults_to("0"), number(0..=u16::MAX);

    /// Where they reach that port. Unset, on the host of `eventmesh.http.advertisedAddr`, or this machine's address.
    advertised_addr: Option<String> = key("millrace.cluster.advertisedAddr"), host_and_port().optional();

    /// How often the lease is renewed. It lasts three times this.
    keepalive_interval: Duration =
        key("millrace.cluster.keepalive.interval").aliases(&["keepAliveInterval"]).defaults_to("10s"),
        duration("500ms", "10m");

    /// How often an instance tries to become the leader, while there is none.
    leader_interval: Duration =
        key("millrace.cluster.leader.interval").aliases(&["leaderInterval"]).defaults_to("10s"),
        duration("100ms", "1h");

    /// How often the scaling advice is worked out.
    work_interval: Duration =
        key("millrace.work.interval").aliases(&["work.interval"]).defaults_to("1m"),
        duration("100ms", "1d");

    /// How long a consumer takes for one event.
    work_event_time: Duration =
        key("millrace.work.averageMessageTimeEstimate").aliases(&["work.averageMessageTimeEstimate"]).defaults_to("20ms"),
        duration("1ms", "1s");

    /// How many groups an instance should have.
    work_groups_per_instance: u64 =
        key("millrace.work.maximumAppsPerInstance").aliases(&["work.maximumAppsPerInstance"]).defaults_to("50"),
        number(1..=1_000_000);

    /// The lag beyond which a group calls for more instances. Unset, lag never does.
    work_lag_max: Option<LagLimit> =
        key("millrace.work.maximumMessageLag").aliases(&["work.maximumMessageLag"]),
        lag_limit().optional();

    /// A topic that gets the advice.
    work_lag_topic: Option<Name> =
        key("millrace.work.excessMessageLagTopic").aliases(&["work.excessMessageLagTopic"]),
        topic().optional();

    /// A topic that gets which instance owns which groups.
    work_instances_topic: Option<Name> =
        key("millrace.work.instancesTopic").aliases(&["work.instancesTopic"]),
        topic().optional();
}

impl ClusterSettings {
    pub(crate) fn etcd_endpoints(&self) -> Vec<Uri> {
        let has_tls = self.etcd_tls_ca.is_some() || self.etcd_tls_cert.is_some();
        let scheme = |address: &str| match (address.contains("://"), has_tls) {
            (true, _) => "",
            (false, true) => "https://",
            (false, false) => "http://",
        };
        self.meta_addr
            .iter()
            .flat_map(|address| format!("{}{address}", scheme(address)).parse())
            .collect()
    }
}

impl Settings {
    pub(crate) fn is_in_cluster(&self) -> bool {
        self.cluster.meta_type.is_some()
    }

    pub(super) fn check_cluster(&self) -> Result<(), SettingsError> {
        let (cluster, is_in_cluster) = (&self.cluster, self.is_in_cluster());
        check_conflicts(&[
            (
                is_in_cluster == cluster.meta_addr.is_empty(),
                "eventmesh.meta.type and eventmesh.meta.addr are set together or not at all",
            ),
            (
                cluster.needs_cluster && !is_in_cluster,
                "eventmesh.delivery.topology=PARTITION_OWNED_PULL needs a cluster: set eventmesh.meta.type=etcd",
            ),
            (
                is_in_cluster && self.storage_backend().is_none(),
                "a cluster keeps its events in a backend, so eventmesh.storage.type must be kafka, rocketmq or rocketmq5",
            ),
            (
                is_in_cluster && cluster.secret.is_none(),
                "a cluster needs millrace.cluster.secret, the same on every instance",
            ),
            (
                cluster.etcd_user.is_some() != cluster.etcd_password.is_some(),
                "millrace.etcd.user and millrace.etcd.password are set together or not at all",
            ),
            (
                cluster.etcd_tls_cert.is_some() != cluster.etcd_tls_key.is_some(),
                "millrace.etcd.tls.cert and millrace.etcd.tls.key are set together or not at all",
            ),
        ])
    }
}
