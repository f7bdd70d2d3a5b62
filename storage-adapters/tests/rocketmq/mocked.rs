//! Settings, TLS, and answers that a real server cannot easily be made to give.

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use millrace_core::{Name, TailFrom};
use millrace_storage_adapters::rocketmq::wire::{ask, said};
use millrace_storage_adapters::rocketmq::{self, Config, Consume, Error, Keys, check};
use millrace_storage_adapters::{Common, FaultKind, ProduceId, TailId, Tls};
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::rustls::{ServerConfig, crypto};

use crate::mock::{self, Answer, Asked, stored};
use crate::support::{FROM_START, PATIENCE, common, event_of_size, events};
use crate::{config, connect};

#[test]
fn bad_settings_are_refused_and_keys_are_not_shown() {
    assert!(matches!(check(&Config::default(), &common()), Err(Error::NoNameServer)));
    assert!(matches!(check(&config("localhost"), &common()), Err(Error::Address(_))));
    let suffixed = Common { group_suffix: "x".repeat(120), ..common() };
    assert!(matches!(check(&config("[::1]:9876"), &suffixed), Err(Error::Group)));
    let empty = tempfile::NamedTempFile::new().unwrap();
    let trusting =
        Common { tls: Tls { ca: Some(empty.path().into()), skip_verify: false }, ..common() };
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
    for (address, ca, skip_verify, refusal) in [
        (&serve(&right), &*file, false, None),
        (&serve(&right), folder.path(), false, None),
        (&serve(&misnamed), &*file, false, Some(FaultKind::Denied)),
        (&unknown, &*file, false, Some(FaultKind::Denied)),
        (&unknown, &*file, true, None),
    ] {
        let common = Common { tls: Tls { ca: Some(ca.into()), skip_verify }, ..common() };
        let mut driver = connect(Config { tls: true, ..config(address) }, &common);
        let outcome = driver.try_write("t", vec![event_of_size(0, 200 << 10)]).remove(0);
        assert_eq!(outcome.as_ref().err().map(|fault| fault.kind), refusal, "{outcome:?}");
    }
}

#[test]
fn a_silent_name_server_is_passed_over() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let name_servers = vec![silent.local_addr().unwrap().to_string(), mock::start(None, |_| None)];
    let mut driver = connect(Config { name_servers, ..Config::default() }, &common());
    assert_eq!(driver.write("t", events(0..3)).len(), 3);
    driver.up();
}

#[test]
fn dropping_the_backend_ends_its_thread_while_requests_are_in_flight() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = config(&silent.local_addr().unwrap().to_string());
    let (sender, reports) = mpsc::channel();
    let reporter = Arc::new(move |report| _ = sender.send(report));
    let common = Common { produce_timeout: 2 * PATIENCE, ..common() };
    let mut backend = rocketmq::connect(config, common, reporter).unwrap();
    let topic = Name::topic("t").unwrap();
    backend.produce(ProduceId(1), &topic, events(0..1));
    backend.tail(TailId(2), &topic, FROM_START, true);
    let _connection = silent.accept().unwrap();

    drop(backend);
    // Every task holds the reporter, so the channel disconnects only when all of them are gone.
    let end = std::iter::repeat_with(|| reports.recv_timeout(PATIENCE)).find_map(Result::err);
    assert_eq!(end, Some(RecvTimeoutError::Disconnected));
}

#[test]
fn a_write_is_repeated_only_if_it_was_not_stored() {
    const FLUSH_TIMED_OUT: i32 = 10;
    let codes = Arc::new(Mutex::new(vec![FLUSH_TIMED_OUT, said::OK, said::GOING_AWAY, said::BUSY]));
    let left = codes.clone();
    let address = mock::start(None, move |asked| {
        let answer = || Answer::new(left.lock().unwrap().pop().unwrap()).with("queueOffset", 7);
        (asked.code == ask::SEND).then(answer)
    });
    let mut driver = connect(config(&address), &common());
    assert_eq!(driver.write("t", events(0..1))[0].offset, 7);
    let fault = driver.try_write("t", events(1..2)).remove(0).unwrap_err();
    assert!(fault.kind == FaultKind::Unavailable && fault.message.contains("code 10"), "{fault}");
    assert!(codes.lock().unwrap().is_empty());
}

#[test]
fn batches_shrink_to_a_low_limit() {
    let end = AtomicUsize::new(0);
    let address = mock::start(None, move |asked| {
        let count = asked.body.windows(11).filter(|it| it == b"specversion").count();
        matches!(asked.code, ask::SEND | ask::SEND_BATCH).then(|| match asked.body.len() {
            ..4000 => {
                Answer::new(said::OK).with("queueOffset", end.fetch_add(count, SeqCst) as u64)
            }
            _ => Answer::new(said::MESSAGE_REFUSED),
        })
    });
    let written = (0..20).map(|id| event_of_size(id, 1000)).collect();
    let origins = connect(config(&address), &common()).write("t", written);
    assert!(origins.iter().map(|origin| origin.offset).eq(0..20));
}

