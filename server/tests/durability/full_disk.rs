//! A full disk refuses publishes and nothing else, and loses nothing.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Stdio;
use std::{fs, thread};

use crate::support::*;

/// Publishes until the disk is full. Returns the number of the last event that it took.
fn publish_until_full(broker: &Broker, after: u64) -> u64 {
    let refused = (after + 1..after + 5000).find(|number| {
        let reply = broker.try_publish(TOPIC, &sized(*number, 8000));
        if reply.status != 202 {
            reply.refused(507, "disk_full", "full");
        }
        reply.status != 202
    });
    refused.expect("the disk fills") - 1
}

/// Reads, acks and health go on while publishes are refused.
#[track_caller]
fn assert_serves(broker: &Broker, expected: [u64; 2]) {
    let taken = broker.take("a", 2);
    assert_eq!((numbers(&taken), broker.ack(&taken)), (expected.into(), 2));
    broker.admin.get("/admin/health").expect(200);
    broker.try_publish(TOPIC, &sized(0, 8000)).refused(507, "disk_full", "full");
}

#[track_caller]
fn assert_resumes(mut broker: Broker, unacked: u64, accepted: u64) {
    eventually("writing resumes", || {
        broker.try_publish(TOPIC, &sized(accepted + 1, 8000)).status == 202
    });
    broker.await_metric("millrace_logs_full", 0);
    let expected = all(unacked..=accepted + 1);
    let rest = broker.consume("a", expected.len());
    assert_eq!((numbers(&rest), all(rest.iter().map(offset))), (expected.clone(), expected));
    broker.stop();
}

#[test]
fn a_file_size_limit_is_a_full_disk_until_it_is_raised() {
    let launcher = plain().set("millrace.wal.segment.size=4MiB");
    let broker = launcher.clone().under(&["prlimit", "--fsize=1048576:"]).start();
    broker.follow("a", TOPIC, json!({}));
    let accepted = publish_until_full(&broker, 0);
    assert_serves(&broker, [1, 2]);
    broker.await_log("cannot grow the log");

    let raise = ["--fsize=unlimited:", "--pid", &broker.process.pid().to_string()];
    assert!(command("prlimit").args(raise).status().unwrap().success());
    assert_resumes(broker, 3, accepted);
    assert_verifies(&launcher);
}

/// A tmpfs in a mount namespace of its own, so that it needs no privilege and goes with the test.
struct SmallDisk {
    launcher: Launcher,
    /// A file that takes up part of it.
    ballast: PathBuf,
    _namespace: Process,
}

impl SmallDisk {
    fn mount() -> Option<Self> {
        let launcher = plain().set("millrace.wal.segment.size=1MiB");
        let folder = launcher.data_dir().display().to_string();
        fs::create_dir(&folder).unwrap();
        let script = r#"mount -t tmpfs -o size=6m none "$0" && echo mounted >&2 && exec cat"#;
        let mut namespace = Process::spawn(
            command("unshare").args(["-rm", "sh", "-c", script, &folder]).stdin(Stdio::piped()),
        );
        eventually("the mount ends", || namespace.log() == "mounted\n" || !namespace.is_running());
        if !namespace.is_running() {
            // Unlike `eprintln!`, this is not captured.
            let notice = format!("SKIPPED, for lack of a tmpfs: {}", namespace.wait().log);
            io::stderr().write_all(notice.as_bytes()).unwrap();
            return None;
        }
        let pid = namespace.pid().to_string();
        let ballast = PathBuf::from(format!("/proc/{pid}/root{folder}/ballast"));
        fs::write(&ballast, vec![1; 3 << 20]).unwrap();
        let launcher = launcher.set(format!("millrace.data.dir={folder}")).under(&[
            "nsenter",
            "--target",
            &pid,
            "--user",
            "--mount",
            "--preserve-credentials",
        ]);
        Some(Self { launcher, ballast, _namespace: namespace })
    }

    /// Another program takes whatever is left.
    fn use_up(&self) {
        let mut ballast = fs::File::options().append(true).open(&self.ballast).unwrap();
        let error = ballast.write_all(&vec![1; 6 << 20]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    }
}

#[test]
fn a_full_disk_outlasts_a_restart_and_writing_resumes_when_space_is_freed() {
    let Some(disk) = SmallDisk::mount() else { return };
    let mut broker = disk.launcher.start();
    broker.follow("a", TOPIC, json!({}));
    let accepted = publish_until_full(&broker, 0);
    disk.use_up();
    assert_serves(&broker, [1, 2]);

    broker.restart();
    let accepted = publish_until_full(&broker, accepted);
    assert_serves(&broker, [3, 4]);
    broker.restart();
    assert_serves(&broker, [5, 6]);

    fs::remove_file(&disk.ballast).unwrap();
    assert_resumes(broker, 7, accepted);
}

#[test]
fn retention_frees_a_full_disk_once_the_backlog_is_acked() {
    let Some(disk) = SmallDisk::mount() else { return };
    let broker = disk.launcher.clone().set("millrace.wal.retention.age=500ms").start();
    broker.follow("a", TOPIC, json!({}));
    let accepted = publish_until_full(&broker, 0);
    disk.use_up();
    // Past the age, only being needed keeps the events.
    thread::sleep(4 * MOMENT);
    assert_eq!(numbers(&broker.consume("a", accepted as usize)), all(1..=accepted));
    assert_resumes(broker, accepted + 1, accepted);
}
