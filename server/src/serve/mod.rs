//! Starts the broker, waits for a signal, and stops it.

mod accept;
mod changes;
mod cores;
mod jwks;
mod lines;
mod reload;
mod sets;
mod storage;
mod telemetry;
mod threads;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use anyhow::{Context, bail, ensure};
use millrace_core::SETS_MAX;
use millrace_frontend::Port;
use millrace_io::Driver;
use millrace_telemetry::{ExportReceiver, ExportSender};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use tracing::level_filters::LevelFilter;

use self::accept::ListenerKind;
pub(crate) use self::cores::Cores;
use self::lines::RequestSockets;
use self::threads::{Parts, Threads};
use crate::audit::Audit;
use crate::backend::Connect;
use crate::limits::Limits;
use crate::metrics::Metrics;
use crate::policy::Plan;
use crate::security::{Security, SharedSecurity};
use crate::settings::{self, LogFormat, Settings};
use crate::state::ServerState;
use crate::{cluster, configs, logging, monitoring, routes};

/// The settings, checked as far as that is possible before anything is started.
pub(crate) struct Prepared {
    pub(crate) plan: Plan,
    pub(crate) security: Security,
    pub(crate) backend: Option<Connect>,
    pub(crate) cluster: Option<cluster::Plan>,
}

pub(crate) fn run(prepared: Prepared) -> anyhow::Result<ExitCode> {
    let Settings { log_level, log_format, .. } = prepared.plan.loaded.settings;
    let (otlp, otlp_inbox) = telemetry::queue(&prepared.plan.loaded.settings).unzip();
    let logging = logging::init(log_level, log_format, otlp.clone());
    match serve(prepared, &logging, otlp, otlp_inbox) {
        // Whatever collects the log must be able to read its last line too.
        Err(error) if log_format == LogFormat::Json => {
            tracing::error!("{error:#}");
            Ok(ExitCode::FAILURE)
        }
        result => result.map(|()| ExitCode::SUCCESS),
    }
}