/// Answers for a queue that holds `messages` from the offset `first`, and gives out all that follow.
fn queue(asked: &Asked, first: u64, messages: &[Vec<u8>]) -> Option<Answer> {
    let end = first + messages.len() as u64;
    match asked.code {
        ask::END_OFFSET => Some(Answer::new(said::OK).with("offset", end)),
        ask::PULL => {
            let answer = match asked.field("queueOffset").parse::<u64>().unwrap() {
                offset if offset == end => Answer::new(said::NOTHING_NEW),
                offset if !(first..end).contains(&offset) => Answer::new(said::OFFSET_MOVED),
                offset => {
                    Answer::new(said::OK).with_body(messages[(offset - first) as usize..].concat())
                }
            };
            Some(
                answer.with("minOffset", first).with("maxOffset", end).with("nextBeginOffset", end),
            )
        }
        _ => None,
    }
}

fn message(offset: u64, stored_at: u64) -> Vec<u8> {
    stored(offset, stored_at, events(offset as usize..offset as usize + 1)[0].json())
}

#[test]
fn expired_and_garbled_messages_are_counted() {
    let mut messages: Vec<_> = (5..10).map(|offset| message(offset, 1)).collect();
    messages[1][4] = 0; // Its format.
    messages[3][0] = 0x7F; // Its size, without which the next cannot be found.
    // The first pull finds them all, as if retention struck just after it.
    let has_expired = AtomicBool::new(false);
    let address = mock::start(None, move |asked| {
        let is_early = asked.code == ask::PULL && !has_expired.swap(true, SeqCst);
        let answer = queue(asked, 5, &messages)?;
        Some(if is_early { answer.with("minOffset", 0) } else { answer })
    });
    let mut driver = connect(config(&address), &common());
    let tail = driver.tail("t", FROM_START);
    let seen = driver.catch_up(tail);
    assert_eq!((seen.ids(), seen.gone, seen.unreadable), (vec![5, 7, 9], 5, 2));
}

#[test]
fn a_message_from_before_the_time_is_left_out() {
    let messages = [message(0, 990), message(1, 2000)];
    let address = mock::start(None, move |asked| queue(asked, 0, &messages));
    let mut driver = connect(config(&address), &common());
    let tail = driver.tail("t", TailFrom::Time(1000));
    driver.catch_up(tail).assert_has(1..2);
}

#[test]
fn a_queue_that_was_lost_and_filled_again_is_read_from_its_start() {
    let lives =
        [0..2, 0..5].map(|ids| ids.clone().map(|it| message(it, ids.end)).collect::<Vec<_>>());
    let is_reborn = AtomicBool::new(false);
    let address = mock::start(None, move |asked| {
        if asked.code == ask::PULL
            && asked.field("queueOffset") == "2"
            && asked.field("suspendTimeoutMillis") != "0"
            && !is_reborn.swap(true, SeqCst)
        {
            return Some(Answer::hang_up());
        }
        queue(asked, 0, &lives[usize::from(is_reborn.load(SeqCst))])
    });
    let mut driver = connect(config(&address), &common());
    let tail = driver.tail("t", FROM_START);
    let seen = driver.read_until(tail, |seen| seen.ids().contains(&4));
    assert_eq!((seen.ids(), seen.gone), (vec![0, 0, 1, 1, 2, 3, 4], 1));
}

#[test]
fn a_tail_says_while_it_cannot_read_a_queue() {
    for consume in [Consume::Pull, Consume::Pop] {
        let is_away = Arc::new(AtomicBool::new(false));
        let is_refusing = is_away.clone();
        let address = mock::start(None, move |asked| match asked.code {
            ask::PULL | ask::POP if is_refusing.load(SeqCst) => Some(Answer::hang_up()),
            ask::POP => Some(Answer::new(said::POLL_EXPIRED)),
            _ => queue(asked, 0, &[]),
        });
        let mut driver = connect(Config { consume, ..config(&address) }, &common());
        let tail = driver.tail("t", FROM_START);
        driver.catch_up(tail);
        for is_cut_off in [true, false] {
            is_away.store(is_cut_off, SeqCst);
            assert_eq!(driver.fetched(tail).is_cut_off, is_cut_off, "{consume:?}");
            driver.backend.advance(tail);
        }
    }
}

#[test]
fn a_topic_that_nobody_may_create_is_named() {
    let address = mock::start(None, |asked| match asked.code {
        ask::ROUTE | ask::SEND => Some(Answer::new(said::NO_TOPIC)),
        ask::CREATE_TOPIC => Some(Answer::new(said::NO_PERMISSION)),
        _ => None,
    });
    let mut driver = connect(config(&address), &Common { namespace: None, ..common() });
    let fault = driver.try_write("orders", events(0..1)).remove(0).unwrap_err();
    assert!(fault.kind == FaultKind::Denied && fault.message.contains("topic orders"), "{fault}");
}

