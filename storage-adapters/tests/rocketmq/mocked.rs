//! Settings, TLS, and responses that a real server cannot easily be made to give.

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use millrace_core::{Name, TailFrom};
use millrace_storage_adapters::rocketmq::wire::{request_code, response_code};
use millrace_storage_adapters::rocketmq::{self, Config, Consume, Error, Keys, check};
use millrace_storage_adapters::{BackendOptions, ErrorKind, ProduceId, TailId, Tls};
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::rustls::{ServerConfig, crypto};

use crate::mock::{self, MockRequest, MockResponse, stored};
use crate::support::{FROM_START, TIMEOUT, event_of_size, events, options};
use crate::{config, connect};

#[test]
fn bad_settings_are_refused_and_keys_are_not_shown() {
    assert!(matches!(check(&Config::default(), &options()), Err(Error::NoNameServer)));
    assert!(matches!(check(&config("localhost"), &options()), Err(Error::Address(_))));
    let suffixed = BackendOptions { group_suffix: "x".repeat(120), ..options() };
    assert!(matches!(check(&config("[::1]:9876"), &suffixed), Err(Error::Group)));
    let empty = tempfile::NamedTempFile::new().unwrap();
    let trusting = BackendOptions {
        tls: Tls { ca: Some(empty.path().into()), skip_verify: false },
        ..options()
    };
    let secure = Config { tls: true, ..config("localhost:9876") };
    assert!(matches!(check(&secure, &trusting), Err(Error::Authorities { .. })));

    let keys = Some(Keys { access: "alice".into(), secret: "hunter2".into() });
    assert!(!format!("{:?}", Config { keys, ..secure }).contains("hunter2"));
}

#[test]
#[allow(deprecated, reason = "ring is the provider that the client has")]
fn tls_trusts_the_given_authorities_only() {
    let certify = |name: &str| rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
    let serve = |identity: &rcgen::CertifiedKey<rcgen::KeyPair>| {
        let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
        let tls = ServerConfig::builder_with_provider(crypto::ring::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![identity.cert.der().clone()], key.into());
        mock::start(Some(tls.unwrap()), |_| None)
    };
    let (right, misnamed) = (certify("127.0.0.1"), certify("elsewhere.invalid"));
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("ca.pem");
    std::fs::write(&file, right.cert.pem() + &misnamed.cert.pem()).unwrap();

    let unknown = serve(&certify("127.0.0.1"));
    for (address, ca, skip_verify, expected_kind) in [
        (&serve(&right), &*file, false, None),
        (&serve(&right), folder.path(), false, None),
        (&serve(&misnamed), &*file, false, Some(ErrorKind::Denied)),
        (&unknown, &*file, false, Some(ErrorKind::Denied)),
        (&unknown, &*file, true, None),
    ] {
        let options = BackendOptions { tls: Tls { ca: Some(ca.into()), skip_verify }, ..options() };
        let mut driver = connect(Config { tls: true, ..config(address) }, &options);
        let result = driver.try_write("t", vec![event_of_size(0, 200 << 10)]).remove(0);
        assert_eq!(result.as_ref().err().map(|error| error.kind), expected_kind, "{result:?}");
    }
}

#[test]
fn a_silent_name_server_is_skipped() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let name_servers = vec![silent.local_addr().unwrap().to_string(), mock::start(None, |_| None)];
    let mut driver = connect(Config { name_servers, ..Config::default() }, &options());
    assert_eq!(driver.write("t", events(0..3)).len(), 3);
    driver.up();
}

#[test]
fn dropping_the_backend_ends_its_thread_while_requests_are_in_flight() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = config(&silent.local_addr().unwrap().to_string());
    let (sender, reports) = mpsc::channel();
    let reporter = Arc::new(move |report| _ = sender.send(report));
    let options = BackendOptions { produce_timeout: 2 * TIMEOUT, ..options() };
    let mut backend = rocketmq::connect(config, options, reporter).unwrap();
    let topic = Name::topic("t").unwrap();
    backend.produce(ProduceId(1), &topic, events(0..1));
    backend.tail(TailId(2), &topic, FROM_START, true);
    let _connection = silent.accept().unwrap();

    drop(backend);
    // Every task holds the reporter, so the channel disconnects only when all of them are gone.
    let end = std::iter::repeat_with(|| reports.recv_timeout(TIMEOUT)).find_map(Result::err);
    assert_eq!(end, Some(RecvTimeoutError::Disconnected));
}

