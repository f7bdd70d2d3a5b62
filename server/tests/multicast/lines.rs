//! What a line sends, and how it answers requests.

use millrace_client::{Data, Incoming, PollingClient, Template};
use millrace_protocol::Value as Attribute;
use millrace_protocol::native::WholeEvent;

use super::*;

#[test]
fn events_that_are_ready_together_share_packets_and_an_idle_line_has_heartbeats() {
    let (a, b) = (Listener::new(), Listener::new());
    let broker =
        with_policy(&table(format!("{}, {}", a.address(), b.address()), "packet_size = 200"))
            .start();
    let first = a.next();
    assert_eq!((first.sequence, first.bytes), (1, 20));
    assert!(first.session.0.iter().all(u8::is_ascii_alphanumeric));
    publish(&broker, 1..2);
    assert_eq!(a.expect(1..2), b.expect(1..2));
    broker.publish("other", &event("not-sent"));
    publish(&broker, 2..100);
    let packets = a.expect(2..100);
    assert_eq!(packets, b.expect(2..100));
    assert!(packets.len() == 6 && packets.iter().all(|packet| packet.bytes <= 200), "{packets:?}");
    for _ in 0..2 {
        assert_eq!(a.next(), Received { sequence: 100, messages: Vec::new(), ..first });
    }
    assert_eq!(broker.metric("millrace_multicast_events_total"), 99);
}

#[test]
fn a_message_is_the_data_or_the_whole_event_however_that_was_published() {
    let (data, whole) = (Listener::new(), Listener::new());
    let policy = table(data.address(), "") + &table(whole.address(), "payload = 'event'");
    let broker = with_policy(&policy).start();
    broker.publish(
        "t",
        &with(event("a"), json!({"datacontenttype": "a/b", "data_base64": "QUJD", "seq": 7})),
    );
    broker.publish("t", &json!({"specversion": "1.0", "id": "b", "source": "/", "type": "t"}));
    let mut client = PollingClient::connect(broker.url("").as_str()).unwrap();
    client.publish("t", Template::new("/test", "test").event(Data::bytes(b"raw"))).unwrap();
    client.flush();
    let mut messages = Vec::new();
    while messages.len() < 3 {
        messages.extend(data.next_events().messages);
    }
    assert_eq!(messages, ["ABC", "", "raw"]);

    let packet = whole.next_events();
    let event = WholeEvent::read(packet.messages[0].as_bytes()).unwrap();
    assert_eq!(event.data, Data::bytes(b"ABC"));
    let attributes = ["specversion", "id", "seq"].map(|name| event.attributes.get(name).unwrap());
    assert_eq!(attributes, [Attribute::Text("1.0"), Attribute::Text("a"), Attribute::Integer(7)]);
}

#[test]
fn an_event_that_fits_no_packet_is_refused_and_takes_no_other_with_it() {
    let line = Listener::new();
    let broker = with_policy(&table(line.address(), "")).start();
    let sized = |bytes| {
        with(event("a"), json!({"datacontenttype": "text/plain", "data": "x".repeat(bytes)}))
    };
    for route in ["/events/publish?topic=t", "/events/request?topic=t"] {
        broker.post(route, sized(1379)).refused(413, "too_large", "room for 1378");
    }
    broker.publish("other", &sized(5000));
    broker.publish("t", &sized(1378));
    assert_eq!(line.next_events().bytes, 1400);

    let (mut client, template) =
        (PollingClient::connect(broker.url("").as_str()).unwrap(), Template::new("/", "t"));
    for bytes in [1, 1, 1379, 1378, 1] {
        client.publish("t", template.event(Data::bytes(&vec![0; bytes]))).unwrap();
    }
    let mut refused = Vec::new();
    eventually("all are answered", || {
        client.poll(|_, incoming| {
            if let Incoming::Published(numbers, Err(error)) = incoming {
                refused.push((numbers, error.code().map(str::to_owned)));
            }
        });
        client.unanswered().is_empty()
    });
    assert_eq!(refused, [(2..3, Some("too_large".into()))]);
}

