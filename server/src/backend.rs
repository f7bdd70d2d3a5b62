//! Creates the backend that the settings ask for.

use anyhow::bail;
use millrace_storage_adapters::{Backend, BackendOptions, PRODUCE_TIMEOUT, Reporter, Tls};

use crate::settings::{BackendKind, KafkaClient, Settings};

/// Creates the backend. It is called on the adapter's thread, whose cores the backend's own threads
/// inherit.
pub(crate) type Connect = Box<dyn FnOnce(Reporter) -> anyhow::Result<Box<dyn Backend>> + Send>;

/// Checks the backend's settings, as far as that is possible without a server.
#[cfg_attr(not(all(feature = "kafka", feature = "rocketmq")), allow(unused_variables))]
pub(crate) fn prepare(
    settings: &Settings,
    client: &KafkaClient,
) -> anyhow::Result<Option<Connect>> {
    let options = BackendOptions {
        namespace: settings.namespace.clone(),
        group_suffix: settings.group_suffix.clone(),
        event_bytes_max: settings.message_size_max,
        produce_timeout: PRODUCE_TIMEOUT,
        retry_interval: settings.adapter_retry_interval,
        tls: Tls {
            ca: settings.adapter_tls_ca.clone(),
            skip_verify: settings.adapter_tls_skip_verify,
        },
    };
    match settings.backend() {
        None => Ok(None),
        #[cfg(feature = "kafka")]
        Some(BackendKind::Kafka) => kafka(settings, client, options).map(Some),
        #[cfg(feature = "rocketmq")]
        Some(kind @ (BackendKind::RocketMq | BackendKind::RocketMq5)) => {
            rocketmq(settings, kind, options).map(Some)
        }
        #[allow(unreachable_patterns, reason = "it is reached in a build without some backend")]
        Some(kind) => bail!("this build was made without {}", BackendKind::name(kind)),
    }
}

#[cfg(feature = "kafka")]
fn kafka(
    settings: &Settings,
    client: &KafkaClient,
    options: BackendOptions,
) -> anyhow::Result<Connect> {
    use millrace_storage_adapters::kafka;

    // No publisher waits for a forwarded copy, and fuller requests cost both sides far less.
    let batching = [("linger.ms", "20"), ("batch.size", "1000000")];
    let batching = batching.into_iter().filter(|_| settings.forward_to.is_some());
    let batching = batching.map(|(key, value)| (key.into(), value.into()));
    let config = kafka::Config {
        servers: settings.kafka_servers.join(","),
        format: settings.kafka_record_format,
        partitions: settings.kafka_partitions,
        replication_factor: settings.kafka_replication_factor,
        properties: batching.chain(client.properties()).collect(),
        web: Some(crate::http_client::agent(PRODUCE_TIMEOUT)),
    };
    kafka::check(&config, &options)?;
    Ok(Box::new(|reporter| Ok(kafka::connect(config, options, reporter)?)))
}

#[cfg(feature = "rocketmq")]
fn rocketmq(
    settings: &Settings,
    kind: BackendKind,
    options: BackendOptions,
) -> anyhow::Result<Connect> {
    use millrace_storage_adapters::rocketmq::{self, Consume, Keys};

    let (name_servers, cluster, consume) = match kind {
        BackendKind::RocketMq5 => {
            let consume = if settings.is_in_cluster() { Consume::Pull } else { Consume::Pop };
            (&settings.rocketmq5_servers, &settings.rocketmq5_cluster, consume)
        }
        _ => (&settings.rocketmq_servers, &settings.rocketmq_cluster, Consume::Pull),
    };
    let keys = settings.rocketmq_access_key.clone().zip(settings.rocketmq_secret_key.clone());
    let config = rocketmq::Config {
        name_servers: name_servers.clone(),
        // EventMesh's own files spell out the default name, so that name counts as no choice.
        cluster: Some(cluster.clone()).filter(|name| name != rocketmq::DEFAULT_CLUSTER),
        consume,
        has_lite_topics: kind == BackendKind::RocketMq5,
        keys: keys.map(|(access, secret)| Keys { access, secret }),
        tls: settings.rocketmq_tls,
        routes_dir: (settings.storage != crate::settings::Storage::Memory)
            .then(|| settings.data_dir.join("rocketmq-routes")),
    };
    rocketmq::check(&config, &options)?;
    Ok(Box::new(|reporter| Ok(rocketmq::connect(config, options, reporter)?)))
}
