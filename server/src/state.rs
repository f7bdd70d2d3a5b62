//! What all threads of a running broker share.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use millrace_core::Broker;
use millrace_frontend::{Authenticator, Observer, ShardMetrics, Tracer};
use millrace_telemetry::ExportSender;

use crate::audit::Audit;
use crate::limits::Limits;
use crate::metrics::Metrics;
use crate::security::SharedSecurity;
use crate::settings::Settings;

pub(crate) struct ServerState {
    /// The settings at the start. Those that reload may have changed since.
    pub(crate) settings: Settings,
    pub(crate) limits: Limits,
    pub(crate) frontend_config: Arc<millrace_frontend::Config>,
    pub(crate) broker: Arc<Broker>,
    pub(crate) metrics: Metrics,
    /// The open connections of all threads.
    pub(crate) connections: AtomicUsize,
    pub(crate) security: Arc<SharedSecurity>,
    pub(crate) audit: Audit,
    pub(crate) otlp: Option<ExportSender>,
    pub(crate) cluster: Option<Arc<millrace_cluster::Status>>,
}

impl ServerState {
    /// Creates the authenticator of one thread.
    pub(crate) fn authenticator(&self) -> Authenticator {
        Authenticator::new(Arc::clone(&self.frontend_config), self.security.policy())
    }

    /// Creates the observer of the shard that has these metrics.
    pub(crate) fn shard_observer(&self, metrics: Arc<ShardMetrics>) -> Observer {
        let Settings { traces_topic, namespace, .. } = &self.settings;
        let tracer = Tracer::new(self.otlp.clone(), traces_topic.clone(), namespace.clone());
        Observer::new(Arc::clone(&self.audit.log), metrics, tracer)
    }

    /// Creates the gateway's observer, which only audits. Its services have metrics of their own.
    pub(crate) fn gateway_observer(&self) -> Observer {
        Observer::new(Arc::clone(&self.audit.log), Arc::default(), Tracer::default())
    }
}

#[cfg(test)]
impl ServerState {
    /// The state of a broker with the default settings, one shard and one log.
    pub(crate) fn for_tests() -> Arc<Self> {
        use crate::policy::Plan;
        use crate::{configs, logging, security, settings};

        let plan =
            Plan::of(settings::load(None, &[], Default::default()).unwrap(), 8 << 30).unwrap();
        let (settings, references) = (plan.loaded.settings.clone(), &plan.loaded.references);
        let security = security::Security::load(&settings, references, &mut Vec::new()).unwrap();
        let config = plan.policies(1, None).default;
        let broker = Broker::new(millrace_core::Config { sync_interval_ms: Some(1000), ..config });
        Arc::new(Self {
            frontend_config: Arc::new(configs::frontend(&settings, &broker, 1, None)),
            metrics: Metrics::new([0].into_iter(), 1, logging::DroppedLines::default()),
            security: SharedSecurity::start(security, &broker).unwrap(),
            connections: AtomicUsize::new(usize::MAX),
            audit: Audit::start(&settings).unwrap().0,
            settings,
            limits: Limits::of(&plan),
            broker,
            otlp: None,
            cluster: None,
        })
    }
}
