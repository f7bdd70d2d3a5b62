//! The cases that only publish.

use std::net::TcpStream;

use anyhow::{Result, ensure};
use itertools::Itertools;
use tungstenite::{Message, WebSocket};

use super::Case;
use super::bench::{Bench, TOPIC};
use crate::http::request;

pub(super) const CASES: &[(&str, Case)] = &[
    ("publish, native", native),
    ("publish, native with TLS", native),
    ("publish on `/ws`", multiplexed),
    ("publish in HTTP batches of 100", http_batches),
    ("publish by HTTP, pipelined", http),
    ("publish by HTTP in binary mode, pipelined", http_binary),
    ("publish by gRPC, 64 at once", super::grpc::publish),
];

fn native(bench: &mut Bench<'_>) -> Result<f64> {
    bench.measure(|| bench.publish())
}

pub(super) fn open_socket(bench: &Bench<'_>) -> Result<WebSocket<TcpStream>> {
    let stream = TcpStream::connect(("127.0.0.1", bench.port))?;
    stream.set_nodelay(true)?;
    Ok(tungstenite::client(format!("ws://127.0.0.1:{}/ws", bench.port), stream)?.0)
}

fn multiplexed(bench: &mut Bench<'_>) -> Result<f64> {
    let mut socket = open_socket(bench)?;
    bench.measure(|| {
        for numbers in &(0..bench.events).chunks(500) {
            let mut count = 0;
            for number in numbers {
                let event = bench.json(number);
                socket.write(Message::text(format!(
                    r#"{{"op":"publish","id":{number},"topic":"{TOPIC}","event":{event}}}"#
                )))?;
                count += 1;
            }
            socket.flush()?;
            for _ in 0..count {
                ensure!(
                    socket.read()?.to_text()?.starts_with(r#"{"op":"ok""#),
                    "a publish was refused"
                );
            }
        }
        Ok(())
    })
}

/// Each request of 100 events.
pub(super) fn batches(bench: &Bench<'_>) -> Vec<Vec<u8>> {
    let (target, numbers) =
        (format!("/events/publish-batch?topic={TOPIC}"), (0..bench.events).chunks(100));
    let bodies = numbers
        .into_iter()
        .map(|numbers| format!("[{}]", numbers.map(|it| bench.json(it)).join(",")));
    bodies.map(|body| request("", "POST", &target, &body)).collect()
}

fn http_batches(bench: &mut Bench<'_>) -> Result<f64> {
    let requests = batches(bench);
    bench.measure(|| bench.exchange(&requests))
}

fn http(bench: &mut Bench<'_>) -> Result<f64> {
    let target = format!("/events/publish?topic={TOPIC}");
    let requests =
        (0..bench.events).map(|it| request("", "POST", &target, &bench.json(it))).collect_vec();
    bench.measure(|| bench.exchange(&requests))
}

fn http_binary(bench: &mut Bench<'_>) -> Result<f64> {
    let (data, length) = (&bench.data, bench.data.len());
    let request = |number| {
        let subject = bench.subject(number);
        format!(
            "POST /events/publish?topic={TOPIC} HTTP/1.1\r\nHost: localhost\r\nce-specversion: 1.0\r\nce-id: {number}\r\n\
             ce-source: /desk\r\nce-type: quote\r\nce-subject: {subject}\r\nContent-Type: application/octet-stream\r\n\
             Content-Length: {length}\r\n\r\n{data}"
        )
    };
    let requests = (0..bench.events).map(|number| request(number).into_bytes()).collect_vec();
    bench.measure(|| bench.exchange(&requests))
}
