//! Starts the export to an OpenTelemetry collector.

use std::sync::Arc;

use millrace_telemetry::{ExportReceiver, ExportSender};

use crate::settings::Settings;
use crate::state::ServerState;

/// Creates the export queue, if the settings name a collector.
pub(super) fn queue(settings: &Settings) -> Option<(ExportSender, ExportReceiver)> {
    (settings.otlp_grpc.is_some() || settings.otlp_http.is_some()).then(ExportSender::new)
}

/// Dropping the result exports what is left.
#[cfg(feature = "otlp")]
pub(super) fn export(
    state: &Arc<ServerState>,
    inbox: ExportReceiver,
) -> anyhow::Result<impl Sized + use<>> {
    use millrace_telemetry::otlp::{Config, Exporter, TIMEOUT};

    let (settings, state) = (&state.settings, Arc::clone(state));
    let mut resource = vec![
        ("service.name", "millrace".to_owned()),
        ("service.version", env!("CARGO_PKG_VERSION").to_owned()),
        ("service.instance.id", uuid::Uuid::new_v4().to_string()),
    ];
    resource.extend(settings.namespace.clone().map(|name| ("service.namespace", name)));
    resource.extend(settings.environment.clone().map(|name| ("deployment.environment.name", name)));
    let config = Config {
        grpc: settings.otlp_grpc.clone(),
        http: settings.otlp_http.clone(),
        agent: crate::http_client::agent(TIMEOUT),
        headers: settings.otlp_headers.clone(),
        interval: settings.otlp_interval,
        resource,
    };
    Exporter::start(config, inbox, move || crate::monitoring::collect(&state))
}

#[cfg(not(feature = "otlp"))]
pub(super) fn export(
    _: &Arc<ServerState>,
    _: ExportReceiver,
) -> anyhow::Result<std::convert::Infallible> {
    unreachable!("the settings refuse a collector in this build")
}
