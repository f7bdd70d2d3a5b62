//! A full disk refuses publishes and nothing else, and loses nothing, on any file system.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{fs, thread};

use crate::support::*;

/// Publishes until the disk is full. Returns the number of the last event that was accepted.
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
    assert_reads(broker, expected);
    broker.try_publish(TOPIC, &sized(0, 8000)).refused(507, "disk_full", "full");
    assert_not_ready(broker);
}

#[track_caller]
fn assert_not_ready(broker: &Broker) {
    let ready = broker.admin.get("/admin/ready").expect(503).json();
    assert_eq!(ready["refusals"], json!([{"reason": "disk_full", "topic": TOPIC}]));
}

#[track_caller]
fn assert_reads(broker: &Broker, expected: [u64; 2]) {
    let taken = broker.take("a", 2);
    assert_eq!((numbers(&taken), broker.ack(&taken)), (expected.into(), 2));
    broker.admin.get("/admin/health").expect(200);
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
    broker.subscribe_broadcast("a", TOPIC, json!({}));
    let accepted = publish_until_full(&broker, 0);
    assert_serves(&broker, [1, 2]);
    broker.await_log("cannot grow the log");

    let raise = ["--fsize=unlimited:", "--pid", &broker.process.pid().to_string()];
    assert!(command("prlimit").args(raise).status().unwrap().success());
    assert_resumes(broker, 3, accepted);
    assert_verifies(&launcher);
}

#[test]
fn another_reason_why_a_log_cannot_grow_is_named_and_is_no_full_disk() {
    let broker = plain().set("millrace.wal.logs=1").set("millrace.wal.segment.size=64KiB").start();
    broker.subscribe_broadcast("a", TOPIC, json!({}));
    let folder = broker.launcher.data_dir().join("log-0000");
    fs::rename(&folder, folder.with_extension("away")).unwrap();
    let mut replies =
        (1..100).map(|number| (number, broker.try_publish(TOPIC, &sized(number, 8000))));
    let (refused, reply) = replies.find(|(_, reply)| reply.status != 202).unwrap();
    reply.refused(500, "storage_failed", "No such file or directory");
    assert_eq!(broker.metric("millrace_logs_full"), 0);

    fs::rename(folder.with_extension("away"), &folder).unwrap();
    assert_resumes(broker, 1, refused - 1);
}

/// A file system in a mount namespace of its own, so that it disappears when the test ends.
struct SmallDisk {
    launcher: Launcher,
    /// The file system's root, as seen from outside the namespace.
    root: PathBuf,
    /// A file that takes up part of the space, and can be removed to free it.
    ballast: PathBuf,
    _namespace: Process,
}

impl SmallDisk {
    fn mount() -> Option<Self> {
        Self::in_memory("-t tmpfs -o size=6m")
    }

