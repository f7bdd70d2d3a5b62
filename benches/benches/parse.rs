//! From the bytes of a publish to an event that is ready for the log.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput};
use millrace_benches::{EVENT_BYTES, event_json, parse_event};
use millrace_core::Parser;
use millrace_proto_http::{Head, HeaderSlots};

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("parse");

    let head = "POST /events/publish?topic=fx HTTP/1.1\r\nHost: localhost:10105\r\n\
        Content-Type: application/cloudevents+json\r\nContent-Length: 256\r\n\r\n";
    group.throughput(Throughput::Bytes(head.len() as u64)).bench_function("http_head", |bencher| {
        bencher.iter(|| {
            let mut slots = HeaderSlots::new();
            black_box(Head::parse(&mut black_box(head.as_bytes()), &mut slots).unwrap().unwrap());
        });
    });

    let mut parser = Parser::default();
    for bytes in [EVENT_BYTES, 4 << 10, 64 << 10] {
        let json = event_json(bytes);
        assert_eq!(json.len(), bytes);
        group.throughput(Throughput::Bytes(bytes as u64));
        group.bench_function(BenchmarkId::new("event", bytes), |bencher| {
            bencher.iter(|| parse_event(&mut parser, black_box(&json)));
        });
    }
    group.finish();
    criterion.final_summary();
}
