//! Starts, signals, stops and restarts the broker.

use std::env;
use std::net::SocketAddr;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use tempfile::TempDir;

use crate::{Client, Exit, Process, Signal, Value, command, eventually, text};

/// The admin token of a broker that has an access file, unless its test sets that key.
const ADMIN_TOKEN: &str = "the-testkit's-admin-token";

/// How to start a broker: on free ports, with two shards, in a temporary directory that its clones share.
#[derive(Clone)]
pub struct Launcher {
    program: Vec<String>,
    settings: Vec<String>,
    home: Arc<TempDir>,
}

impl Launcher {
    /// Prefer [`launcher!`](crate::launcher), which knows where the binary is.
    /// `MILLRACE_TEST_DRIVER` chooses the I/O driver, unless a test sets one.
    pub fn new(binary: &str) -> Self {
        let settings = ["eventmesh.http.port=0", "eventmesh.admin.port=0", "millrace.shards=2"];
        let driver =
            env::var("MILLRACE_TEST_DRIVER").map(|name| format!("millrace.io.driver={name}"));
        Self {
            program: vec![binary.into()],
            settings: settings.map(String::from).into_iter().chain(driver).collect(),
            home: Arc::new(TempDir::with_prefix("millrace-").unwrap()),
        }
    }

    /// Adds a `key=value` setting, which overrides any earlier one.
    #[must_use]
    pub fn set(mut self, setting: impl Into<String>) -> Self {
        self.settings.push(setting.into());
        self
    }

    /// Runs the broker through a command that ends in `exec`, such as `["prlimit", "--nofile=64"]`.
    /// This replaces any earlier wrapper.
    #[must_use]
    pub fn under(mut self, wrapper: &[&str]) -> Self {
        self.program.splice(..self.program.len() - 1, wrapper.iter().map(|&word| word.into()));
        self
    }

    /// The broker's working directory.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    /// The default data directory.
    pub fn data_dir(&self) -> PathBuf {
        self.home().join("data")
    }

    /// The admin token to set, if an access file would otherwise lock the admin port.
    fn admin_token(&self) -> Option<&'static str> {
        let sets = |key| self.settings.iter().any(|setting| setting.starts_with(key));
        (sets("millrace.access.file=") && !sets("eventmesh.admin.token=")).then_some(ADMIN_TOKEN)
    }

    /// Starts the broker without waiting for it.
    pub fn spawn(&self) -> Process {
        Process::spawn(
            command(&self.program[0])
                .args(&self.program[1..])
                .args(self.settings.iter().map(|setting| format!("-D{setting}")))
                .args(self.admin_token().map(|token| format!("-Deventmesh.admin.token={token}")))
                .current_dir(self.home())
                .stdin(Stdio::null()),
        )
    }

    /// Starts the broker, and waits until it is ready or has ended.
    pub fn try_start(&self) -> Result<Broker, Exit> {
        let mut process = self.spawn();
        let is_ready =
            |log: String| log.contains(" INFO ready ") || log.contains(r#""message":"ready""#);
        eventually("the broker is ready", || is_ready(process.log()) || !process.is_running());
        if !is_ready(process.log()) {
            return Err(process.wait());
        }
        let log = process.log();
        let client =
            |listener| log.lines().find_map(|line| address(line, listener)).map(Client::new);
        let admin = client("admin").expect("an admin listener");
        Ok(Broker {
            traffic: client("traffic").expect("a traffic listener"),
            admin: self
                .admin_token()
                .map_or_else(|| admin.clone(), |token| admin.with_token(token)),
            websocket: client("websocket"),
            gateway: client("a2a"),
            grpc: client("grpc").map(|client| client.address),
            process,
            launcher: self.clone(),
        })
    }

    /// Starts the broker, and waits until it is ready.
    #[track_caller]
    pub fn start(&self) -> Broker {
        self.try_start()
            .unwrap_or_else(|exit| panic!("the start failed with {:?}:\n{}", exit.code, exit.log))
    }

    /// Starts the broker, and expects the start to fail.
    #[track_caller]
    pub fn fail(&self) -> Exit {
        self.try_start().err().expect("the start should have failed")
    }
}

/// The address in a log line of either format, if the line announces this listener.
fn address(line: &str, listener: &str) -> Option<SocketAddr> {
    let mut address: SocketAddr = match serde_json::from_str::<Value>(line) {
        Ok(line) => (line["listener"] == listener).then(|| text(&line["address"]).parse())?,
        Err(_) => line.split_once(&format!("listening listener={listener} address="))?.1.parse(),
    }
    .ok()?;
    if address.ip().is_unspecified() {
        address.set_ip([127, 0, 0, 1].into());
    }
    Some(address)
}

/// A broker that has been started. It dereferences to the client of its traffic port.
pub struct Broker {
    /// The traffic port. A clone can go to another thread.
    pub traffic: Client,
    /// The admin port.
    pub admin: Client,
    /// The port that `eventmesh.ws.port` opens.
    pub websocket: Option<Client>,
    /// The A2A gateway's port, if that is on.
    pub gateway: Option<Client>,
    /// The port that `eventmesh.grpc.port` opens.
    pub grpc: Option<SocketAddr>,
    /// The process, for its id, its log and signals.
    pub process: Process,
    /// The launcher, which can start another broker on the same directory. It is dropped after the
    /// process.
    pub launcher: Launcher,
}

impl Broker {
    /// `kill -9`.
    pub fn kill(&mut self) {
        self.process.signal(Signal::KILL);
        self.process.wait();
    }

    /// A clean stop, which must exit with 0.
    #[track_caller]
    pub fn stop(&mut self) -> Exit {
        self.process.signal(Signal::TERM);
        let exit = self.process.wait();
        assert_eq!(exit.code, Some(0), "the stop was not clean");
        exit
    }

    /// Starts again on the same directory and new ports, after a clean stop if it is still running.
    #[track_caller]
    pub fn restart(&mut self) {
        if self.process.is_running() {
            self.stop();
        }
        *self = self.launcher.start();
    }

    /// The value of one metric.
    #[track_caller]
    pub fn metric(&self, name: &str) -> u64 {
        let page = self.admin.get("/metrics").expect(200).text;
        let value = page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("there is no metric {name}")).parse().unwrap()
    }

    /// Waits until a metric has this value.
    #[track_caller]
    pub fn await_metric(&self, name: &str, value: u64) {
        eventually(&format!("{name} is {value}"), || self.metric(name) == value);
    }

    /// Waits until the log holds this text.
    #[track_caller]
    pub fn await_log(&self, text: &str) {
        eventually(&format!("the log says {text}"), || self.process.log().contains(text));
    }
}

impl Deref for Broker {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.traffic
    }
}
