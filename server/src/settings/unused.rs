//! Warns of keys that are set but have no effect, given the other settings.

use super::resolver::ResolvedKey;
use super::syntax::same_duration;
use super::{BackendKind, KafkaClient, Settings, Storage};

pub(super) const OTHER_STORAGE: &str = "does not apply to this storage type";

/// Key prefixes, whether those keys apply, and the warning if they do not. A key gets the warning
/// of the first scope that covers it and does not apply.
type Scope = (&'static [&'static str], bool, &'static str);

#[rustfmt::skip]
fn scopes(settings: &Settings, kafka: &KafkaClient) -> Vec<Scope> {
    use BackendKind::{Kafka, RocketMq, RocketMq5};
    let (backend, gateway) = (settings.backend(), &settings.gateway);
    let has_otlp = settings.otlp_grpc.is_some() || settings.otlp_http.is_some();
    let backend_has_tls = if backend == Some(Kafka) { kafka.protocol_has("ssl") } else { settings.rocketmq_tls };
    let etcd_has_tls = settings.cluster.etcd_endpoints().iter().all(|uri| uri.scheme_str() == Some("https"));
    let audits = settings.audit_access.unwrap_or(settings.access_file.is_some()) || settings.audit_message || settings.audit_cache || settings.audit_stats;
    vec![
        (&["eventMesh.server.kafka.", "millrace.kafka."], backend == Some(Kafka), OTHER_STORAGE),
        (&["eventMesh.server.rocketmq."], backend == Some(RocketMq), OTHER_STORAGE),
        (&["eventMesh.server.rocketmq5."], backend == Some(RocketMq5), OTHER_STORAGE),
        (&["eventmesh.rocketmq5."], settings.storage_backend() == Some(RocketMq5), OTHER_STORAGE),
        (&["millrace.rocketmq."], matches!(backend, Some(RocketMq | RocketMq5)), OTHER_STORAGE),
        (&["millrace.adapter.", "millrace.group.suffix"], backend.is_some(), OTHER_STORAGE),
        (&["millrace.backend."], settings.storage_backend().is_some(), OTHER_STORAGE),
        (&["millrace.namespace"], backend.is_some() || has_otlp, OTHER_STORAGE),
        (&["millrace.data.dir", "millrace.wal.sync"], settings.storage != Storage::Memory, OTHER_STORAGE),
        (&["millrace.adapter.tls."], backend_has_tls, "is unused, and THE LINK IS NOT ENCRYPTED, without security.protocol or millrace.rocketmq.tls"),
        (&["millrace.adapter.retry.count"], settings.adapter_limits_retries, "applies only with millrace.adapter.reconnect=parametrized_retry"),
        (&["eventmesh.instance.", "eventmesh.offset.meta", "eventmesh.a2a.taskstore", "millrace.etcd.", "millrace.cluster.", "millrace.work."], settings.is_in_cluster(), "applies only in a cluster"),
        (&["millrace.etcd.tls."], etcd_has_tls, "is unused for an http:// address, where THE LINK IS NOT ENCRYPTED"),
        (&["millrace.tls.", "eventmesh.tls."], settings.has_tls(), "applies only with a certificate, and TLS IS OFF"),
        (&["eventmesh.tls.keystore.password"], settings.tls_keystore.is_some(), "applies only with eventmesh.tls.keystore"),
        (&["eventmesh.tls.truststore.password"], settings.tls_truststore.is_some(), "applies only with eventmesh.tls.truststore"),
        (&["eventmesh.a2a.", "millrace.a2a."], gateway.has_a2a, "applies only with eventmesh.a2a.enabled=true"),
        (&["millrace.grpc."], gateway.grpc_port.is_some(), "applies only with eventmesh.grpc.port"),
        (&["millrace.webhook.", "millrace.connector."], !gateway.webhook_allow.is_empty(), "applies only with millrace.webhook.allow"),
        (&["millrace.bandwidth.", "millrace.batch."], gateway.grpc_port.is_none() && gateway.webhook_allow.is_empty(), "does not cover gRPC streams or webhooks"),
        (&["millrace.dedup.size"], settings.dedup_window.is_some() || settings.policy_file.is_some(), "applies only with millrace.dedup.window"),
        (&["millrace.otlp."], has_otlp, "applies only with millrace.otlp.grpc or millrace.otlp.http"),
        (&["millrace.audit.file"], audits, "applies only when something is audited"),
    ]
}

impl ResolvedKey {
    /// Whether the value differs from the default. A default that is spelled out gives no warning.
    fn is_changed(&self) -> bool {
        let default = self.key.default;
        !self.shown.eq_ignore_ascii_case(default) && !same_duration(&self.shown, default)
    }
}

pub(super) fn warnings(
    settings: &Settings,
    kafka: &KafkaClient,
    keys: &[ResolvedKey],
) -> Vec<String> {
    let scopes = scopes(settings, kafka);
    let warning_for = |resolved: &ResolvedKey| {
        let covers = |keys: &[&str]| keys.iter().any(|key| resolved.key.name.starts_with(key));
        let (.., problem) = scopes.iter().find(|(keys, applies, _)| !applies && covers(keys))?;
        Some(format!("{} (from {}) {problem}", resolved.key.name, resolved.origin))
    };
    let keys = keys.iter().filter(|resolved| resolved.is_changed());
    let mut warnings = Vec::from_iter(keys.filter_map(warning_for).chain(kafka.warnings()));
    if settings.adapter_tls_skip_verify {
        warnings
            .push("millrace.adapter.tls.skip.verify is on: anyone can pose as the backend".into());
    }
    warnings
}
