//! Millrace. The publisher is on shared memory, and the reader is there too or on a multicast line.

use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use millrace_client::{
    Data, Error, FeedNotice, FeedOptions, Incoming, LineClient, LineItem, LineOptions,
    PollingClient, Template,
};
use tempfile::TempDir;

use crate::measure::{Event, Path};
use crate::{Arguments, SERVER_CORE};

const TOPIC: &str = "race";

pub struct Broker<R> {
    publisher: PollingClient,
    reader: R,
    template: Template,
    process: Child,
    _folder: TempDir,
}

pub trait Reader {
    /// Passes on the data of what has arrived. Returns whether the reader has just become live.
    fn read(&mut self, on_event: impl FnMut(&[u8])) -> bool;
}

impl Reader for PollingClient {
    fn read(&mut self, mut on_event: impl FnMut(&[u8])) -> bool {
        let mut is_live = false;
        self.poll(|_, incoming| match incoming {
            Incoming::Event(_, _, message) => on_event(message.data().bytes),
            other => is_live |= matches!(other, Incoming::Feed(_, FeedNotice::Live(_))),
        });
        is_live
    }
}

impl Reader for LineClient {
    fn read(&mut self, mut on_event: impl FnMut(&[u8])) -> bool {
        let mut is_live = false;
        self.poll(|item| match item {
            LineItem::Event(message) => on_event(message.data().bytes),
            other => is_live |= matches!(other, LineItem::Live),
        });
        is_live
    }
}

fn socket_path() -> String {
    format!("{}/millrace-race-{}.sock", std::env::temp_dir().display(), std::process::id())
}

fn client() -> Result<PollingClient> {
    Ok(PollingClient::new(&*format!("unix:{}", socket_path()))?)
}

pub fn with_shared_memory(arguments: &Arguments, storage: &str) -> Result<Broker<PollingClient>> {
    let mut reader = client()?;
    reader.feed(FeedOptions::new(TOPIC));
    start(arguments, storage, "", reader)
}

/// The line goes to a unicast address on loopback, and its thread shares the shard's core.
pub fn with_line(arguments: &Arguments) -> Result<Broker<LineClient>> {
    let local = |port| SocketAddrV4::new(Ipv4Addr::LOCALHOST, port);
    let request_port = UdpSocket::bind(local(0))?.local_addr()?.port();
    let request_address = Some(local(request_port));
    let reader =
        LineClient::join(LineOptions { request_address, ..LineOptions::new(TOPIC, local(0)) })?;
    let address = reader.addresses().next().expect("it has one");
    let policy = format!(
        "[[multicast]]\ntopic = '{TOPIC}'\naddress = '{address}'\nrequest_port = {request_port}"
    );
    start(arguments, "-Dmillrace.wal.sync=1s", &policy, reader)
}

fn start<R: Reader>(
    arguments: &Arguments,
    storage: &str,
    policy: &str,
    reader: R,
) -> Result<Broker<R>> {
    let (folder, publisher) = (tempfile::tempdir_in(&arguments.folder)?, client()?);
    std::fs::write(folder.path().join("policy.toml"), policy)?;
    let process = Command::new("taskset")
        .args(["-c", &SERVER_CORE.to_string()])
        .arg(arguments.millrace.canonicalize()?)
        .args([
            "-Deventmesh.http.port=0",
            "-Deventmesh.admin.port=0",
            "-Dmillrace.policy.file=policy.toml",
        ])
        .arg(format!("-Dmillrace.local.socket={}", socket_path()))
        .args(["-Dmillrace.io.spin=1s", storage])
        .current_dir(folder.path())
        .stderr(Stdio::null())
        .spawn()?;
    let template = Template::new("/race", "race");
    let mut broker = Broker { publisher, reader, template, process, _folder: folder };
    let (began, mut is_live) = (Instant::now(), false);
    while !is_live || !broker.publisher.is_connected() {
        ensure!(began.elapsed() < Duration::from_secs(30), "the broker did not start");
        std::thread::sleep(Duration::from_millis(1));
        broker.publisher.poll(|_, _| {});
        is_live |= broker.reader.read(|_| {});
    }
    Ok(broker)
}

impl<R: Reader> Path for Broker<R> {
    fn publish(&mut self, event: &Event) -> Result<bool> {
        match self.publisher.publish(TOPIC, self.template.event(Data::bytes(event))) {
            Err(Error::Full) => Ok(false),
            result => Ok(result.map(|_| true)?),
        }
    }

    fn poll(&mut self, on_event: impl FnMut(&[u8])) -> Result<()> {
        self.publisher.flush();
        self.reader.read(on_event);
        Ok(())
    }

    fn tidy(&mut self) -> Result<()> {
        let mut failure = None;
        self.publisher.poll(|_, incoming| {
            if let Incoming::Published(_, Err(error)) | Incoming::Disconnected(error) = incoming {
                failure = Some(error);
            }
        });
        failure.map_or(Ok(()), |error| bail!(error))
    }
}

impl<R> Drop for Broker<R> {
    fn drop(&mut self) {
        // These fail only if the broker has ended already.
        _ = self.process.kill().and_then(|()| self.process.wait());
        _ = std::fs::remove_file(socket_path());
    }
}
