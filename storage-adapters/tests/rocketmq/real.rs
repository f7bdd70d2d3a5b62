//! Signatures, TLS, acks, and what other clients do, on a real server.
//! A test with `pop` in its name needs release 5.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::thread;
use std::time::Duration;

use bytes::BytesMut;
use millrace_storage_adapters::rocketmq::wire::{
    BrokerQueues, Request, Response, request_code, response_code,
};
use millrace_storage_adapters::rocketmq::{Config, Consume, Keys};
use millrace_storage_adapters::{BackendOptions, ErrorKind, Tls};
use serde_json::{Value, json};

use crate::support::{FROM_START, event_of_size, events, options, variable};
use crate::{config, connect};

/// Another client, which writes to the topic `t` on its first broker.
struct OtherClient {
    broker: String,
    topic: String,
}

impl OtherClient {
    fn new(name_server: &str, options: &BackendOptions) -> Self {
        let topic = format!("{}%t", options.namespace.as_ref().unwrap());
        let route = call(name_server, &Request::new(request_code::ROUTE).with("topic", &topic));
        let broker = BrokerQueues::decode_all(&route.body).unwrap().remove(0).master.unwrap();
        Self { broker, topic }
    }

    fn send(&self, queue: u32, flags: u32, properties: &[(&str, &str)], body: &[u8]) {
        let properties = properties.iter().map(|(name, value)| format!("{name}\x01{value}\x02"));
        let request = Request::new(request_code::SEND)
            .with("a", "stranger")
            .with("b", &self.topic)
            .with("c", "TBW102")
            .with("d", 4)
            .with("e", queue)
            .with("f", flags)
            .with("g", 1)
            .with("h", 0)
            .with("i", properties.collect::<String>());
        call(&self.broker, &request.with_body(body));
    }

    fn delete_topic(&self) {
        const DELETE_TOPIC: i32 = 215;
        call(&self.broker, &Request::new(DELETE_TOPIC).with("topic", &self.topic));
    }

    fn set_queues(&self, count: u32) {
        let request = Request::new(request_code::CREATE_TOPIC)
            .with("topic", &self.topic)
            .with("defaultTopic", "TBW102")
            .with("readQueueNums", count)
            .with("writeQueueNums", count)
            .with("perm", 6)
            .with("topicFilterType", "SINGLE_TAG")
            .with("order", false);
        call(&self.broker, &request);
    }
}

fn call(address: &str, request: &Request) -> Response {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(&request.encode(1, None)).unwrap();
    let (mut input, mut chunk) = (BytesMut::new(), [0; 4096]);
    loop {
        let len = stream.read(&mut chunk).unwrap();
        assert_ne!(len, 0, "{address} hung up");
        input.extend_from_slice(&chunk[..len]);
        if let Some(response) = Response::decode(&mut input).unwrap() {
            assert_eq!(response.code, response_code::OK, "{}", response.remark);
            return response;
        }
    }
}

