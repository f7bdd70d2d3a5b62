//! How each server is found, set up and started.

use std::fs::{self, File};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};

use crate::Arguments;

const PEERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/peers");
const START_TIME_MAX: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    Millrace,
    Bun,
    Nats,
    Jetstream,
    Nchan,
    Valkey,
    Centrifugo,
    Monoio,
    Glommio,
}

/// The server settings that a case needs.
#[derive(Clone, Copy, Default)]
pub(crate) struct Setup {
    pub syncs_first: bool,
    pub spins: bool,
    pub has_two_shards: bool,
    /// The generator connects to Millrace's Unix socket.
    pub is_local: bool,
    /// More options for Millrace, each after a space.
    pub more: &'static str,
}

impl Kind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Millrace => "Millrace",
            Self::Bun => "Bun",
            Self::Nats => "NATS",
            Self::Jetstream => "JetStream",
            Self::Nchan => "nchan",
            Self::Valkey => "Valkey",
            Self::Centrifugo => "Centrifugo",
            Self::Monoio => "monoio",
            Self::Glommio => "glommio",
        }
    }

    pub(crate) fn stores(self) -> &'static str {
        match self {
            Self::Millrace => {
                "Checks and logs every event. Syncs before each answer in burst, durable and ingest, and otherwise each second"
            }
            Self::Bun => "uWebSockets. Stores and checks nothing",
            Self::Nats => {
                "Stores and checks nothing. One publisher streams over TCP, and gets no answers"
            }
            Self::Jetstream => {
                "Writes a file stream, and answers without a sync. In ingest-native, it takes fast batches, and answers before it writes"
            }
            Self::Nchan => "Stores and checks nothing",
            Self::Valkey => {
                "Stores nothing, and its readers speak RESP. In durable and ingest, XADD with a sync before each answer"
            }
            Self::Centrifugo => {
                "Stores nothing. Publishers pipeline on its WebSocket, and readers get as many events in a message as are ready"
            }
            Self::Monoio | Self::Glommio => {
                "A bare fan-out server on that runtime. Stores, checks and limits nothing"
            }
        }
    }

    /// The server's configuration file in `benches/peers`.
    pub(crate) fn settings(self) -> Option<&'static str> {
        match self {
            Self::Bun => Some(include_str!("../../../peers/bun.js")),
            Self::Nats | Self::Jetstream => Some(include_str!("../../../peers/nats.conf")),
            Self::Nchan => Some(include_str!("../../../peers/nchan.conf")),
            Self::Valkey => Some(include_str!("../../../peers/valkey.conf")),
            Self::Centrifugo => Some(include_str!("../../../peers/centrifugo.json")),
            Self::Millrace | Self::Monoio | Self::Glommio => None,
        }
    }

    /// glommio listens without `SO_REUSEADDR`, so its closed connections block its port for a
    /// minute. It therefore gets a port of its own.
    fn port(self, arguments: &Arguments) -> u16 {
        arguments.port + if self == Self::Glommio { 2 } else { 0 }
    }

    /// The options with which `millrace-load` connects to the server.
    /// With `has_web_readers`, those of NATS use its WebSocket.
    pub(crate) fn address(self, arguments: &Arguments, has_web_readers: bool) -> String {
        let port = self.port(arguments);
        let (peer, scheme) = match self {
            Self::Millrace => ("millrace", "http"),
            Self::Bun => ("bun", "http"),
            Self::Nats => ("nats", "nats"),
            Self::Jetstream => ("jetstream", "nats"),
            Self::Nchan => ("nchan", "http"),
            Self::Valkey => ("redis", "redis"),
            Self::Centrifugo => ("centrifugo", "http"),
            Self::Monoio | Self::Glommio => ("other", "http"),
        };
        let feeds = (self == Self::Nats && has_web_readers)
            .then(|| format!(" --feed-url http://127.0.0.1:{}", port + 1));
        format!("--peer {peer} --url {scheme}://127.0.0.1:{port}{}", feeds.unwrap_or_default())
    }
}

/// A server that is installed.
pub(crate) struct Program {
    pub kind: Kind,
    pub version: String,
    path: PathBuf,
}

impl Program {
    pub(crate) fn find(kind: Kind, arguments: &Arguments) -> Option<Self> {
        let own = |name| Some(env::current_exe().ok()?.with_file_name(name));
        let installed = |name| Path::new(PEERS).join("bin").join(name);
        let path = match kind {
            Kind::Millrace => arguments.millrace.clone().or_else(|| own("millrace"))?,
            Kind::Bun => Path::new(PEERS).join("node_modules/.bin/bun"),
            Kind::Nats | Kind::Jetstream => installed("nats-server"),
            Kind::Nchan => "nginx".into(),
            Kind::Valkey => installed("valkey-server"),
            Kind::Centrifugo => installed("centrifugo"),
            Kind::Monoio => own("fan-out-monoio")?,
            Kind::Glommio => own("fan-out-glommio")?,
        };
        let output = Command::new(&path)
            .arg(match kind {
                Kind::Nchan => "-v",
                Kind::Centrifugo => "version",
                _ => "--version",
            })
            .output()
            .ok()?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let version = text.split_whitespace().take(3).collect::<Vec<_>>().join(" ");
        // The servers run in a folder of their own.
        let path = if path.components().count() > 1 { path.canonicalize().ok()? } else { path };
        output.status.success().then_some(Self { kind, version, path })
    }

