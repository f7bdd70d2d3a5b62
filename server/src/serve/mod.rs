//! Starts the broker, waits for a signal, and stops it.

mod accept;
mod cores;
mod fleet;
mod jwks;
mod storage;
mod telemetry;
pub(crate) mod tuning;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use anyhow::{Context, anyhow, bail, ensure};
use millrace_core::Placement;
use millrace_io::Driver;
use millrace_telemetry::{Inbox, Outbox};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use tracing::level_filters::LevelFilter;

use self::accept::Door;
pub(crate) use self::cores::Cores;
use self::fleet::Fleet;
use crate::access::Passwords;
use crate::api::{self, Port, Site};
use crate::audit::Audit;
use crate::backend::Connect;
use crate::cluster;
use crate::figures::{self, Figures};
use crate::guards::{Guards, InForce};
use crate::logging;
use crate::settings::{self, Loaded, LogFormat, References, Settings};

/// All that can be checked before anything is started.
pub(crate) struct Prepared {
    pub(crate) loaded: Loaded,
    pub(crate) guards: Guards,
    pub(crate) backend: Option<Connect>,
    pub(crate) cluster: Option<cluster::Plan>,
}

pub(crate) fn run(prepared: Prepared) -> anyhow::Result<ExitCode> {
    let Settings { log_level, log_format, .. } = prepared.loaded.settings;
    let (otlp, otlp_inbox) = telemetry::queue(&prepared.loaded.settings).unzip();
    let logging = logging::init(log_level, log_format, otlp.clone());
    match serve(prepared, &logging, otlp, otlp_inbox) {
        // Whatever collects the log must be able to read its last line too.
        Err(error) if log_format == LogFormat::Json => {
            tracing::error!("{error:#}");
            Ok(ExitCode::FAILURE)
        }
        outcome => outcome.map(|()| ExitCode::SUCCESS),
    }
}

fn serve(
    Prepared { loaded, guards, backend, cluster }: Prepared,
    logging: &logging::Guard,
    otlp: Option<Outbox>,
    otlp_inbox: Option<Inbox>,
) -> anyhow::Result<()> {
    let Loaded { settings, warnings, references, .. } = loaded;
    for warning in warnings {
        // A misspelt variable may leave the broker open, so a quiet log has these too.
        match settings.log_level {
            LevelFilter::ERROR => tracing::error!("{warning}"),
            _ => tracing::warn!("{warning}"),
        }
    }
    // Handling SIGXFSZ turns a file size limit into an error from the disk, instead of death.
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP, SIGXFSZ])?;

    let usable = millrace_io::usable_cores()?;
    let cores = Cores::of(&settings, &usable);
    let (shards, helper_cores) = (cores.shards.len(), cores.helpers(&settings, &usable));
    let descriptors = millrace_io::raise_descriptor_limit();
    // Root binds the ports, and the data belongs to the user. Otherwise the ports come last, so that a
    // second broker hears of the first, and no client waits for a recovery.
    let mut listeners = None;
    if let Some(user) = &settings.run_as_user {
        listeners = Some(accept::listen(&settings)?);
        become_user(user)?;
    }
    let driver = choose_driver(settings.driver)?;
    let (instance_id, cluster_status) =
        cluster.as_ref().map(|it| (it.instance_id, Arc::clone(&it.status))).unzip();
    let storage::Opened { broker, stores, pins, directory: _locked } =
        storage::open(&settings, shards.max(usable.len()), &cores.shards, instance_id)?;
    let listeners = listeners.map_or_else(|| accept::listen(&settings), Ok)?;
    let traffic_port = listeners[0].1.local_addr()?.port();
    let a2a = listeners.iter().find(|(door, _)| *door == Door::Http(Port::A2a));
    let a2a_port = a2a.map(|(_, listener)| listener.local_addr()).transpose()?.map(|it| it.port());
    let cluster =
        cluster.map(|it| it.listen(&settings, traffic_port, references.clone())).transpose()?;

    let placement =
        Placement::new(stores.iter().map(millrace_core::Store::topic_names), shards, pins);
    let placement = if backend.is_some() { placement.with_adapter() } else { placement };
    let placement = instance_id.into_iter().fold(placement, Placement::with_relay).with_gateway();
    let placement = a2a_port
        .map(|_| settings.message_size_max)
        .into_iter()
        .fold(placement, Placement::with_tasks);
    let (audit, _audit_guard) = Audit::start(&settings)?;
    let site = Arc::new(Site {
        figures: Figures::new(
            cores.shards.into_iter(),
            broker.config.logs,
            logging.dropped_lines(),
        ),
        guards: InForce::new(guards, &broker),
        passwords: Passwords::start()?,
        connections: AtomicUsize::new(0),
        settings,
        broker,
        audit,
        otlp,
        cluster: cluster_status,
    });
    let _exporter = otlp_inbox.map(|inbox| telemetry::export(&site, inbox)).transpose()?;
    jwks::keep_fresh(Arc::clone(&site))?;
    let fleet = Fleet::start(
        &site,
        placement,
        stores,
        (backend, cluster, a2a_port),
        &helper_cores,
        cores.adapter,
        driver,
    )?;
    let acceptor = accept::spawn(listeners, &site, &fleet.mailboxes, descriptors)?;
    figures::report_periodically(Arc::clone(&site))?;
    tracing::info!(shards, logs = site.broker.config.logs, topics = site.broker.topics(), "ready");
    api::prepare_descriptions();

    for signal in &mut signals {
        match signal {
            SIGHUP => reload(&site, &references),
            SIGXFSZ => {}
            _ => break,
        }
    }
    tracing::info!("stopping");
    acceptor.stop();
    fleet.stop()?;
    ensure!(
        site.figures.core_sum(|stats| &stats.logs_failed) == 0,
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

fn reload(site: &Site, references: &References) {
    let Site { settings, guards, broker, figures, .. } = site;
    if settings.access_file.is_none() && !settings.has_tls() {
        return tracing::info!("SIGHUP: there is nothing to reload");
    }
    let mut failures = guards.reload(settings, references, broker);
    failures.extend(guards.reread_keys().err());
    if !failures.is_empty() {
        figures.reloads_failed.count_shared();
    }
    for error in &failures {
        tracing::error!(error = ?format!("{error:#}"), "cannot reload, so what this file put in force stays");
    }
    if failures.is_empty() {
        tracing::info!("reloaded");
    }
}

pub(crate) fn random_u32() -> anyhow::Result<u32> {
    getrandom::u32().map_err(|error| anyhow!("cannot get random numbers: {error}"))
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