#[test]
fn no_topic_is_created_in_another_cluster_while_ours_is_away() {
    let is_away = Arc::new(AtomicBool::new(false));
    let has_left = is_away.clone();
    let address = mock::start(None, move |asked| match asked.code {
        ask::ROUTE => Some(Answer::new(said::NO_TOPIC)),
        ask::CLUSTERS if has_left.load(SeqCst) => {
            let broker = r#"{"cluster":"other","brokerName":"o","brokerAddrs":{}}"#;
            Some(
                Answer::new(said::OK)
                    .with_body(format!(r#"{{"brokerAddrTable":{{"o":{broker}}}}}"#)),
            )
        }
        _ => None,
    });
    let common = Common { produce_timeout: Duration::from_secs(2), ..common() };
    let mut driver = connect(config(&address), &common);
    driver.up();
    is_away.store(true, SeqCst);
    let fault = driver.try_write("t", events(0..1)).remove(0).unwrap_err();
    assert!(fault.message.contains("no broker in the cluster c;"), "{fault}");
}

#[test]
fn a_group_is_created_where_the_broker_does_not_do_that() {
    let (group, messages) = (Mutex::new(String::new()), [message(0, 1)]);
    let address = mock::start(None, move |asked| {
        let mut group = group.lock().unwrap();
        match asked.code {
            ask::CREATE_GROUP => *group = String::from_utf8_lossy(&asked.body).into(),
            ask::PULL if !group.contains(r#""eu%millrace-pull-blue""#) => {
                return Some(Answer::new(said::NO_GROUP));
            }
            _ => {}
        }
        queue(asked, 0, &messages)
    });
    let common = Common { namespace: Some("eu".into()), group_suffix: "-blue".into(), ..common() };
    let mut driver = connect(config(&address), &common);
    let tail = driver.tail("t", FROM_START);
    driver.catch_up(tail).assert_has(0..1);
}

#[test]
fn the_list_leaves_out_the_servers_own_topics() {
    let names = r#"["orders","fx_x2FEUR","b","c","c_REPLY_TOPIC","TBW102","%RETRY%g","rmq_sys_x"]"#;
    let address = mock::start(None, move |asked| {
        let list = || Answer::new(said::OK).with_body(format!(r#"{{"topicList":{names}}}"#));
        (asked.code == ask::TOPICS).then(list)
    });
    let mut driver = connect(config(&address), &Common { namespace: None, ..common() });
    assert_eq!(driver.topics(), ["fx/EUR", "orders"]);
}

#[test]
fn keys_keep_their_queues_when_a_process_starts_while_a_broker_is_away() {
    let is_away = Arc::new(AtomicBool::new(false));
    let (broker, hidden) = (mock::start(None, |_| None), is_away.clone());
    let address = mock::start(None, move |asked| {
        let names = if hidden.load(SeqCst) { &["a"][..] } else { &["a", "b"] };
        let list = |item: &str| {
            Vec::from_iter(names.iter().map(|name| item.replace("NAME", name))).join(",")
        };
        let about =
            format!(r#"{{"cluster":"c","brokerName":"NAME","brokerAddrs":{{0:"{broker}"}}}}"#);
        let queues = list(r#"{"brokerName":"NAME","readQueueNums":2,"writeQueueNums":2,"perm":6}"#);
        let body = match asked.code {
            ask::CLUSTERS => {
                format!(r#"{{"brokerAddrTable":{{{}}}}}"#, list(&format!(r#""NAME":{about}"#)))
            }
            ask::ROUTE => {
                format!(r#"{{"brokerDatas":[{}],"queueDatas":[{queues}]}}"#, list(&about))
            }
            _ => return None,
        };
        Some(Answer::new(said::OK).with_body(body))
    });
    let folder = tempfile::tempdir().unwrap();
    let partitions_after_a_start = || {
        let config = Config { routes_dir: Some(folder.path().into()), ..config(&address) };
        let produce_timeout = Duration::from_secs(1);
        let common = Common { namespace: None, produce_timeout, ..common() };
        let outcomes = connect(config, &common).try_write("t", events(0..40));
        Vec::from_iter(outcomes.into_iter().map(|it| it.ok().map(|origin| origin.partition)))
    };
    let before = partitions_after_a_start();
    is_away.store(true, SeqCst);
    let after = partitions_after_a_start();

    assert!(before.iter().all(Option::is_some));
    assert!(after.contains(&None) && after.iter().any(Option::is_some), "{after:?}");
    assert!(before.iter().zip(&after).all(|(before, after)| after.is_none() || after == before));
}
