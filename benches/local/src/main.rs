//! Times each way from a publisher to a reader on the same machine. `benches/local/run` builds and runs it.
//!
//! One thread on core 1 publishes and reads. Whatever lies between spins on core 0.

mod broker;
mod iceoryx;
mod measure;
mod relay;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use self::measure::{Figures, measure, pin_to};

const CLIENT_CORE: usize = 1;
const SERVER_CORE: usize = 0;

#[derive(Parser)]
struct Arguments {
    /// Only the rows whose names contain this
    #[arg(default_value = "")]
    only: String,
    /// The broker's binary
    #[arg(long)]
    millrace: PathBuf,
    /// Java's class path for AeronRace. Without it, Aeron is skipped
    #[arg(long)]
    aeron: Option<String>,
    /// A folder on a disk, for the logs
    #[arg(long)]
    folder: PathBuf,
    #[arg(short, long, default_value_t = 5)]
    rounds: usize,
}

type Run = fn(&Arguments) -> Result<Figures>;

/// Each row's name, what lies between the publisher and the reader, and how to time it.
const ROWS: [(&str, &str, Run); 9] = [
    ("a bare relay", "a thread that copies to a log in memory", |_| measure(relay::start()?)),
    ("Millrace, in memory", "the broker and its log", |it| {
        measure(broker::with_shared_memory(it, "-Deventmesh.storage.type=memory")?)
    }),
    ("Millrace, on disk", "the same, synced each second", |it| {
        measure(broker::with_shared_memory(it, "-Dmillrace.wal.sync=1s")?)
    }),
    ("Millrace, to a multicast line", "the same, and then UDP", |it| {
        measure(broker::with_line(it)?)
    }),
    ("iceoryx2", "nothing: no broker, log or other core", |_| measure(iceoryx::start(false)?)),
    ("iceoryx2, relayed", "a thread that copies; no log", |_| measure(iceoryx::start(true)?)),
    ("Aeron IPC", "nothing: no broker, log or other core", |it| aeron(it, "direct")),
    ("Aeron IPC, relayed", "a thread that copies; no log", |it| aeron(it, "relayed")),
    ("Aeron IPC, from its Archive", "a log on disk, never synced", |it| aeron(it, "archived")),
];

fn aeron(arguments: &Arguments, mode: &str) -> Result<Figures> {
    let (class_path, folder) =
        (arguments.aeron.as_ref().context("no --aeron")?, tempfile::tempdir_in(&arguments.folder)?);
    let output = Command::new("taskset")
        .args(["-c", &SERVER_CORE.to_string(), "java", "-cp", class_path])
        .args(["--add-opens", "java.base/jdk.internal.misc=ALL-UNNAMED"])
        .args(["--add-opens", "java.base/java.util.zip=ALL-UNNAMED"])
        .args(["-Dagrona.disable.bounds.checks=true", "millrace.AeronRace", mode])
        .arg(CLIENT_CORE.to_string())
        .arg(folder.path())
        .output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let numbers = str::from_utf8(&output.stdout)?.split_whitespace().map(str::parse);
    let numbers = numbers.collect::<Result<Vec<f64>, _>>()?;
    let [median_ns, p99_ns, per_second] = numbers[..].try_into()?;
    Ok(Figures { median_ns, p99_ns, per_second })
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    pin_to(CLIENT_CORE)?;
    if arguments.aeron.is_none() {
        eprintln!("SKIPPED Aeron, which needs Java and Maven");
    }
    let can_run = |name: &str| arguments.aeron.is_some() || !name.starts_with("Aeron");
    let rows = ROWS.iter().filter(|(name, ..)| name.contains(&arguments.only) && can_run(name));
    let mut rows = Vec::from_iter(rows.map(|row| (row, Vec::new())));
    for round in 1..=arguments.rounds {
        for ((name, _, run), all) in &mut rows {
            let figures = run(&arguments).context(*name)?;
            eprintln!("round {round}: {name}: {figures:.0?}");
            all.push(figures);
        }
    }
    println!(
        "| Path | Between publisher and reader | Median, ns | 99th percentile | Million a second |"
    );
    println!("|---|---|---|---|---|");
    for ((name, between, _), mut all) in rows {
        let mut median = |of: fn(&Figures) -> f64| {
            all.sort_by(|a, b| of(a).total_cmp(&of(b)));
            of(&all[all.len() / 2])
        };
        let [latency, p99, rate] =
            [median(|it| it.median_ns), median(|it| it.p99_ns), median(|it| it.per_second) / 1e6];
        println!("| {name} | {between} | {latency:.0} | {p99:.0} | {rate:.1} |");
    }
    Ok(())
}
