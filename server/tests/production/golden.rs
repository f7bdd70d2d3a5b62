//! Every later build must read all of `format-1-access`. Never regenerate that folder.

use std::path::Path;

use crate::access_file::*;

const GOLDEN: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/production/golden/format-1-access");

/// The stored events have a real date, and must not age.
fn long_retention() -> Launcher {
    let tables = [
        user("eur", ""),
        user("all", ""),
        user("acme", "tenant = \"acme\""),
        allow_all("all"),
        allow_all("acme"),
        rule("allow", "eur", "fx", "subscribe", "subject = \"EUR\""),
    ];
    let launcher = plain().set("millrace.wal.segment.size=4KiB");
    with_access(launcher.set("millrace.wal.retention.age=3650d"), &tables)
}

fn limit() -> Value {
    json!({"topic": "slow", "capacity": 5, "rate": 0.5})
}

/// Leaves a tenant, owners of `clientId`s, a partial view, a rate limit and a deleted topic.
fn write_history() -> Launcher {
    let mut broker = long_retention().start();
    let [eur, all, acme] = ["eur", "all", "acme"].map(|name| login(&broker, name));
    eur.subscribe("c", "fx", "BROADCAST");
    acme.subscribe("c", "fx", "BROADCAST");
    all.publish_batch("fx", [tick(1, "GBP"), tick(2, "EUR")]);
    acme.publish("fx", &tick(3, "GBP"));
    all.publish("gone", &event(4));
    broker.admin.call("DELETE", "/admin/topics?topic=gone", &[], b"").expect(200);
    broker.admin.call("PUT", "/admin/ratelimit", &[], limit().to_string().as_bytes()).expect(200);
    broker.stop();
    std::fs::remove_file(broker.launcher.data_dir().join("lock")).unwrap();
    broker.launcher
}

fn assert_holds_history(directory: &Path) {
    let launcher = long_retention();
    copy_folder(directory, &launcher.data_dir());
    let mut broker = launcher.start();
    let [eur, all, acme] = ["eur", "all", "acme"].map(|name| login(&broker, name));

    all.get("/events/poll?clientId=c").expect(403);
    assert_eq!((numbers(&eur.take("c", 1)), numbers(&acme.take("c", 1))), (vec![2], vec![3]));
    assert_eq!(broker.admin.get("/admin/ratelimit").json(), json!([limit()]));
    broker.admin.get("/admin/topic?topic=gone").expect(404);
    assert_eq!(offset(&all.publish("gone", &event(5))), 2);
    broker.stop();
    assert_verifies(&launcher);
}

#[test]
fn format_1_with_access_opens_whole() {
    assert_holds_history(Path::new(GOLDEN));
}

#[test]
fn what_this_build_writes_opens_whole() {
    let written = write_history();
    assert_holds_history(&written.data_dir());
    keep_if_asked(&written);
}
