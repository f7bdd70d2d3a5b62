//! Measures merging against a plain publish, and deltas and compression beside Centrifugo.
//!
//! Every quote has 30 fields, of which 3 change. A publisher sends a burst, and waits until each reader
//! has had it. So no server is overloaded, and all that counts is its CPU time and the bytes that it sends.

mod reader;

use std::fmt::Write;
use std::fs;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use millrace_client::{Data, Error, Incoming, PollingClient, Template};

use self::reader::{Reader, Way, WebSocket};
use crate::Arguments;
use crate::results::{Spread, rounded};
use crate::servers::{Kind, Program, Running, Setup};

const FIELDS: usize = 30;
const CHANGED: usize = 3;
const READERS: usize = 1000;
const BURSTS: usize = 150;
const PATCHES: usize = 1_000_000;

/// Measures merging, deltas and compression, and writes market-data.md.
#[derive(clap::Args)]
pub(crate) struct Options {}

/// Prices that take a random walk, with five places.
struct Quote([u32; FIELDS], fastrand::Rng);

impl Quote {
    fn new() -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        Self(std::array::from_fn(|_| rng.u32(10_000..90_000)), rng)
    }

    /// Changes some fields, and returns the patch of that.
    fn change(&mut self) -> String {
        let changed = self.1.choose_multiple(0..FIELDS, CHANGED);
        changed.iter().for_each(|field| self.0[*field] += self.1.u32(1..20));
        self.json(changed.into_iter())
    }

    fn whole(&self) -> String {
        self.json(0..FIELDS)
    }

    fn json(&self, fields: impl Iterator<Item = usize>) -> String {
        format!(
            "{{{}}}",
            fields.map(|field| format!(r#""field{field}":1.{}"#, self.0[field])).join(",")
        )
    }
}

struct Server {
    running: Running,
    _folder: tempfile::TempDir,
}

impl Server {
    fn start(program: &Program, arguments: &Arguments) -> Result<Self> {
        let folder = tempfile::tempdir_in(&arguments.out)?;
        fs::write(
            folder.path().join("policy.toml"),
            "[[topic]]\nmatch = 'merged'\nsnapshot = 'merge'",
        )?;
        let setup = Setup {
            more: " -Dmillrace.ws.compression=true -Dmillrace.policy.file=policy.toml",
            ..Setup::default()
        };
        Ok(Self { running: program.start(setup, arguments, folder.path())?, _folder: folder })
    }

    /// The CPU time while `work` runs, in nanoseconds.
    fn measure(&self, work: impl FnOnce() -> Result<()>) -> Result<f64> {
        let before = self.running.cpu_time()?;
        work()?;
        Ok(self.running.cpu_time()?.saturating_sub(before).as_nanos() as f64)
    }
}

/// The CPU time for each patch, in the native protocol, when each subject has a whole quote already.
fn publish(program: &Program, arguments: &Arguments, topic: &str, subjects: usize) -> Result<f64> {
    let server = Server::start(program, arguments)?;
    let mut client =
        PollingClient::connect(format!("http://127.0.0.1:{}", arguments.port).as_str())?;
    let (mut quote, template) = (Quote::new(), Template::new("/desk", "quote"));
    let names = (0..subjects).map(|number| format!("EUR/{number}")).collect_vec();
    let mut send = |data: &[String], count| {
        let (mut events, mut failure) =
            (names.iter().cycle().zip(data.iter().cycle()).take(count).peekable(), None);
        while events.peek().is_some() || !client.unanswered().is_empty() {
            while let Some((subject, data)) = events.peek() {
                match client.publish(topic, template.event(Data::json(data)).subject(subject)) {
                    Err(Error::Full) => break,
                    result => _ = (result?, events.next()),
                }
            }
            client.wait(reader::TIMEOUT);
            client.poll(|_, incoming| {
                if let Incoming::Published(_, Err(error)) | Incoming::Disconnected(error) = incoming
                {
                    failure = Some(error);
                }
            });
            failure.take().map_or(Ok(()), Err)?;
        }
        Ok(())
    };
    send(&[quote.whole()], subjects)?;
    let patches = (0..9973).map(|_| quote.change()).collect_vec();
    Ok(server.measure(|| send(&patches, PATCHES))? / PATCHES as f64)
}

/// The CPU time and the bytes for each delivery.
fn fan_out(program: &Program, arguments: &Arguments, way: Way, burst: usize) -> Result<[f64; 2]> {
    let (server, port, mut quote) =
        (Server::start(program, arguments)?, arguments.port, Quote::new());
    let mut readers: Vec<_> =
        (0..READERS).map(|_| Reader::open(program.kind, way, port)).try_collect()?;
    let (mut publisher, mut number) = (WebSocket::open(program.kind, false, port)?, 2);
    let mut send = |count| {
        let mut command = || {
            let (data, topic) = ((quote.change(), quote.whole()).1, way.topic(program.kind));
            number += 1;
            match program.kind {
                Kind::Centrifugo => {
                    format!(r#"{{"id":{number},"publish":{{"channel":"{topic}","data":{data}}}}}"#)
                }
                _ => format!(
                    r#"{{"op":"publish","topic":"{topic}","event":{{"specversion":"1.0","id":"{number}","source":"/desk","type":"quote","subject":"EUR/USD","data":{data}}}}}"#
                ),
            }
        };
        publisher.send((0..count).map(|_| command()))?;
        readers.iter_mut().map(|reader| reader.read(count)).sum::<Result<usize>>()
    };
    // The first event is whole for every reader.
    send(1)?;
    let mut bytes = 0;
    let nanos =
        server.measure(|| (0..BURSTS).try_for_each(|_| send(burst).map(|more| bytes += more)))?;
    ensure!(bytes > 0, "nothing has come");
    Ok([nanos, bytes as f64].map(|sum| sum / (READERS * BURSTS * burst) as f64))
}

/// The median of each figure. A round measures all that is compared, so drift treats them alike.
fn medians(arguments: &Arguments, round: impl Fn() -> Result<Vec<f64>>) -> Result<Vec<f64>> {
    let rounds: Vec<_> = (0..arguments.rounds).map(|_| round()).try_collect()?;
    let median =
        |index| Spread::of(rounds.iter().map(|round: &Vec<f64>| round[index])).map(|it| it.median);
    Ok((0..rounds[0].len()).filter_map(median).collect())
}

pub(crate) fn run(arguments: &Arguments, _: &Options) -> Result<ExitCode> {
    let millrace = Program::find(Kind::Millrace, arguments).context("cannot run the broker")?;
    let peer = Program::find(Kind::Centrifugo, arguments)
        .context("Centrifugo is missing; run benches/peers/install")?;
    millrace_io::pin_to_cores(&arguments.load_cores)?;
    let mut page = String::new();
    let mut add = |line: String| (println!("{line}"), writeln!(page, "{line}")).1;
    let row = |title: String, figures: &[f64]| {
        format!("| {title} | {} |", figures.iter().map(|it| rounded(*it)).join(" | "))
    };

    add("| Subjects | Plain, ns | Merged, ns | Ratio |\n|---|---|---|---|".into())?;
    for subjects in [1000, 100_000] {
        let round = || {
            let [plain, merged] = [
                publish(&millrace, arguments, "plain", subjects)?,
                publish(&millrace, arguments, "merged", subjects)?,
            ];
            Ok(vec![plain, merged, merged / plain])
        };
        add(row(subjects.to_string(), &medians(arguments, round)?))?;
    }
    add("\n| Readers get | Burst | Millrace, ns | Bytes | Centrifugo, ns | Bytes | Ratio of CPU |\n|---|---|---|---|---|---|---|".into())?;
    for (way, burst) in Way::ALL.into_iter().cartesian_product([1, 20]) {
        let round = || {
            let [own, other] = [
                fan_out(&millrace, arguments, way, burst)?,
                fan_out(&peer, arguments, way, burst)?,
            ];
            Ok([&own[..], &other, &[own[0] / other[0]]].concat())
        };
        add(row(format!("{} | {burst}", way.title()), &medians(arguments, round)?))?;
    }
    fs::write(arguments.out.join("market-data.md"), page)?;
    Ok(ExitCode::SUCCESS)
}