#[test]
fn a_write_is_repeated_only_if_it_was_not_stored() {
    const FLUSH_TIMED_OUT: i32 = 10;
    let codes = Arc::new(Mutex::new(vec![
        FLUSH_TIMED_OUT,
        response_code::OK,
        response_code::GOING_AWAY,
        response_code::BUSY,
    ]));
    let left = codes.clone();
    let address = mock::start(None, move |request| {
        let response =
            || MockResponse::new(left.lock().unwrap().pop().unwrap()).with("queueOffset", 7);
        (request.code == request_code::SEND).then(response)
    });
    let mut driver = connect(config(&address), &options());
    assert_eq!(driver.write("t", events(0..1))[0].offset, 7);
    let error = driver.try_write("t", events(1..2)).remove(0).unwrap_err();
    assert!(error.kind == ErrorKind::Unavailable && error.message.contains("code 10"), "{error}");
    assert!(codes.lock().unwrap().is_empty());
}

#[test]
fn batches_shrink_to_a_low_limit() {
    let end = AtomicUsize::new(0);
    let address = mock::start(None, move |request| {
        let count = request.body.windows(11).filter(|it| it == b"specversion").count();
        matches!(request.code, request_code::SEND | request_code::SEND_BATCH).then(|| match request
            .body
            .len()
        {
            ..4000 => MockResponse::new(response_code::OK)
                .with("queueOffset", end.fetch_add(count, SeqCst) as u64),
            _ => MockResponse::new(response_code::MESSAGE_REFUSED),
        })
    });
    let written = (0..20).map(|id| event_of_size(id, 1000)).collect();
    let offsets = connect(config(&address), &options()).write("t", written);
    assert!(offsets.iter().map(|backend_offset| backend_offset.offset).eq(0..20));
}

/// Responds for a queue that holds `messages` from the offset `first`. A pull gets all messages
/// from its offset on.
fn queue(request: &MockRequest, first: u64, messages: &[Vec<u8>]) -> Option<MockResponse> {
    let end = first + messages.len() as u64;
    match request.code {
        request_code::END_OFFSET => Some(MockResponse::new(response_code::OK).with("offset", end)),
        request_code::PULL => {
            let response = match request.field("queueOffset").parse::<u64>().unwrap() {
                offset if offset == end => MockResponse::new(response_code::NOTHING_NEW),
                offset if !(first..end).contains(&offset) => {
                    MockResponse::new(response_code::OFFSET_MOVED)
                }
                offset => MockResponse::new(response_code::OK)
                    .with_body(messages[(offset - first) as usize..].concat()),
            };
            Some(
                response
                    .with("minOffset", first)
                    .with("maxOffset", end)
                    .with("nextBeginOffset", end),
            )
        }
        _ => None,
    }
}

fn message(offset: u64, stored_at: u64) -> Vec<u8> {
    stored(offset, stored_at, &events(offset as usize..offset as usize + 1)[0].view().json())
}

#[test]
fn expired_and_malformed_messages_are_counted() {
    let mut messages: Vec<_> = (5..10).map(|offset| message(offset, 1)).collect();
    messages[1][4] = 0; // Its format.
    messages[3][0] = 0x7F; // Its size, without which the next cannot be found.
    // The first pull finds them all, as if retention struck just after it.
    let has_expired = AtomicBool::new(false);
    let address = mock::start(None, move |request| {
        let is_early = request.code == request_code::PULL && !has_expired.swap(true, SeqCst);
        let response = queue(request, 5, &messages)?;
        Some(if is_early { response.with("minOffset", 0) } else { response })
    });
    let mut driver = connect(config(&address), &options());
    let tail = driver.tail("t", FROM_START);
    let received = driver.catch_up(tail);
    assert_eq!((received.ids(), received.lost, received.unreadable), (vec![5, 7, 9], 5, 2));
}

#[test]
fn a_message_from_before_the_time_is_left_out() {
    let messages = [message(0, 990), message(1, 2000)];
    let address = mock::start(None, move |request| queue(request, 0, &messages));
    let mut driver = connect(config(&address), &options());
    let tail = driver.tail("t", TailFrom::Time(1000));
    driver.catch_up(tail).assert_has(1..2);
}

