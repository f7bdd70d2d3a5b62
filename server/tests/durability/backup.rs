//! The backup and the restore that `docs/install.md` describes.

use crate::support::*;

#[test]
fn a_restore_goes_back_to_the_backup_and_knows_no_later_cursor_or_delivery() {
    let mut broker = plain().start();
    let home = broker.launcher.home().to_owned();
    let tar = |words: [&str; 3]| {
        assert!(command("tar").args(words).current_dir(&home).status().unwrap().success())
    };
    broker.subscribe_broadcast("c", TOPIC, json!({}));
    broker.fill(TOPIC, 1..=2);
    broker.ack(&broker.take("c", 1));
    broker.stop();
    tar(["-czf", "backup.tar.gz", "data"]);

    broker.restart();
    let lost = broker.publish(TOPIC, &event(3));
    let later = broker.take("c", 2);
    broker.stop();
    std::fs::rename(home.join("data"), home.join("data.old")).unwrap();
    tar(["-xzf", "backup.tar.gz", "data"]);
    assert_verifies(&broker.launcher);

    let broker = broker.launcher.clone().set("millrace.shards=1").start();
    assert_eq!(offset(&broker.publish(TOPIC, &event(4))), offset(&lost));
    assert_eq!(numbers(&broker.take("c", 2)), [2, 4]);
    assert_eq!(broker.ack(&later[1..]), 0);
    let mut feed = broker.sse(&format!("/feed?topic={TOPIC}&after={}", text(&lost["cursor"])));
    assert_eq!(feed.event().name.as_deref(), Some("resync"));
}