    /// Paths are relative to the server's folder, where its settings are in the file `settings`.
    pub(crate) fn options(&self, setup: Setup, arguments: &Arguments) -> String {
        let port = self.kind.port(arguments);
        match self.kind {
            Kind::Millrace => format!(
                "-Deventmesh.http.port={port} -Deventmesh.admin.port=0 -Dmillrace.wal.sync={} -Dmillrace.io.spin={}{}{}",
                if setup.syncs_first { "always" } else { "1s" },
                if setup.spins { 200 } else { 0 },
                setup.more,
                match setup.is_local {
                    true =>
                        format!(" -Dmillrace.local.socket={}", local_socket(arguments).display()),
                    false => String::new(),
                },
            ),
            Kind::Bun => format!("settings {port}"),
            Kind::Nats => "--config settings".to_owned(),
            Kind::Jetstream => "--config settings --jetstream --store_dir data".to_owned(),
            Kind::Nchan => "-e stderr -p . -c settings".to_owned(),
            Kind::Centrifugo => "--config settings.json".to_owned(),
            Kind::Valkey => {
                format!("settings --appendonly {}", if setup.syncs_first { "yes" } else { "no" })
            }
            Kind::Monoio | Kind::Glommio => port.to_string(),
        }
    }

    /// Starts the server, and returns once it listens.
    pub(crate) fn start(
        &self,
        setup: Setup,
        arguments: &Arguments,
        folder: &Path,
    ) -> Result<Running> {
        self.start_with(setup, &[], arguments, folder)
    }

    /// The same, with `more` options after the usual ones.
    pub(crate) fn start_with(
        &self,
        setup: Setup,
        more: &[String],
        arguments: &Arguments,
        folder: &Path,
    ) -> Result<Running> {
        let port = self.kind.port(arguments);
        ensure!(!listens(port), "port {port} is in use; choose another with --port");
        let settings = self.kind.settings().unwrap_or_default().replace("$PORT", &port.to_string());
        fs::write(
            folder.join(if self.kind == Kind::Centrifugo { "settings.json" } else { "settings" }),
            settings.replace("$FEED_PORT", &(port + 1).to_string()),
        )?;
        let cores = match setup.has_two_shards {
            true => format!(
                "{},{}",
                arguments.server_core,
                arguments.second_core.unwrap_or(arguments.load_cores[0])
            ),
            false => arguments.server_core.to_string(),
        };
        let log = File::create(folder.join("log"))?;
        let mut command = Command::new("taskset");
        command
            .args(["-c", &cores])
            .arg(&self.path)
            .args(self.options(setup, arguments).split(' '))
            .args(more);
        command.current_dir(folder).stdout(log.try_clone()?).stderr(log).process_group(0);

        let began = Instant::now();
        let child = command.spawn().context("cannot run taskset")?;
        let mut running = Running { child, port, start_time: Duration::ZERO };
        while !listens(port) || (self.kind == Kind::Nats && !listens(port + 1)) {
            let is_starting =
                running.child.try_wait()?.is_none() && began.elapsed() < START_TIME_MAX;
            ensure!(is_starting, "it did not start: {}", fs::read_to_string(folder.join("log"))?);
            thread::sleep(Duration::from_millis(1));
        }
        running.start_time = began.elapsed();
        // nginx listens before it has a worker.
        thread::sleep(Duration::from_millis(100));
        Ok(running)
    }
}

pub(crate) fn local_socket(arguments: &Arguments) -> PathBuf {
    env::temp_dir().join(format!("millrace-compare-{}.sock", arguments.port))
}

fn listens(port: u16) -> bool {
    TcpStream::connect(("127.0.0.1", port)).is_ok()
}

/// A running server. Dropping it kills the server, since its data is about to be deleted or is
/// meant to be recovered.
pub(crate) struct Running {
    pub child: Child,
    pub start_time: Duration,
    port: u16,
}

impl Running {
    /// The CPU time of all the server's threads so far.
    pub(crate) fn cpu_time(&self) -> Result<Duration> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.child.id()))?;
        let nanos = |text: String| text.split(' ').next()?.parse::<u64>().ok();
        let all = threads
            .flatten()
            .filter_map(|it| nanos(fs::read_to_string(it.path().join("schedstat")).ok()?));
        Ok(Duration::from_nanos(all.sum()))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // These fail only if the server has exited already.
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.wait();
        // A worker process or an io_uring keeps the listener open a little longer.
        let began = Instant::now();
        while listens(self.port) && began.elapsed() < START_TIME_MAX {
            thread::sleep(Duration::from_millis(5));
        }
    }
}
