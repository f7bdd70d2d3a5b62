//! A broker for one case, the events to give it, and the clock of its CPU time.

use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use millrace_client::{
    ConnectOptions, Data, Error, Incoming, PollingClient, Sender, Template, Tls,
};
use rustix::fs::{Advice, fadvise};
use tempfile::TempDir;

use crate::Arguments;
use crate::http::{Connection, Reply, request};
use crate::servers::{Program, Running, Setup};

pub(super) const TOPIC: &str = "fx/spot";
const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Bench<'a> {
    pub port: u16,
    /// How many events the case takes.
    pub events: usize,
    /// Each event's data, which is a JSON string.
    pub data: String,
    /// The events have so many subjects in turn.
    pub subjects: usize,
    running: Option<Running>,
    program: &'a Program,
    arguments: &'a Arguments,
    settings: Vec<String>,
    tls: Tls,
    folder: TempDir,
}

impl<'a> Bench<'a> {
    pub(super) fn start(
        program: &'a Program,
        arguments: &'a Arguments,
        bytes: usize,
        events: usize,
        has_tls: bool,
    ) -> Result<Self> {
        let (folder, port, mut tls) =
            (tempfile::tempdir_in(&arguments.out)?, arguments.port, Tls::default());
        let mut settings = vec![format!("-Deventmesh.grpc.port={}", port + 1)];
        if has_tls {
            let make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=broker -keyout key.pem \
                -out cert.pem -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
            let made = Command::new("openssl")
                .args(make.split_whitespace())
                .current_dir(&folder)
                .stderr(Stdio::null())
                .status();
            ensure!(made?.success(), "openssl cannot make a certificate");
            settings.extend(
                ["-Dmillrace.tls.cert=cert.pem", "-Dmillrace.tls.key=key.pem"].map(Into::into),
            );
            tls.ca = Some(fs::read_to_string(folder.path().join("cert.pem"))?);
        }
        let data = format!("\"{}\"", "x".repeat(bytes - 2));
        let mut bench = Self {
            port,
            events,
            data,
            subjects: 1000,
            running: None,
            program,
            arguments,
            settings,
            tls,
            folder,
        };
        bench.restart().map(|()| bench)
    }

    /// Kills the broker if it runs, drops its files from the page cache, and starts it.
    pub(super) fn restart(&mut self) -> Result<()> {
        self.running = None;
        for entry in fs::read_dir(self.folder.path().join("data/log-0000")).into_iter().flatten() {
            let file = File::open(entry?.path())?;
            file.sync_all()?;
            fadvise(&file, 0, None, Advice::DontNeed)?;
        }
        self.running = Some(self.program.start_with(
            Setup::default(),
            &self.settings,
            self.arguments,
            self.folder.path(),
        )?);
        Ok(())
    }

    fn cpu_time(&self) -> Result<Duration> {
        self.running.as_ref().context("no broker")?.cpu_time()
    }

    /// The broker's CPU time while `work` runs, in microseconds for each event.
    pub(super) fn measure(&self, work: impl FnOnce() -> Result<()>) -> Result<f64> {
        let before = self.cpu_time()?;
        work()?;
        Ok(self.cpu_time()?.saturating_sub(before).as_secs_f64() * 1e6 / self.events as f64)
    }

    pub(super) fn subject(&self, number: usize) -> String {
        format!("EUR/{}", number % self.subjects)
    }

    pub(super) fn json(&self, number: usize) -> String {
        let (subject, data) = (self.subject(number), &self.data);
        format!(
            r#"{{"specversion":"1.0","id":"{number}","source":"/desk","type":"quote","subject":"{subject}","data":{data}}}"#
        )
    }

    pub(super) fn connect(&self) -> Result<PollingClient> {
        let scheme = if self.tls.ca.is_some() { "https" } else { "http" };
        let options = ConnectOptions::new(&format!("{scheme}://127.0.0.1:{}", self.port));
        Ok(PollingClient::connect(ConnectOptions { tls: self.tls.clone(), ..options })?)
    }

    /// Publishes all events in the native protocol, and waits for their answers.
    pub(super) fn publish(&self) -> Result<()> {
        let (mut client, template) = (self.connect()?, Template::new("/desk", "quote"));
        let mut answered = 0;
        for number in 0..self.events {
            let subject = self.subject(number);
            while let Err(error) =
                client.publish(TOPIC, template.event(Data::json(&self.data)).subject(&subject))
            {
                ensure!(error == Error::Full, error);
                answered += poll_for(&mut client, 1, count_published)?;
            }
        }
        poll_for(&mut client, self.events - answered, count_published).map(drop)
    }

    /// Sends pipelined requests, each of which must succeed.
    pub(super) fn exchange(&self, requests: &[Vec<u8>]) -> Result<()> {
        let mut failure = None;
        let check = |reply: Reply<'_>| {
            failure = failure.take().or((!reply.is_success()).then(|| reply.outcome()))
        };
        let is_whole = Connection::open(self.port)?.exchange(
            &requests.concat(),
            requests.len(),
            Instant::now() + TIMEOUT,
            check,
        )?;
        ensure!(is_whole && failure.is_none(), "a request has failed: {failure:?}");
        Ok(())
    }
}

/// Sends one request, and returns the body of its answer.
pub(super) fn call(
    connection: &mut Connection,
    method: &str,
    target: &str,
    body: &str,
) -> Result<String> {
    connection
        .call(&request("", method, target, body))?
        .map_err(|outcome| anyhow!("{target}: {outcome}"))
}

fn count_published(_: &mut Sender, incoming: Incoming<'_>) -> Result<usize> {
    let Incoming::Published(numbers, result) = incoming else { return Ok(0) };
    Ok(result.map(|()| numbers.count())?)
}

/// Polls until what `count` returns comes to at least `wanted`. Returns the sum.
pub(super) fn poll_for(
    client: &mut PollingClient,
    wanted: usize,
    mut count: impl FnMut(&mut Sender, Incoming<'_>) -> Result<usize>,
) -> Result<usize> {
    let (deadline, mut sum) = (Instant::now() + TIMEOUT, Ok(0));
    while *sum.as_ref().map_err(|error: &anyhow::Error| anyhow!("{error:#}"))? < wanted {
        ensure!(Instant::now() < deadline && client.is_connected(), "the broker does not go on");
        client.wait(TIMEOUT);
        client.poll(|sender, incoming| {
            if let Ok(so_far) = sum {
                sum = count(sender, incoming).map(|more| so_far + more);
            }
        });
    }
    sum
}
