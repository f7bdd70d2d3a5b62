//! OTLP's two transports, gRPC and HTTP. Both block.

use std::time::Duration;

use anyhow::{Result, ensure};
use http::{HeaderMap, Uri};
use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::collector::logs::v1::logs_service_client::LogsServiceClient;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::metrics::v1::metrics_service_client::MetricsServiceClient;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_client::TraceServiceClient;
use prost::Message;
use tokio::runtime::{Builder, Runtime};
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, ClientTlsConfig};

/// The longest that one call to a collector may take.
pub const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(super) enum ExportRequest {
    Metrics(ExportMetricsServiceRequest),
    Spans(ExportTraceServiceRequest),
    Lines(ExportLogsServiceRequest),
}

pub(super) enum Transport {
    Grpc { runtime: Runtime, channel: Channel, headers: HeaderMap },
    Http { agent: ureq::Agent, url: String, headers: HeaderMap },
}

impl Transport {
    pub(super) fn grpc(url: Uri, headers: HeaderMap) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let is_secure = url.scheme_str() == Some("https");
        let mut endpoint = Channel::builder(url).connect_timeout(TIMEOUT).timeout(TIMEOUT);
        if is_secure {
            endpoint = endpoint.tls_config(ClientTlsConfig::new().with_native_roots())?;
        }
        let channel = runtime.block_on(async { endpoint.connect_lazy() });
        Ok(Self::Grpc { runtime, channel, headers })
    }

    pub(super) fn http(agent: ureq::Agent, url: &Uri, headers: HeaderMap) -> Self {
        let url = url.to_string().trim_end_matches('/').to_owned();
        Self::Http { agent, url, headers }
    }

    pub(super) fn send(&self, export: ExportRequest) -> Result<()> {
        match self {
            Self::Grpc { runtime, channel, headers } => {
                Ok(runtime.block_on(call_grpc(channel.clone(), headers, export))?)
            }
            Self::Http { agent, url, headers } => {
                let (path, body) = match export {
                    ExportRequest::Metrics(it) => ("metrics", it.encode_to_vec()),
                    ExportRequest::Spans(it) => ("traces", it.encode_to_vec()),
                    ExportRequest::Lines(it) => ("logs", it.encode_to_vec()),
                };
                let request = agent.post(format!("{url}/v1/{path}"));
                let request =
                    headers.iter().fold(request, |it, (name, value)| it.header(name, value));
                let mut response = request.content_type("application/x-protobuf").send(&body)?;
                ensure!(
                    response.status().is_success(),
                    "the collector answers {}",
                    response.status()
                );
                // Only a connection that is read to its end is used again.
                Ok(response.body_mut().read_to_vec().map(drop)?)
            }
        }
    }
}

async fn call_grpc(
    channel: Channel,
    headers: &HeaderMap,
    export: ExportRequest,
) -> tonic::Result<()> {
    fn with_headers<T>(headers: &HeaderMap, message: T) -> tonic::Request<T> {
        tonic::Request::from_parts(
            MetadataMap::from_headers(headers.clone()),
            Default::default(),
            message,
        )
    }
    match export {
        ExportRequest::Metrics(it) => {
            MetricsServiceClient::new(channel).export(with_headers(headers, it)).await.map(drop)
        }
        ExportRequest::Spans(it) => {
            TraceServiceClient::new(channel).export(with_headers(headers, it)).await.map(drop)
        }
        ExportRequest::Lines(it) => {
            LogsServiceClient::new(channel).export(with_headers(headers, it)).await.map(drop)
        }
    }
}