#[test]
fn requests_are_answered_from_the_log_and_only_to_those_who_may_ask() {
    let (line, asker, stranger) = (Listener::new(), Listener::new(), Listener::on("127.0.0.2"));
    let launcher = with_policy("").set("millrace.wal.segment.size=64KiB");
    let mut broker = launcher.start();
    (0..20).for_each(|batch| publish(&broker, batch * 100 + 1..batch * 100 + 101));
    broker.publish("t", &with(event("old"), json!({"data": "x".repeat(3000)})));
    write_policy(&launcher, &table(line.address(), "request_allow = ['127.0.0.1']"));
    broker.restart();
    let Received { session, sequence: 2002, .. } = line.next() else {
        panic!("it starts at the end")
    };

    asker.request(&broker, session, 5, 3);
    asker.expect(5..8);
    asker.request(&broker, session, 1000, u16::MAX);
    let answer = asker.next();
    assert!(answer.bytes <= 1400 && answer.messages.len() > 50, "{answer:?}");
    assert!(
        answer.messages.iter().zip(1000..).all(|(message, number)| *message == data_of(number))
    );
    asker.request(&broker, session, 2001, 1);
    assert_eq!(
        asker.next().messages[0].len(),
        3002,
        "an event from before the limit goes by itself"
    );

    stranger.request(&broker, session, 1, 1);
    broker.await_metric("millrace_multicast_requests_forbidden_total", 1);
    asker.request(&broker, LineSession(*b"0123456789"), 1, 1);
    asker.request(&broker, session, 1, 0);
    for bytes in [0, 19, 21, 5000] {
        asker.0.send_to(&vec![b'0'; bytes], request_address(&broker)).unwrap();
    }
    broker.await_metric("millrace_multicast_requests_invalid_total", 6);
    for sequence in [0, 2002, u64::MAX] {
        asker.request(&broker, session, sequence, 10);
    }
    broker.await_metric("millrace_multicast_requests_unavailable_total", 3);
    assert_eq!(broker.metric("millrace_multicast_requests_answered_total"), 3);
}

#[test]
fn a_deleted_topic_keeps_its_session_and_gives_up_no_deleted_event() {
    let (line, asker) = (Listener::new(), Listener::new());
    let broker = with_policy(&table(line.address(), "")).start();
    publish(&broker, 1..4);
    let session = line.expect(1..4)[0].session;
    broker.admin.call("DELETE", "/admin/topics?topic=t", &[], b"").expect(200);
    eventually("the line goes on", || broker.process.log().matches("line starts").count() == 2);
    publish(&broker, 4..6);
    assert_eq!(line.expect(4..6)[0].session, session);
    asker.request(&broker, session, 3, 2);
    broker.await_metric("millrace_multicast_requests_unavailable_total", 1);
}

#[test]
fn a_rate_holds_back_packets_and_answers_but_drops_none() {
    let (line, asker) = (Listener::new(), Listener::new());
    let limits = "packet_size = 100\nrate = '40KB'\nrequest_rate = 40";
    let (broker, began) = (with_policy(&table(line.address(), limits)).start(), Instant::now());
    (0..30).for_each(|batch| publish(&broker, batch * 50 + 1..batch * 50 + 51));
    let packets = line.expect(1..1501);
    let bytes: usize = packets.iter().map(|packet| packet.bytes).sum();
    assert!(bytes as f64 <= 40_000.0 * began.elapsed().as_secs_f64() + 300.0);

    let began = Instant::now();
    (1..21).for_each(|sequence| asker.request(&broker, packets[0].session, sequence, 1));
    asker.expect(1..21);
    assert!(began.elapsed() >= Duration::from_millis(18 * 25));
}

#[test]
fn the_session_changes_only_when_an_offset_could_be_used_again() {
    let line = Listener::new();
    let start = |launcher: &Launcher| {
        line.drain();
        (launcher.start(), line.next())
    };
    let launcher = with_policy(&table(line.address(), ""));
    let (mut broker, first) = start(&launcher);
    publish(&broker, 1..3);
    for stop in [Broker::kill, |broker: &mut Broker| drop(broker.stop())] {
        stop(&mut broker);
        let again;
        (broker, again) = start(&launcher);
        assert_eq!((again.session, again.sequence), (first.session, 3));
    }
    broker.stop();

    let copy = with_policy(&table(line.address(), ""));
    let copied = millrace_testkit::command("cp")
        .arg("-r")
        .args([launcher.data_dir(), copy.data_dir()])
        .status();
    assert!(copied.unwrap().success());
    let restored = start(&copy).1;
    assert!(restored.session != first.session && restored.sequence == 3);

    let mut sessions = vec![first.session];
    for way in ["-rT", "-aT"] {
        let mut restore = millrace_testkit::command("cp");
        assert!(
            restore
                .arg(way)
                .args([copy.data_dir(), launcher.data_dir()])
                .status()
                .unwrap()
                .success()
        );
        let (mut broker, restored) = start(&launcher);
        assert!(!sessions.contains(&restored.session), "after cp {way}");
        sessions.push(restored.session);
        broker.stop();
        let mut backup = millrace_testkit::command("cp");
        assert!(
            backup
                .arg("-aT")
                .args([launcher.data_dir(), copy.data_dir()])
                .status()
                .unwrap()
                .success()
        );
    }

    let in_memory =
        with_policy(&(table(line.address(), "") + "[[topic]]\nmatch = 't'\nstorage = 'memory'"));
    let [first, second] = [(); 2].map(|()| start(&in_memory).1.session);
    assert_ne!(first, second);
}
