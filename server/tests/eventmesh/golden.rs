//! Every later build must read all of `format-1-registry`. Never regenerate that archive.

use crate::helpers::*;

const GOLDEN: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/eventmesh/golden/format-1-registry.tar.gz");

/// The stored events have a real date, and must not age. No webhook is listed, so none is called.
fn long_retention() -> Launcher {
    with_gateway()
        .set("millrace.wal.segment.size=4KiB")
        .set("millrace.wal.retention.age=3650d")
        .set("millrace.a2a.task.timeout=7d")
}

/// Leaves a lite topic that is half read, and a registry row of each kind that lasts longer than a
/// day.
fn write_history() -> Launcher {
    let mut broker = long_retention().set("millrace.webhook.allow=127.0.0.1").start();
    broker.post(&lite_target("publish", "chat", "a"), event(1)).expect(202);
    assert_eq!(poll_lite(&broker, "poll", ("chat", "a"), 1000), [event(1)]);
    post_frame(&broker, "chat", "a", &frame(2, 1, 3, &[("sid", "s1")], b"hi")).expect(202);
    register_agent(&broker, json!({"agentId": "a1"}));
    open_session(&broker, "c1");
    add_webhook(&broker, "g", "http://127.0.0.1:1/", TOPIC).expect(200);
    broker.admin.post("/admin/connectors", json!({"id": "c1", "topic": "t"})).expect(200);
    broker
        .admin
        .post("/connector/offset", json!({"connectorId": "c1", "offset": "42"}))
        .expect(200);
    gateway(&broker).post("/a2a/cards/card/o/u/echo", json!({"version": "2"})).expect(204);
    submit(gateway(&broker), "ping");
    broker.stop();
    std::fs::remove_file(broker.launcher.data_dir().join("lock")).unwrap();
    broker.launcher
}

fn assert_holds_history(launcher: &Launcher) {
    let mut broker = launcher.start();
    assert_eq!(poll_frames(&broker, "chat", "a"), [frame(2, 1, 3, &[("sid", "s1")], b"hi")]);
    for kept in
        ["millrace_agents", "millrace_sessions", "millrace_legacy_subscribers", "millrace_tasks"]
    {
        broker.await_metric(kept, 1);
    }
    assert_eq!(broker.admin.get("/admin/connectors").json()[0]["topic"], "t");
    assert_eq!(broker.admin.get("/connector/offset?connectorId=c1").json()["offset"], "42");
    assert_eq!(gateway(&broker).get("/a2a/agents").json()[0]["version"], "2");
    broker.stop();
    assert_verifies(launcher);
}

#[test]
fn format_1_opens_whole() {
    let launcher = long_retention();
    std::fs::create_dir(launcher.data_dir()).unwrap();
    let unpacked = command("tar").args(["-xf", GOLDEN]).current_dir(launcher.data_dir()).status();
    assert!(unpacked.unwrap().success());
    assert_holds_history(&launcher);
}

#[test]
fn what_this_build_writes_opens_whole() {
    let written = write_history();
    keep_if_asked(&written);
    let launcher = long_retention();
    copy_folder(&written.data_dir(), &launcher.data_dir());
    assert_holds_history(&launcher);
}
