//! Joins the broker to the cluster that the settings ask for.

use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use anyhow::{Context, Result};
use millrace_cluster::{AdviceConfig, Config, Etcd, Instance, LocalBroker, Status};
use millrace_core::cluster::InstanceId;
use millrace_core::relay::Input;
use millrace_core::{ApiError, Millis};

use crate::settings::{References, Settings};
use crate::state::ServerState;
use crate::{security, tls};

/// The cluster's settings, checked as far as that is possible without a server.
pub(crate) struct Plan {
    pub(crate) instance_id: InstanceId,
    pub(crate) status: Arc<Status>,
    etcd: Etcd,
}

/// A plan whose port is bound.
pub(crate) struct BoundPlan {
    plan: Plan,
    config: Config,
    listener: TcpListener,
    references: References,
}

impl Plan {
    pub(crate) fn of(settings: &Settings) -> Result<Option<Self>> {
        let (cluster, status) = (&settings.cluster, Arc::<Status>::default());
        if !settings.is_in_cluster() {
            return Ok(None);
        }
        let login = cluster.etcd_user.as_deref().zip(cluster.etcd_password.as_deref());
        let identity = cluster.etcd_tls_cert.as_deref().zip(cluster.etcd_tls_key.as_deref());
        let tls = tls::client_config(cluster.etcd_tls_ca.as_deref(), identity)
            .context("millrace.etcd.tls")?;
        let namespace = settings.namespace.as_deref().unwrap_or_default();
        let etcd = Etcd::new(&cluster.etcd_endpoints(), login, tls, namespace, Arc::clone(&status));
        Ok(Some(Self { instance_id: InstanceId(crate::random::number()?), etcd, status }))
    }

    pub(crate) fn listen(
        self,
        settings: &Settings,
        traffic_port: u16,
        references: References,
    ) -> Result<BoundPlan> {
        let (cluster, address) =
            (&settings.cluster, SocketAddr::new(settings.bind, settings.cluster.port));
        let listener = TcpListener::bind(address)
            .with_context(|| format!("cannot listen on {address} (millrace.cluster.port)"))?;
        let bound = listener.local_addr()?;
        tracing::info!(listener = %"cluster", address = %bound, "listening");
        let at = |port: u16| match settings
            .advertised_addr
            .as_ref()
            .and_then(|it| it.rsplit_once(':'))
        {
            Some((host, _)) => Ok(format!("{host}:{port}")),
            None => own_address(settings).map(|ip| SocketAddr::new(ip, port).to_string()),
        };
        let id = cluster
            .instance_id
            .as_ref()
            .map(|id| id.as_str().to_owned())
            .or(settings.advertised_addr.clone());
        let config = Config {
            instance_id: self.instance_id,
            id: id.map_or_else(|| at(traffic_port), Ok)?,
            address: cluster.advertised_addr.clone().map_or_else(|| at(bound.port()), Ok)?,
            url: settings.advertised_url().unwrap_or_default(),
            secret: cluster.secret.clone().unwrap_or_default(),
            namespace: settings.namespace.clone().unwrap_or_default(),
            keepalive_interval: cluster.keepalive_interval,
            leader_interval: cluster.leader_interval,
            work: AdviceConfig {
                interval: cluster.work_interval,
                event_time: cluster.work_event_time,
                groups_per_instance: cluster.work_groups_per_instance,
                lag_max: cluster.work_lag_max.clone(),
                lag_topic: cluster.work_lag_topic.clone(),
                instances_topic: cluster.work_instances_topic.clone(),
            },
        };
        Ok(BoundPlan { plan: self, config, listener, references })
    }
}

/// Returns the bound address or, if the broker is bound to all, the one from which it would call
/// etcd.
fn own_address(settings: &Settings) -> Result<IpAddr> {
    if !settings.bind.is_unspecified() {
        return Ok(settings.bind);
    }
    let towards = |etcd: &http::Uri| {
        // Connecting a datagram socket chooses a route, and sends nothing.
        let socket = UdpSocket::bind((settings.bind, 0)).ok()?;
        socket.connect(format!("{}:1", etcd.host()?)).and_then(|()| socket.local_addr()).ok()
    };
    let found =
        settings.cluster.etcd_endpoints().iter().find_map(towards).map(|address| address.ip());
    found.context("cannot tell this machine's address; set eventmesh.http.advertisedAddr")
}

impl BoundPlan {
    /// Joins the cluster. `wake` wakes the relay, which reads `inputs`. `started` is when the
    /// shards' clock was zero.
    pub(crate) fn join(
        self,
        state: &Arc<ServerState>,
        inputs: mpsc::Sender<Input>,
        wake: impl Fn() + Send + Sync + 'static,
        started: Instant,
    ) -> Arc<Instance> {
        let Self { plan: Plan { etcd, status, .. }, config, listener, references } = self;
        let broker = BrokerHandle { state: Arc::clone(state), references, inputs, wake, started };
        Instance::start(config, listener, Arc::new(etcd), Box::new(broker), status)
    }
}

struct BrokerHandle<Wake> {
    state: Arc<ServerState>,
    references: References,
    inputs: mpsc::Sender<Input>,
    wake: Wake,
    started: Instant,
}

impl<Wake: Fn() + Send + Sync> LocalBroker for BrokerHandle<Wake> {
    fn send_to_relay(&self, input: Input) {
        // The send fails only once the relay has ended.
        let _ = self.inputs.send(input);
        (self.wake)();
    }

    fn set_delivery_lease(&self, until: Instant) {
        self.state.broker.set_delivery_lease(Millis(
            until.saturating_duration_since(self.started).as_millis() as u64,
        ));
    }

    fn is_backend_up(&self) -> bool {
        self.state.metrics.backend.stats.up.get() == 1
    }

    fn check_rules(&self, rules: &str) -> Result<(), ApiError> {
        security::check_shared_rules(&self.state.settings, &self.references, rules)
            .map_err(|error| ApiError::parameter(format!("{error:#}")))
    }

    fn apply_rules(&self, rules: &str) {
        let ServerState { security, settings, metrics, .. } = &*self.state;
        if let Err(error) = security.share_rules(settings, &self.references, rules) {
            metrics.reloads_failed.count_shared();
            tracing::error!(error = ?format!("{error:#}"), "cannot put the shared rules in force");
        }
    }
}