#[test]
fn a_queue_that_was_lost_and_filled_again_is_read_from_its_start() {
    let generations =
        [0..2, 0..5].map(|ids| ids.clone().map(|it| message(it, ids.end)).collect::<Vec<_>>());
    let is_recreated = AtomicBool::new(false);
    let address = mock::start(None, move |request| {
        if request.code == request_code::PULL
            && request.field("queueOffset") == "2"
            && request.field("suspendTimeoutMillis") != "0"
            && !is_recreated.swap(true, SeqCst)
        {
            return Some(MockResponse::hang_up());
        }
        queue(request, 0, &generations[usize::from(is_recreated.load(SeqCst))])
    });
    let mut driver = connect(config(&address), &options());
    let tail = driver.tail("t", FROM_START);
    let received = driver.read_until(tail, |received| received.ids().contains(&4));
    assert_eq!((received.ids(), received.lost), (vec![0, 0, 1, 1, 2, 3, 4], 1));
}

#[test]
fn a_tail_reports_when_a_queue_is_unreachable_and_when_it_is_back() {
    for consume in [Consume::Pull, Consume::Pop] {
        let is_down = Arc::new(AtomicBool::new(false));
        let is_refusing = is_down.clone();
        let address = mock::start(None, move |request| match request.code {
            request_code::PULL | request_code::POP if is_refusing.load(SeqCst) => {
                Some(MockResponse::hang_up())
            }
            request_code::POP => Some(MockResponse::new(response_code::POLL_EXPIRED)),
            _ => queue(request, 0, &[]),
        });
        let mut driver = connect(Config { consume, ..config(&address) }, &options());
        let tail = driver.tail("t", FROM_START);
        driver.catch_up(tail);
        for is_unreachable in [true, false] {
            is_down.store(is_unreachable, SeqCst);
            assert_eq!(driver.fetched(tail).is_unreachable, is_unreachable, "{consume:?}");
            driver.backend.advance(tail);
        }
    }
}

#[test]
fn the_error_names_a_topic_that_may_not_be_created() {
    let address = mock::start(None, |request| match request.code {
        request_code::ROUTE | request_code::SEND => {
            Some(MockResponse::new(response_code::NO_TOPIC))
        }
        request_code::CREATE_TOPIC => Some(MockResponse::new(response_code::NO_PERMISSION)),
        _ => None,
    });
    let mut driver = connect(config(&address), &BackendOptions { namespace: None, ..options() });
    let error = driver.try_write("orders", events(0..1)).remove(0).unwrap_err();
    assert!(error.kind == ErrorKind::Denied && error.message.contains("topic orders"), "{error}");
}