#[test]
#[ignore = "needs RocketMQ: scripts/test-servers start rocketmq"]
fn other_producers_messages_become_events_by_pull_and_pop() {
    let (address, options) = (variable("MILLRACE_TEST_ROCKETMQ"), options());
    let mut driver = connect(Config { consume: Consume::Pop, ..config(&address) }, &options);
    let position = driver.fill("t", events(0..1)).position();
    let other = OtherClient::new(&address, &options);

    let mut packer = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(br#"{"px":1.5}"#).unwrap();
    other.send(0, 0x301, &[("KEYS", "EUR")], &packer.finish().unwrap());
    other.send(0, 0, &[], b"\xFF\x00");
    other.send(0, 1, &[], b"not zlib");
    other.send(0, 0, &[], br#"{"specversion":"1.0","id":"bare","source":"/s","type":"t"}"#);
    let attributes = [("specversion", "1.0"), ("id", "old"), ("source", "/s"), ("type", "t")];
    other.send(0, 0, &[&attributes[..], &[("datacontenttype", "text/plain")]].concat(), b"hi");
    let mut frame = b"\xEF\x01\x03\0\0\0\0\0\0\x04\0\0\0\0".to_vec();
    for (name, value) in attributes {
        frame.extend([&[0, name.len() as u8], name.as_bytes()].concat());
        frame.extend([&[0, 0, 0, value.len() as u8], value.as_bytes()].concat());
    }
    other.send(0, 0, &[], &frame);

    let expected = [
        json!({ "type": "millrace.record", "subject": "EUR", "data": { "px": 1.5 } }),
        json!({ "type": "millrace.record", "data_base64": "/wA=" }),
        json!({ "id": "bare" }),
        json!({ "id": "old", "datacontenttype": "text/plain", "data": "hi" }),
        json!({ "id": "old", "source": "/s" }),
    ];
    for tail in [driver.private_tail("t", position.clone()), driver.tail("t", position)] {
        let received = driver.read(tail, expected.len());
        assert_eq!((received.events.len(), received.unreadable), (expected.len(), 1));
        for ((event, _), expected) in received.events.iter().zip(&expected) {
            let event: Value = serde_json::from_str(&event.view().json()).unwrap();
            for (name, value) in expected.as_object().unwrap() {
                assert_eq!(&event[name], value, "{event}");
            }
        }
    }
}

#[test]
#[ignore = "needs RocketMQ: scripts/test-servers start rocketmq"]
fn an_added_queue_is_pulled_and_popped_from_its_start() {
    let (address, options) = (variable("MILLRACE_TEST_ROCKETMQ"), options());
    let mut driver = connect(Config { consume: Consume::Pop, ..config(&address) }, &options);
    driver.fill("t", events(0..1));
    let tails = [driver.private_tail("t", FROM_START), driver.tail("t", FROM_START)];
    tails.iter().for_each(|tail| driver.catch_up(*tail).assert_has(0..1));

    let other = OtherClient::new(&address, &options);
    other.set_queues(6);
    other.send(5, 0, &[], events(1..2)[0].view().json().as_bytes());
    for tail in tails {
        let received = driver.read(tail, 1);
        received.assert_has(1..2);
        assert_eq!((received.events[0].1.partition % 1000, received.events[0].1.offset), (5, 0));
    }
}

#[test]
#[ignore = "needs RocketMQ: scripts/test-servers start rocketmq"]
fn a_topic_that_is_created_again_is_read_from_its_start() {
    let (address, options) = (variable("MILLRACE_TEST_ROCKETMQ"), options());
    let mut driver = connect(config(&address), &options);
    let position = driver.fill("t", events(0..1)).position();
    let (other, tail) = (OtherClient::new(&address, &options), driver.tail("t", position));
    let send =
        |ids| events(ids).iter().for_each(|it| other.send(0, 0, &[], it.view().json().as_bytes()));
    send(1..11);
    driver.read(tail, 10).assert_has(1..11);

    other.delete_topic();
    // RocketMQ's own tools cannot recreate a topic faster than this.
    thread::sleep(Duration::from_secs(3));
    other.set_queues(4);
    send(20..50);
    let received = driver.read_until(tail, |received| received.ids().contains(&49));
    received.assert_has(20..50);
    assert!(received.lost > 0);
}

#[test]
#[ignore = "needs RocketMQ: scripts/test-servers start rocketmq"]
fn tls_works_with_the_name_server_and_the_brokers() {
    let ca = Path::new(&variable("MILLRACE_TEST_STATE")).join("rocketmq/cert.pem");
    let options = BackendOptions { tls: Tls { ca: Some(ca), skip_verify: false }, ..options() };
    let secure = Config { tls: true, ..config(&variable("MILLRACE_TEST_ROCKETMQ")) };
    let written = events(0..40).into_iter().chain([event_of_size(40, 200 << 10)]);
    connect(secure, &options).fill("t", written.collect()).assert_has(0..41);
}

/// The variables that name the servers with ACL 1.0 and 2.0.
const ACL_SERVERS: [&str; 2] = ["MILLRACE_TEST_ROCKETMQ_ACL1", "MILLRACE_TEST_ROCKETMQ_ACL"];

fn signed(server: &str, access: &str, secret: &str) -> Config {
    let keys = Some(Keys { access: access.into(), secret: secret.into() });
    Config { keys, consume: Consume::Pop, ..config(&variable(server)) }
}

/// Acks need rights too, also for the retry topic, and a refused ack would show only as a
/// redelivery.
fn popped_messages_are_redelivered_until_acked(server: &str) {
    // Longer than it takes for a message to be redelivered.
    const QUIET_PERIOD: Duration = Duration::from_secs(22);
    let (config, options) = (signed(server, "trader-key", "trader-secret"), options());
    let mut driver = connect(config.clone(), &options);
    driver.fill("t", events(0..30));
    let tail = driver.tail("t", FROM_START);
    driver.hold(tail);
    drop(driver);

    let mut driver = connect(config, &options);
    driver.write("t", events(30..60));
    let tail = driver.tail("t", FROM_START);
    driver.read(tail, 60).assert_has(0..60);
    while let Some(fetched) = driver.fetched_within(tail, QUIET_PERIOD) {
        assert!(fetched.events.is_empty(), "{fetched:?}");
        driver.backend.advance(tail);
    }
}

#[test]
#[ignore = "needs RocketMQ with ACL: scripts/test-servers start rocketmq_acl"]
fn popped_messages_are_redelivered_until_acked_with_acl_1() {
    popped_messages_are_redelivered_until_acked(ACL_SERVERS[0]);
}

#[test]
#[ignore = "needs RocketMQ with ACL: scripts/test-servers start rocketmq_acl"]
fn popped_messages_are_redelivered_until_acked_with_acl_2() {
    popped_messages_are_redelivered_until_acked(ACL_SERVERS[1]);
}

#[test]
#[ignore = "needs RocketMQ with ACL: scripts/test-servers start rocketmq_acl"]
fn wrong_keys_are_denied_and_not_quoted_in_the_error() {
    let wrong = |server| {
        let unsigned = Config { keys: None, ..signed(server, "", "") };
        [signed(server, "admin-key", "hunter2"), signed(server, "bob-key", "hunter2"), unsigned]
    };
    for config in ACL_SERVERS.into_iter().flat_map(wrong) {
        let mut driver = connect(config, &options());
        for error in [driver.down(), driver.try_write("t", events(0..1)).remove(0).unwrap_err()] {
            assert_eq!(error.kind, ErrorKind::Denied, "{error}");
            assert!(error.message.contains("secret key") && !error.message.contains("hunter2"));
        }
    }
}