fn serve(
    Prepared { mut plan, security, backend, cluster }: Prepared,
    logging: &logging::Guard,
    otlp: Option<ExportSender>,
    otlp_inbox: Option<ExportReceiver>,
) -> anyhow::Result<()> {
    let (settings, references) = (plan.loaded.settings.clone(), plan.loaded.references.clone());
    for warning in &plan.loaded.warnings {
        // A misspelt variable may leave the broker open, so even a quiet log gets these warnings.
        match settings.log_level {
            LevelFilter::ERROR => tracing::error!("{warning}"),
            _ => tracing::warn!("{warning}"),
        }
    }
    tracing::info!("{}", plan.memory);
    // With SIGXFSZ handled, a file size limit is an error from the disk, and does not kill the
    // process.
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP, SIGXFSZ])?;

    let usable = millrace_io::usable_cores()?;
    let cores = Cores::of(&settings, &usable);
    let (shards, helper_cores) = (cores.shards.len(), cores.helpers(&settings, &usable));
    let descriptors = millrace_io::raise_descriptor_limit();
    // When the broker drops root, it binds the ports first and opens the data as the user.
    // Otherwise the ports come last, so that a second broker reports the locked directory, and no
    // client waits for a recovery.
    let mut listeners = None;
    if let Some(user) = &settings.run_as_user {
        listeners = Some(accept::listen(&settings)?);
        become_user(user)?;
    }
    let driver = choose_driver(settings.driver)?;
    let (instance_id, cluster_status) =
        cluster.as_ref().map(|it| (it.instance_id, Arc::clone(&it.status))).unzip();
    let policies = |logs| Ok(plan.policies(logs, instance_id));
    let storage::Opened { mut storage, stores, mut placement } =
        storage::open(&settings, shards.max(usable.len()), &cores.shards, instance_id, policies)?;
    let broker = Arc::clone(&storage.broker);
    let listeners = listeners.map_or_else(|| accept::listen(&settings), Ok)?;
    let (local, _socket_file) = accept::listen_locally(&settings)?.unzip();
    let traffic_port = listeners[0].1.local_addr()?.port();
    let a2a = listeners.iter().find(|(kind, _)| *kind == ListenerKind::Http(Port::A2a));
    let a2a_port = a2a.map(|(_, listener)| listener.local_addr()).transpose()?.map(|it| it.port());
    let cluster = cluster.map(|it| it.listen(&settings, traffic_port, references)).transpose()?;

    if backend.is_some() {
        placement = placement.with_adapter();
    }
    if let Some(instance_id) = instance_id {
        placement = placement.with_relay(instance_id);
    }
    placement = placement.with_multicast().with_gateway();
    if a2a_port.is_some() {
        placement = placement.with_tasks(settings.message_size_max);
    }
    let (audit, _audit_guard) = Audit::start(&settings)?;
    let metrics =
        Metrics::new(cores.shards.into_iter(), storage.logs * SETS_MAX, logging.dropped_lines());
    let lines = RequestSockets::default().open_lines(&plan.multicast, &metrics.multicast)?;
    let frontend_config = configs::frontend(&settings, &broker, shards, cluster_status.clone());
    let state = Arc::new(ServerState {
        metrics,
        frontend_config: Arc::new(frontend_config),
        security: SharedSecurity::start(security, &broker)?,
        connections: AtomicUsize::new(0),
        settings,
        limits: Limits::of(&plan),
        broker,
        audit,
        otlp,
        cluster: cluster_status,
    });
    let _exporter = otlp_inbox.map(|inbox| telemetry::export(&state, inbox)).transpose()?;
    jwks::start_refreshing(Arc::clone(&state))?;
    let (routes, services) = routes::all(&state);
    let routes = Arc::new(routes);
    let parts = Parts { stores, routes: Arc::clone(&routes), services, backend, cluster, a2a_port };
    let threads = Threads::start(&state, placement, parts, &helper_cores, cores.adapter, driver)?;
    let mut request_sockets = lines.start(&threads);
    let acceptor = accept::spawn(listeners, local, &state, &threads.mailboxes, descriptors)?;
    monitoring::report_periodically(Arc::clone(&state))?;
    tracing::info!(
        shards,
        logs = state.broker.config.logs,
        topics = state.broker.topics(),
        "ready"
    );
    routes.prepare();

    for signal in &mut signals {
        match signal {
            SIGHUP => {
                reload::reload(&state, &mut plan, &mut storage, &mut request_sockets, &threads)
            }
            SIGXFSZ => {}
            _ => break,
        }
    }
    tracing::info!("stopping");
    acceptor.stop();
    threads.stop()?;
    ensure!(
        state.metrics.core_sum(|stats| &stats.logs_failed) == 0,
        "a log had stopped after a failed sync"
    );
    tracing::info!("stopped");
    Ok(())
}

fn become_user(user: &str) -> anyhow::Result<()> {
    let change =
        privdrop::PrivDrop::default().user(user).include_default_supplementary_groups().apply();
    change.with_context(|| format!("cannot run as {user:?} (millrace.run.as.user)"))?;
    tracing::info!(?user, "no longer root");
    Ok(())
}

fn choose_driver(wanted: settings::Driver) -> anyhow::Result<Driver> {
    let (driver, why) = match wanted {
        settings::Driver::Epoll => (Driver::Epoll, "millrace.io.driver says so".to_owned()),
        _ => match (Driver::probe_uring(), wanted) {
            (Ok(()), _) => (Driver::Uring, "the kernel allows it".to_owned()),
            (Err(error), settings::Driver::Uring) => {
                bail!("millrace.io.driver is uring, but io_uring is not available: {error}")
            }
            (Err(error), _) => (Driver::Epoll, format!("io_uring is not available: {error}")),
        },
    };
    tracing::info!("using {driver}: {why}");
    Ok(driver)
}