#[test]
fn no_topic_is_created_in_another_cluster_while_ours_is_down() {
    let is_down = Arc::new(AtomicBool::new(false));
    let has_left = is_down.clone();
    let address = mock::start(None, move |request| match request.code {
        request_code::ROUTE => Some(MockResponse::new(response_code::NO_TOPIC)),
        request_code::CLUSTERS if has_left.load(SeqCst) => {
            let broker = r#"{"cluster":"other","brokerName":"o","brokerAddrs":{}}"#;
            Some(
                MockResponse::new(response_code::OK)
                    .with_body(format!(r#"{{"brokerAddrTable":{{"o":{broker}}}}}"#)),
            )
        }
        _ => None,
    });
    let options = BackendOptions { produce_timeout: Duration::from_secs(2), ..options() };
    let mut driver = connect(config(&address), &options);
    driver.up();
    is_down.store(true, SeqCst);
    let error = driver.try_write("t", events(0..1)).remove(0).unwrap_err();
    assert!(error.message.contains("no broker in the cluster c;"), "{error}");
}

#[test]
fn a_group_is_created_where_the_broker_does_not_do_that() {
    let (group, messages) = (Mutex::new(String::new()), [message(0, 1)]);
    let address = mock::start(None, move |request| {
        let mut group = group.lock().unwrap();
        match request.code {
            request_code::CREATE_GROUP => *group = String::from_utf8_lossy(&request.body).into(),
            request_code::PULL if !group.contains(r#""eu%millrace-pull-blue""#) => {
                return Some(MockResponse::new(response_code::NO_GROUP));
            }
            _ => {}
        }
        queue(request, 0, &messages)
    });
    let options =
        BackendOptions { namespace: Some("eu".into()), group_suffix: "-blue".into(), ..options() };
    let mut driver = connect(config(&address), &options);
    let tail = driver.tail("t", FROM_START);
    driver.catch_up(tail).assert_has(0..1);
}

#[test]
fn the_list_leaves_out_the_servers_own_topics() {
    let names = r#"["orders","fx_x2FEUR","b","c","c_REPLY_TOPIC","TBW102","%RETRY%g","rmq_sys_x"]"#;
    let address = mock::start(None, move |request| {
        let list = || {
            MockResponse::new(response_code::OK).with_body(format!(r#"{{"topicList":{names}}}"#))
        };
        (request.code == request_code::TOPICS).then(list)
    });
    let mut driver = connect(config(&address), &BackendOptions { namespace: None, ..options() });
    assert_eq!(driver.topics(), ["fx/EUR", "orders"]);
}

/// Starts a cluster of the brokers `a` and `b`, each of whose queues holds one message. Its name
/// server leaves out `b` while the flag is set.
fn two_brokers() -> (String, Arc<AtomicBool>) {
    let is_down = Arc::new(AtomicBool::new(false));
    let (messages, hidden) = ([message(0, 1)], is_down.clone());
    let broker = mock::start(None, move |request| queue(request, 0, &messages));
    let address = mock::start(None, move |request| {
        let names = if hidden.load(SeqCst) { &["a"][..] } else { &["a", "b"] };
        let list = |item: &str| {
            Vec::from_iter(names.iter().map(|name| item.replace("NAME", name))).join(",")
        };
        let broker_json =
            format!(r#"{{"cluster":"c","brokerName":"NAME","brokerAddrs":{{0:"{broker}"}}}}"#);
        let queues = list(r#"{"brokerName":"NAME","readQueueNums":2,"writeQueueNums":2,"perm":6}"#);
        let body = match request.code {
            request_code::CLUSTERS => {
                format!(
                    r#"{{"brokerAddrTable":{{{}}}}}"#,
                    list(&format!(r#""NAME":{broker_json}"#))
                )
            }
            request_code::ROUTE => {
                format!(r#"{{"brokerDatas":[{}],"queueDatas":[{queues}]}}"#, list(&broker_json))
            }
            _ => return None,
        };
        Some(MockResponse::new(response_code::OK).with_body(body))
    });
    (address, is_down)
}

#[test]
fn keys_keep_their_queues_when_a_process_starts_while_a_broker_is_down() {
    let (address, is_down) = two_brokers();
    let folder = tempfile::tempdir().unwrap();
    let partitions_after_a_start = || {
        let config = Config { routes_dir: Some(folder.path().into()), ..config(&address) };
        let produce_timeout = Duration::from_secs(1);
        let options = BackendOptions { namespace: None, produce_timeout, ..options() };
        let results = connect(config, &options).try_write("t", events(0..40));
        Vec::from_iter(
            results.into_iter().map(|it| it.ok().map(|backend_offset| backend_offset.partition)),
        )
    };
    let before = partitions_after_a_start();
    is_down.store(true, SeqCst);
    let after = partitions_after_a_start();

    assert!(before.iter().all(Option::is_some));
    assert!(after.contains(&None) && after.iter().any(Option::is_some), "{after:?}");
    assert!(before.iter().zip(&after).all(|(before, after)| after.is_none() || after == before));
}

#[test]
fn a_tail_that_starts_while_a_known_broker_is_down_reads_the_others_and_is_not_caught_up() {
    let ((address, is_down), folder) = (two_brokers(), tempfile::tempdir().unwrap());
    let start = || {
        let config = Config { routes_dir: Some(folder.path().into()), ..config(&address) };
        let mut driver = connect(config, &BackendOptions { namespace: None, ..options() });
        (driver.tail("t", FROM_START), driver)
    };
    let (tail, mut driver) = start();
    assert_eq!(driver.catch_up(tail).events.len(), 4);

    is_down.store(true, SeqCst);
    let (tail, mut driver) = start();
    let mut count = 0;
    while count < 2 {
        let fetched = driver.fetched(tail);
        assert!(fetched.is_unreachable && !fetched.is_caught_up, "{fetched:?}");
        count += fetched.events.len();
        driver.backend.advance(tail);
    }
    is_down.store(false, SeqCst);
    while count < 4 {
        let fetched = driver.fetched(tail);
        count += fetched.events.len();
        assert_eq!((fetched.is_unreachable, fetched.is_caught_up), (count < 4, count == 4));
        driver.backend.advance(tail);
    }
}

#[test]
fn a_tail_is_not_current_while_it_catches_up_on_a_broker_that_it_did_not_know() {
    let (address, is_down) = two_brokers();
    is_down.store(true, SeqCst);
    let mut driver = connect(config(&address), &options());
    let tail = driver.tail("t", FROM_START);
    assert_eq!(driver.catch_up(tail).events.len(), 2);
    is_down.store(false, SeqCst);
    let mut count = 0;
    while count < 2 {
        let fetched = driver.fetched(tail);
        count += fetched.events.len();
        assert_eq!(fetched.is_unreachable, count < 2);
        driver.backend.advance(tail);
    }
}
