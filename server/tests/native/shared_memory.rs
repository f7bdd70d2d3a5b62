//! Clients of the Unix socket, whose frames go through rings.

use std::fs::{self, File};
use std::io::{IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Stdio;

use millrace_client::{Client, ConnectOptions, Data, FeedItem, SubscribeOptions};
use millrace_load::{Options, Scenario};
use millrace_testkit::{Launcher, Signal, binary, command, event, eventually, launcher};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use super::*;

const IN_SHARED_MEMORY: &str = r#"millrace_transport_connections{transport="shared-memory"}"#;

fn local() -> Launcher {
    launcher!("millrace.local.socket=broker.sock")
}

fn path(launcher: &Launcher) -> PathBuf {
    launcher.home().join("broker.sock")
}

fn url(broker: &Broker) -> String {
    format!("unix:{}", path(&broker.launcher).display())
}

fn attach(broker: &Broker) -> PollingClient {
    PollingClient::connect(url(broker).as_str()).unwrap()
}

/// Publishes events whose data is their number, repeated to so many words, and waits until all are stored.
fn publish_numbers(client: &mut PollingClient, numbers: std::ops::Range<u64>, words: usize) {
    let template = template();
    for number in numbers {
        let data = number.to_be_bytes().repeat(words);
        while client.publish("t", template.event(Data::bytes(&data))) == Err(Error::Full) {
            assert_stored(client);
        }
    }
    assert_stored(client);
}

#[track_caller]
fn assert_numbers(events: &[OwnedMessage], numbers: std::ops::Range<u64>, words: usize) {
    let expected = numbers.map(|number| number.to_be_bytes().repeat(words));
    assert!(events.iter().map(|event| event.data().bytes).eq(expected));
}

/// Does the upgrade by hand, and returns the socket with the file of the rings.
fn raw_rings(broker: &Broker) -> (UnixStream, File) {
    let mut socket = UnixStream::connect(path(&broker.launcher)).unwrap();
    let request =
        "GET /native HTTP/1.1\r\nHost: x\r\nUpgrade: millrace\r\nConnection: Upgrade\r\n\r\n";
    socket.write_all(request.as_bytes()).unwrap();
    let (mut head, mut space) =
        ([0; 512], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(&socket, &mut [IoSliceMut::new(&mut head)], &mut control, RecvFlags::CMSG_CLOEXEC)
        .unwrap();
    assert!(head.starts_with(b"HTTP/1.1 101"));
    let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() else {
        panic!("no file came");
    };
    (socket, files.next().unwrap().into())
}

fn mapped_rings(broker: &Broker) -> usize {
    let maps = fs::read_to_string(format!("/proc/{}/maps", broker.process.pid())).unwrap();
    maps.matches("memfd:millrace-rings").count()
}

#[test]
fn events_of_any_size_cross_between_the_rings_and_tcp() {
    for setting in ["millrace.io.spin=0", "millrace.io.spin=300us", "millrace.io.driver=epoll"] {
        let broker = local().set(setting).start();
        let (mut near, mut far, mut publisher) =
            (attach(&broker), connect(&broker), attach(&broker));
        broker.await_metric(IN_SHARED_MEMORY, 2);
        for reader in [&mut near, &mut far] {
            open_feed(reader, FeedOptions::new("t"));
        }
        // The last is larger than a ring.
        for (numbers, words) in [(0..1, 1), (1..2000, 5), (2000..2003, 90_000)] {
            publish_numbers(&mut publisher, numbers.clone(), words);
            for reader in [&mut near, &mut far] {
                assert_numbers(&receive(reader, numbers.clone().count()), numbers.clone(), words);
            }
        }
        broker.publish("t", &event("from-http"));
        assert_eq!(ids(&receive(&mut near, 1)), ["from-http"]);
    }
}

#[test]
fn a_reader_that_stops_holds_nobody_up_and_goes_on_from_the_log() {
    let broker = local().start();
    let mut reader = attach(&broker);
    open_feed(&mut reader, FeedOptions::new("t"));
    publish_numbers(&mut attach(&broker), 0..10_000, 100);
    assert!(broker.metric("millrace_feeds_behind_total") > 0);
    assert_numbers(&receive(&mut reader, 10_000), 0..10_000, 100);
}

#[test]
fn clients_go_on_after_a_kill_whether_they_sleep_or_spin() {
    let mut broker = local().start();
    let (mut sleeper, mut spinner, mut publisher) =
        (attach(&broker), attach(&broker), attach(&broker));
    for reader in [&mut sleeper, &mut spinner] {
        open_feed(reader, FeedOptions::new("t"));
    }
    publish_numbers(&mut publisher, 0..100, 1);
    broker.kill();
    publisher.publish("t", template().event(Data::bytes(&100_u64.to_be_bytes()))).unwrap();
    publisher.flush();
    broker.restart();
    publish_numbers(&mut publisher, 101..200, 1);
    assert_numbers(&receive(&mut sleeper, 200), 0..200, 1);

    let (mut events, mut causes) = (Vec::new(), Vec::new());
    eventually("the client that never waits has all", || {
        spinner.poll(|_, incoming| match incoming {
            Incoming::Event(_, _, message) => events.push(message.to_owned()),
            Incoming::Disconnected(cause) => causes.push(cause.to_string()),
            _ => {}
        });
        events.len() >= 200
    });
    assert_numbers(&events, 0..200, 1);
    assert!(causes[0].ends_with("the broker closed the connection"), "{causes:?}");
    drop((sleeper, spinner, publisher));
    broker.stop();
    assert!(!path(&broker.launcher).exists());
}

#[test]
fn a_client_that_writes_random_bytes_harms_only_itself_and_its_rings_are_freed() {
    let broker = local().set("millrace.shards=1").start();
    let (mut bystander, mut rng) = (attach(&broker), fastrand::Rng::with_seed(20));
    open_feed(&mut bystander, FeedOptions::new("t"));
    let mut kept = Vec::new();
    for round in 0..60_u64 {
        let (mut socket, file) = raw_rings(&broker);
        let len = file.metadata().unwrap().len();
        assert!(file.set_len(0).is_err() && file.set_len(2 * len).is_err(), "the size is sealed");
        let mut noise = vec![0; 20_000];
        rng.fill(&mut noise);
        // A HELLO first gets the noise as far as the frames' decoder.
        let hello = [&[0x13, 1, 1][..], &[round as u8; 16], &[0]].concat();
        file.write_all_at(&[&hello[..round as usize % 2 * hello.len()], &noise].concat(), 4096)
            .unwrap();
        match round % 3 {
            0 => file.write_all_at(&noise[..4096], 0).unwrap(),
            // The count of written bytes is possible, and for the last kind that of read ones is not.
            kind => {
                file.write_all_at(&rng.u64(100..20_000).to_ne_bytes(), 0).unwrap();
                file.write_all_at(&((kind - 1) << 40_u64).to_ne_bytes(), 1024 + 128).unwrap();
            }
        }
        socket.write_all(&noise[..rng.usize(1..2000)]).ok();
        if round % 3 == 0 {
            socket.set_read_timeout(Some(TIMEOUT)).unwrap();
            let closed = socket.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
            assert!(
                matches!(closed, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)),
                "{closed:?}"
            );
        }
        bystander.publish("t", template().event(Data::bytes(&round.to_be_bytes()))).unwrap();
        assert_numbers(&receive(&mut bystander, 1), round..round + 1, 1);
        kept.push(file);
    }
    assert!(broker.metric("millrace_connections_closed_rings_total") >= 20);
    eventually("only the bystander has rings", || mapped_rings(&broker) == 1);
    assert!(kept.iter().all(|file| file.metadata().unwrap().blocks() == 0));
    broker.await_metric(IN_SHARED_MEMORY, 1);
}

#[test]
fn a_publisher_that_is_stopped_or_killed_in_mid_write_stores_only_whole_events() {
    let broker = local().start();
    let mut reader = attach(&broker);
    open_feed(&mut reader, FeedOptions::new("t"));
    let (socket, file) = raw_rings(&broker);
    let half_a_frame = [&[0x13, 1, 1][..], &[7; 16], &[0], &[0xff, 0x7f, 10, 0, 0, 0x9d]].concat();
    file.write_all_at(&half_a_frame, 4096).unwrap();
    file.write_all_at(&(half_a_frame.len() as u64).to_ne_bytes(), 0).unwrap();
    (&socket).write_all(&[0]).unwrap();
    let mut welcome = [0; 2];
    eventually("the broker has answered in the other ring", || {
        file.read_exact_at(&mut welcome, 4096 + (512 << 10)).unwrap();
        welcome[1] == 2
    });
    broker.publish("t", &event("while-stopped"));
    drop((socket, file));
    eventually("its rings are freed", || mapped_rings(&broker) == 1);
    broker.publish("t", &event("after"));
    assert_eq!(ids(&receive(&mut reader, 2)), ["while-stopped", "after"]);
}

#[test]
fn rings_count_against_the_memory_of_their_user() {
    let broker = local().set("millrace.memory.max=64MiB").start();
    let (mut clients, url) = (Vec::new(), url(&broker));
    let refusal = loop {
        assert!(clients.len() < 64, "no client was refused");
        match PollingClient::connect(url.as_str()) {
            Ok(client) => clients.push(client),
            Err(error) => break error,
        }
    };
    assert_eq!(refusal.code(), Some("memory_limit"));
    clients.clear();
    eventually("there is room again", || PollingClient::connect(url.as_str()).is_ok());
}

#[test]
fn the_access_file_names_a_user_by_uid() {
    let launcher = local().set("millrace.access.file=access.toml");
    let write_rules = |uid: u32| {
        let rules = format!(
            r#"user = [{{ name = "desk", uid = {uid} }}, {{ name = "other", token = "secret" }}]
               rule = [{{ user = "desk", topic = "t", actions = ["publish"], effect = "allow" }}]"#
        );
        fs::write(launcher.home().join("access.toml"), rules).unwrap();
    };
    let own_uid = rustix::process::geteuid().as_raw();
    write_rules(own_uid);
    let mut broker = launcher.start();
    assert_eq!(fs::metadata(path(&launcher)).unwrap().mode() & 0o777, 0o666);
    let mut desk = attach(&broker);
    publish_numbers(&mut desk, 0..1, 1);
    let over_tcp = PollingClient::connect(broker.url("").as_str()).err().unwrap();
    assert_eq!(over_tcp.code(), Some("unauthorized"));

    let mut other =
        PollingClient::connect(ConnectOptions::new(&url(&broker)).with_token("secret")).unwrap();
    other.publish("t", template().event(Data::NONE)).unwrap();
    assert_eq!(outcomes(&mut other)[0].as_ref().unwrap_err().code(), Some("forbidden"));

    write_rules(own_uid + 1);
    broker.process.signal(Signal::HUP);
    poll_until(&mut desk, |_, it| matches!(it, Incoming::Disconnected(_)));
    let refusal = PollingClient::connect(url(&broker).as_str()).err().unwrap();
    assert!(refusal.to_string().contains(&format!("uid = {own_uid}")), "{refusal}");
}

#[test]
fn the_socket_replaces_no_other_file_and_no_running_broker() {
    let broker = local().start();
    assert_eq!(fs::metadata(path(&broker.launcher)).unwrap().mode() & 0o777, 0o660);
    let at = |path: PathBuf| launcher!().set(format!("millrace.local.socket={}", path.display()));
    assert!(at(path(&broker.launcher)).fail().log.contains("another process listens there"));
    let manifest = broker.launcher.data_dir().join("manifest");
    assert!(at(manifest.clone()).fail().log.contains("no socket") && manifest.exists());
    attach(&broker);
}

#[tokio::test]
async fn the_tokio_client_has_feeds_queues_and_requests_there() {
    let (broker, template) = (local().start(), template());
    let client = Client::connect(url(&broker).replace("unix:", "unix://").as_str()).await.unwrap();
    let mut feed = client.feed(FeedOptions::new("t"));
    assert!(matches!(feed.next().await.unwrap(), FeedItem::Notice(FeedNotice::Live(_))));
    let mut worker = client.subscribe(SubscribeOptions::new("worker", "t")).await.unwrap();
    let large = vec![7; 700_000];
    let answer = async {
        let request = worker.next().await.unwrap();
        let id = request.message().correlation_id().unwrap();
        client.reply(id, template.event(request.message().data())).await.unwrap();
    };
    let (reply, ()) =
        tokio::join!(client.request("t", template.event(Data::bytes(&large)), TIMEOUT), answer);
    assert!(reply.unwrap().data().bytes == large);
    assert!(matches!(feed.next().await.unwrap(), FeedItem::Event(..)));
}

#[test]
fn the_commands_and_the_load_generator_take_its_address() {
    let broker = local().start();
    let run = |words: &[&str]| {
        let mut run = command(binary!());
        run.args(words).args(["--url", &url(&broker)]).stdout(Stdio::piped()).stderr(Stdio::null());
        run.spawn().unwrap()
    };
    let subscriber = run(&["sub", "t", "--count", "1"]);
    broker.await_metric("millrace_feeds", 1);
    assert!(run(&["pub", "t", r#"{"bid":1.10}"#]).wait().unwrap().success());
    let printed = String::from_utf8(subscriber.wait_with_output().unwrap().stdout).unwrap();
    assert!(printed.contains(r#"{"bid":1.10}"#), "{printed}");

    for scenario in [Scenario::Stream, Scenario::Latency, Scenario::Queue, Scenario::Bandwidth] {
        let (events, duration) = match scenario {
            Scenario::Bandwidth => (None, Some(Duration::from_millis(200))),
            _ => (Some(3000), None),
        };
        let options =
            Options { url: url(&broker), events, duration, quiet: true, ..Options::new(scenario) };
        let report = millrace_load::run(&options).unwrap();
        assert!(!report.faults.any(), "{report}");
    }
}
