//! Which keys can have an effect, given the others. One that is set and cannot gives a warning.

use super::resolver::Row;
use super::syntax::same_duration;
use super::{BackendKind, KafkaClient, Settings, Storage};

pub(super) const OTHER_STORAGE: &str = "does not apply to this storage type";

/// What some keys begin with, whether they apply, and what to say if not. The first that fits counts.
type Scope = (&'static [&'static str], bool, &'static str);

#[rustfmt::skip]
fn scopes(it: &Settings, kafka: &KafkaClient) -> Vec<Scope> {
    use BackendKind::{Kafka, RocketMq, RocketMq5};
    let (backend, mesh) = (it.backend(), &it.mesh);
    let has_otlp = it.otlp_grpc.is_some() || it.otlp_http.is_some();
    let backend_has_tls = if backend == Some(Kafka) { kafka.protocol_has("ssl") } else { it.rocketmq_tls };
    let etcd_has_tls = it.cluster.etcd_endpoints().iter().all(|uri| uri.scheme_str() == Some("https"));
    let audits = it.audit_access.unwrap_or(it.access_file.is_some()) || it.audit_message || it.audit_cache || it.audit_stats;
    vec![
        (&["eventMesh.server.kafka.", "millrace.kafka."], backend == Some(Kafka), OTHER_STORAGE),
        (&["eventMesh.server.rocketmq."], backend == Some(RocketMq), OTHER_STORAGE),
        (&["eventMesh.server.rocketmq5."], backend == Some(RocketMq5), OTHER_STORAGE),
        (&["eventmesh.rocketmq5."], it.store() == Some(RocketMq5), OTHER_STORAGE),
        (&["millrace.rocketmq."], matches!(backend, Some(RocketMq | RocketMq5)), OTHER_STORAGE),
        (&["millrace.adapter.", "millrace.group.suffix"], backend.is_some(), OTHER_STORAGE),
        (&["millrace.backend."], it.store().is_some(), OTHER_STORAGE),
        (&["millrace.namespace"], backend.is_some() || has_otlp, OTHER_STORAGE),
        (&["millrace.data.dir", "millrace.wal.sync"], it.storage != Storage::Memory, OTHER_STORAGE),
        (&["millrace.adapter.tls."], backend_has_tls, "is unused, and THE LINK IS NOT ENCRYPTED, without security.protocol or millrace.rocketmq.tls"),
        (&["millrace.adapter.retry.count"], it.adapter_gives_up, "applies only with millrace.adapter.reconnect=parametrized_retry"),
        (&["eventmesh.instance.", "eventmesh.offset.meta", "eventmesh.a2a.taskstore", "millrace.etcd.", "millrace.cluster.", "millrace.work."], it.is_in_cluster(), "applies only in a cluster"),
        (&["millrace.etcd.tls."], etcd_has_tls, "is unused for an http:// address, where THE LINK IS NOT ENCRYPTED"),
        (&["millrace.tls.", "eventmesh.tls."], it.has_tls(), "applies only with a certificate, and TLS IS OFF"),
        (&["eventmesh.tls.keystore.password"], it.tls_keystore.is_some(), "applies only with eventmesh.tls.keystore"),
        (&["eventmesh.tls.truststore.password"], it.tls_truststore.is_some(), "applies only with eventmesh.tls.truststore"),
        (&["eventmesh.a2a.", "millrace.a2a."], mesh.has_a2a, "applies only with eventmesh.a2a.enabled=true"),
        (&["millrace.grpc."], mesh.grpc_port.is_some(), "applies only with eventmesh.grpc.port"),
        (&["millrace.webhook.", "millrace.connector."], !mesh.webhook_allow.is_empty(), "applies only with millrace.webhook.allow"),
        (&["millrace.bandwidth.", "millrace.batch."], mesh.grpc_port.is_none() && mesh.webhook_allow.is_empty(), "does not cover gRPC streams or webhooks"),
        (&["millrace.dedup.size"], it.dedup_window.is_some(), "applies only with millrace.dedup.window"),
        (&["millrace.otlp."], has_otlp, "applies only with millrace.otlp.grpc or millrace.otlp.http"),
        (&["millrace.audit.file"], audits, "applies only when something is audited"),
    ]
}

impl Row {
    /// To spell out a default asks for nothing.
    fn is_changed(&self) -> bool {
        let default = self.key.default;
        !self.shown.eq_ignore_ascii_case(default) && !same_duration(&self.shown, default)
    }
}

pub(super) fn warnings(settings: &Settings, kafka: &KafkaClient, rows: &[Row]) -> Vec<String> {
    let scopes = scopes(settings, kafka);
    let in_vain = |row: &Row| {
        let covers = |keys: &[&str]| keys.iter().any(|key| row.key.name.starts_with(key));
        let (.., problem) = scopes.iter().find(|(keys, applies, _)| !applies && covers(keys))?;
        Some(format!("{} (from {}) {problem}", row.key.name, row.origin))
    };
    let rows = rows.iter().filter(|row| row.is_changed());
    let mut warnings = Vec::from_iter(rows.filter_map(in_vain).chain(kafka.warnings()));
    if settings.adapter_tls_skip_verify {
        warnings
            .push("millrace.adapter.tls.skip.verify is on: anyone can pose as the backend".into());
    }
    warnings
}
