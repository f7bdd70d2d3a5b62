//! Publishes through EventMesh's gRPC service.

use anyhow::{Result, ensure};
use tokio::net::TcpStream;

use super::bench::{Bench, TOPIC};

const METHOD: &str = "/org.apache.eventmesh.cloudevents.v1.PublisherService/publish";
const IN_FLIGHT: usize = 64;

/// A protobuf field that has a length.
fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    let (mut out, mut length) = (vec![number << 3 | 2], bytes.len());
    while length >= 0x80 {
        out.push(length as u8 | 0x80);
        length >>= 7;
    }
    [&out, &[length as u8][..], bytes].concat()
}

/// One `CloudEvent` of `docs/eventmesh.proto`, framed for gRPC. Its `subject` is the topic.
fn message(bench: &Bench<'_>, number: usize) -> Vec<u8> {
    let topic = [field(1, b"subject"), field(2, &field(3, TOPIC.as_bytes()))].concat();
    let id = number.to_string();
    let fields = [id.as_bytes(), b"/desk", b"1.0", b"quote", &topic, bench.data.as_bytes()];
    let event = Vec::from_iter((1..).zip(fields).flat_map(|(number, bytes)| field(number, bytes)));
    [&[0][..], &(event.len() as u32).to_be_bytes(), &event].concat()
}

pub(super) fn publish(bench: &mut Bench<'_>) -> Result<f64> {
    bench.events = bench.events.min(20_000);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    bench.measure(|| runtime.block_on(publish_all(bench)))
}

async fn publish_all(bench: &Bench<'_>) -> Result<()> {
    let stream = TcpStream::connect(("127.0.0.1", bench.port + 1)).await?;
    stream.set_nodelay(true)?;
    let (mut client, connection) = h2::client::handshake(stream).await?;
    tokio::spawn(connection);
    for first in (0..bench.events).step_by(IN_FLIGHT) {
        let mut responses = Vec::new();
        for number in first..bench.events.min(first + IN_FLIGHT) {
            let request = ::http::Request::post(format!("http://localhost{METHOD}"))
                .header("content-type", "application/grpc");
            client = client.ready().await?;
            let (response, mut body) = client.send_request(request.body(())?, false)?;
            body.send_data(message(bench, number).into(), true)?;
            responses.push(response);
        }
        for response in responses {
            let mut body = response.await?.into_body();
            let answer = body.data().await.transpose()?.unwrap_or_default();
            body.flow_control().release_capacity(answer.len())?;
            ensure!(
                answer.windows(7).any(|it| it == b"success"),
                "a publish was refused: {answer:?}"
            );
        }
    }
    Ok(())
}
