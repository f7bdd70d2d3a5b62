//! Every later build must read all of `golden/format-2`. Never regenerate that folder.
//!
//! For a new format, `MILLRACE_GOLDEN_OUT=/absolute/folder` keeps what [`write_history`] wrote.

use std::fs;
use std::path::Path;

use millrace_client::Data;
use millrace_testkit::{
    Launcher, Value, copy_folder, event, eventually, json, keep_if_asked, launcher, with,
};

use crate::frames::publish_vectors;
use crate::*;

const GOLDEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/native/golden/format-2");

/// The stored events have a real date, and must not age.
fn long_retention() -> Launcher {
    launcher!(
        "millrace.wal.logs=1",
        "millrace.wal.segment.size=4KiB",
        "millrace.wal.retention.age=3650d"
    )
}

fn publish_orders(broker: &Broker, first: u64) {
    let (mut client, plain, of_text) =
        (connect(broker), template(), template().content_type("text/plain"));
    let events = [
        plain.event(Data::bytes(&[0xff, 0])),
        of_text.event(Data::text("é\n")),
        plain.event(Data::json("1.10")),
        plain.event(Data::NONE),
    ];
    for (number, event) in (first..).zip(events) {
        client.publish("orders", event.id(&number.to_string()).subject("s")).unwrap();
    }
    assert_stored(&mut client);
}

fn orders(first: u64) -> impl Iterator<Item = Value> {
    let members = [
        json!({"data_base64": "/wA="}),
        json!({"datacontenttype": "text/plain", "data": "é\n"}),
        json!({"data": 1.1}),
        json!({}),
    ];
    (first..)
        .zip(members)
        .map(|(number, members)| with(with(event(number), json!({"subject": "s"})), members))
}

/// Leaves binary events in a rewritten segment and in a tail, and a publisher's numbers in a checkpoint.
fn write_history() -> Launcher {
    let mut broker = long_retention().set("millrace.wal.retention.size=64KiB").start();
    broker.subscribe("worker", "orders", "BROADCAST");
    publish_vectors(&broker);
    publish_orders(&broker, 1);
    (0..100).for_each(|number| {
        _ = broker.publish("noise", &with(event(number), json!({"data": "x".repeat(900)})))
    });
    eventually("the orders are rewritten", || {
        let mut files =
            fs::read_dir(broker.launcher.data_dir().join("log-0000")).unwrap().flatten();
        files.any(|it| it.file_name().to_string_lossy().contains('-'))
    });
    publish_orders(&broker, 5);
    broker.stop();
    broker.launcher
}

fn assert_holds_history(directory: &Path) {
    let launcher = long_retention();
    copy_folder(directory, &launcher.data_dir());
    let broker = launcher.start();
    let taken = broker.take("worker", 8).into_iter().map(|mut delivery| delivery["event"].take());
    assert_eq!(Vec::from_iter(taken), Vec::from_iter(orders(1).chain(orders(5))));
    publish_vectors(&broker);
    for (topic, next) in [("fx", 3), ("orders", 9), ("noise", 101)] {
        assert_eq!(broker.publish(topic, &event("new"))["offset"], next, "{topic}");
    }
}

#[test]
fn format_2_opens_whole() {
    assert_holds_history(Path::new(GOLDEN));
}

#[test]
fn what_this_build_writes_opens_whole() {
    let written = write_history();
    assert_holds_history(&written.data_dir());
    keep_if_asked(&written);
}
