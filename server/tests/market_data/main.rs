//! Merging, fields and deltas, watch lists, whole batches, wills and demand, through the real binary with two shards.

mod batches;
mod demand;
mod fields;
mod merging;
mod watch_lists;
mod wills;

use std::collections::BTreeMap;

pub(crate) use millrace_testkit::*;

/// A broker on which the topics that begin with `m` merge.
fn merging() -> Launcher {
    let launcher = launcher!("millrace.policy.file=policy.toml");
    write_policy(&launcher, "snapshot = 'merge'");
    launcher
}

fn write_policy(launcher: &Launcher, lines: &str) {
    std::fs::write(
        launcher.home().join("policy.toml"),
        format!("[[topic]]\nmatch = 'm*'\n{lines}\n"),
    )
    .unwrap();
}

fn quote(subject: &str, data: Value) -> Value {
    with(event(fastrand::u64(..)), json!({"subject": subject, "data": data}))
}

/// The data of each subject's snapshot.
#[track_caller]
fn snapshot(broker: &Client, query: &str) -> Value {
    let reply = broker.get(&format!("/snapshot?{query}")).expect(200).json();
    let states = reply["events"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| (it["subject"].as_str().unwrap_or_default(), &it["data"]));
    json!(BTreeMap::from_iter(states))
}

/// Opens the feed with the id 1 on a new socket. Also returns the events before `live`.
#[track_caller]
fn open(broker: &Client, options: Value) -> (Socket, Vec<Value>) {
    let mut socket = broker.socket("/ws");
    assert_eq!(socket.call(with(json!({"op": "feed", "id": 1}), options))["op"], "ok");
    let events = until_live(&mut socket);
    (socket, events)
}

#[track_caller]
fn until_live(socket: &mut Socket) -> Vec<Value> {
    std::iter::repeat_with(|| socket.json())
        .take_while(|message| message["op"] != "live")
        .map(event_of)
        .collect()
}

/// The next events of a socket's feeds.
#[track_caller]
fn events(socket: &mut Socket, count: usize) -> Vec<Value> {
    socket.values(count).into_iter().map(event_of).collect()
}

#[track_caller]
fn event_of(mut message: Value) -> Value {
    assert_eq!(message["op"], "event", "{message}");
    message["event"].take()
}

/// One member of each event.
fn each(name: &str, events: &[Value]) -> Value {
    events.iter().map(|event| event[name].clone()).collect()
}