    /// Mounts a file system in memory, which needs no privilege.
    fn in_memory(options: &str) -> Option<Self> {
        let script = format!(r#"mount {options} none "$0""#);
        Self::new(&script, "-rm", &["--user", "--mount", "--preserve-credentials"])
    }

    /// Mounts an image, which needs root, a loop device and the `mkfs` of that kind. It has about 8
    /// MiB free for the broker.
    fn on_image(kind: &str) -> Option<Self> {
        let (size, margin) = match kind {
            "btrfs" => ("256M", 64 << 20),
            "xfs" => ("300M", 0),
            _ => ("32M", 0),
        };
        let script = format!(
            r#"truncate -s {size} "$0.img" && mkfs.{kind} -q "$0.img" >/dev/null && mount -o loop "$0.img" "$0""#
        );
        let mut disk = Self::new(&script, "-m", &["--mount"])?;
        // This segment size gives the default reserve, which must also cover the new file that a
        // start creates.
        disk.launcher = disk.launcher.set("millrace.wal.segment.size=16MiB");
        // btrfs counts rewritten blocks only at a commit, so it may end up some MiB below the margin.
        // Removing the ballast has to bring it above that again.
        fs::write(&disk.ballast, vec![1; (3 << 20) + margin / 4]).unwrap();
        let spacer = disk.root.join("spacer");
        fs::write(&spacer, vec![1; margin + (8 << 20)]).unwrap();
        fill(&disk.root.join("filler"));
        disk.remove(&spacer);
        Some(disk)
    }

    fn new(mount: &str, unshare: &str, enter: &[&str]) -> Option<Self> {
        let launcher = plain().set("millrace.wal.segment.size=1MiB");
        let folder = launcher.data_dir().display().to_string();
        fs::create_dir(&folder).unwrap();
        let script = format!("{mount} && echo mounted >&2 && exec cat");
        let mut namespace = Process::spawn(
            command("unshare").args([unshare, "sh", "-c", &script, &folder]).stdin(Stdio::piped()),
        );
        eventually("the mount ends", || {
            namespace.log().ends_with("mounted\n") || !namespace.is_running()
        });
        if !namespace.is_running() {
            // Unlike `eprintln!`, this is not captured.
            let notice = format!("SKIPPED, for lack of a file system: {}", namespace.wait().log);
            io::stderr().write_all(notice.as_bytes()).unwrap();
            return None;
        }
        let pid = namespace.pid().to_string();
        let root = PathBuf::from(format!("/proc/{pid}/root{folder}"));
        let ballast = root.join("ballast");
        fs::write(&ballast, vec![1; 3 << 20]).unwrap();
        let launcher = launcher
            .set(format!("millrace.data.dir={folder}/data"))
            .under(&[&["nsenter", "--target", &pid], enter].concat());
        Some(Self { launcher, root, ballast, _namespace: namespace })
    }

    /// Uses up all free space, as another program might.
    fn use_up(&self) {
        fill(&self.ballast);
    }

    /// Some file systems count the space as free only after a sync.
    fn remove(&self, file: &Path) {
        fs::remove_file(file).unwrap();
        assert!(command("sync").arg("-f").arg(&self.root).status().unwrap().success());
    }

    /// Runs a backup that shares the logs' blocks, so that each write to them needs a new block.
    fn back_up(&self, script: &str) {
        let backup = command("sh").args(["-c", script]).arg(&self.root).output().unwrap();
        assert!(backup.status.success(), "{backup:?}");
    }
}

/// Appends to a file until not even a page fits. It tries again after each sync, which can free
/// space that the writes had reserved.
fn fill(path: &Path) {
    let mut file = fs::File::options().create(true).append(true).open(path).unwrap();
    for bytes in [1 << 20, 64 << 10, 4096, 4096] {
        let chunk = vec![1; bytes];
        let error = (0..1000).find_map(|_| file.write_all(&chunk).err()).expect("the disk fills");
        assert_eq!(error.kind(), io::ErrorKind::StorageFull);
        file.sync_all().unwrap();
    }
}

#[test]
fn a_full_disk_outlasts_a_restart_and_writing_resumes_when_space_is_freed() {
    SmallDisk::mount().iter().for_each(|disk| assert_outlasts_restarts(disk, true));
}

/// On btrfs the broker stops before the disk is quite full, since it needs the last space for acks.
#[test]
fn a_full_btrfs_outlasts_a_restart_and_writing_resumes() {
    SmallDisk::on_image("btrfs").iter().for_each(|disk| assert_outlasts_restarts(disk, false));
}

#[test]
fn a_full_xfs_outlasts_a_restart_and_writing_resumes() {
    SmallDisk::on_image("xfs").iter().for_each(|disk| assert_outlasts_restarts(disk, true));
}

/// ext3 has no extents, and so no `fallocate`.
#[test]
fn a_full_ext3_outlasts_a_restart_and_writing_resumes() {
    SmallDisk::on_image("ext3").iter().for_each(|disk| assert_outlasts_restarts(disk, true));
}

fn assert_outlasts_restarts(disk: &SmallDisk, is_used_up: bool) {
    let mut broker = disk.launcher.start();
    broker.subscribe_broadcast("a", TOPIC, json!({}));
    let mut accepted = publish_until_full(&broker, 0);
    if is_used_up {
        disk.use_up();
    }
    for first in [1, 3, 5] {
        if first > 1 {
            broker.restart();
        }
        // A start releases space that the broker had reserved, and so does btrfs at each of its
        // commits.
        accepted = publish_until_full(&broker, accepted);
        assert_reads(&broker, [first, first + 1]);
        if is_used_up {
            // XFS frees the blocks of removed files in the background, so a few more may fit.
            accepted = publish_until_full(&broker, accepted);
            assert_not_ready(&broker);
        }
    }

    disk.remove(&disk.ballast);
    assert_resumes(broker, 7, accepted);
}

#[test]
fn retention_frees_a_full_disk_once_the_backlog_is_acked() {
    let Some(disk) = SmallDisk::mount() else { return };
    let broker = disk.launcher.clone().set("millrace.wal.retention.age=500ms").start();
    broker.subscribe_broadcast("a", TOPIC, json!({}));
    let accepted = publish_until_full(&broker, 0);
    disk.use_up();
    // The events are now past the retention age, and are kept only because the subscription needs
    // them.
    thread::sleep(4 * SHORT_WAIT);
    assert_eq!(numbers(&broker.consume("a", accepted as usize)), all(1..=accepted));
    assert_resumes(broker, accepted + 1, accepted);
}

#[test]
fn every_log_keeps_its_room_for_acks_through_restarts_on_a_full_disk() {
    let Some(disk) = SmallDisk::in_memory("-t tmpfs -o size=35m") else { return };
    let launcher = disk.launcher.clone().set("millrace.wal.logs=6");
    let mut broker = launcher.set("millrace.wal.segment.size=64MiB").start();
    let topics: Vec<_> = (0..24).map(|topic| format!("t{topic}")).collect();
    for topic in &topics {
        broker.subscribe_broadcast(topic, topic, json!({}));
        broker.fill(topic, 1..=12);
    }
    for topic in &topics {
        eventually("the disk fills", || {
            broker.try_publish(topic, &sized(0, 200_000)).status == 507
        });
    }
    for first in [1, 3, 5, 7, 9] {
        disk.use_up();
        broker.restart();
        for topic in &topics {
            let taken = broker.take(topic, 2);
            assert_eq!((numbers(&taken), broker.ack(&taken)), (vec![first, first + 1], 2));
        }
    }
}

#[test]
fn a_file_system_without_fallocate_works() {
    let Some(disk) = SmallDisk::in_memory("-t ramfs") else { return };
    let mut broker = disk.launcher.start();
    broker.subscribe_broadcast("a", TOPIC, json!({}));
    (1..=200).for_each(|number| drop(broker.publish(TOPIC, &sized(number, 8000))));
    broker.kill();
    broker.restart();
    assert_resumes(broker, 1, 200);
}

#[test]
fn a_write_that_copy_on_write_has_no_space_for_fails_the_log_and_loses_nothing() {
    for (kind, backup) in [
        ("xfs", r#"cp -r --reflink=always "$0/data" "$0/copy""#),
        ("btrfs", r#"cd "$0" && btrfs subvolume snapshot . copy"#),
    ] {
        for sync in ["always", "50ms"] {
            let Some(disk) = SmallDisk::on_image(kind) else { continue };
            let launcher = disk.launcher.clone().set(format!("millrace.wal.sync={sync}"));
            let mut broker = launcher.start();
            broker.subscribe_broadcast("a", TOPIC, json!({}));
            broker.fill(TOPIC, [1]);
            thread::sleep(SHORT_WAIT);
            disk.back_up(backup);
            disk.use_up();

            let mut replies =
                (2..1000).map(|number| (number, broker.try_publish(TOPIC, &sized(number, 8000))));
            let (refused, reply) = replies.find(|(_, reply)| reply.status != 202).unwrap();
            reply.refused(500, "storage_failed", "restart");
            broker.await_log("copy-on-write");
            broker.admin.get("/admin/health").expect(503);
            broker.kill();

            disk.remove(&disk.ballast);
            broker.restart();
            assert_resumes(broker, 1, refused - 1);
        }
    }
}
