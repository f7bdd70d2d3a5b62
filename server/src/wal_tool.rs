//! `millrace wal`: the offline tools for a data directory.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Subcommand;
use millrace_wal::Replayed;
use millrace_wal::repair::{self, Inspected};
use serde_json::Value;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Read every frame, and exit 1 if anything is damaged
    Verify {
        /// The data directory
        dir: PathBuf,
    },
    /// Print every event and record, one JSON object a line
    Inspect {
        /// The data directory
        dir: PathBuf,
        /// Print only the events of this topic
        #[arg(long)]
        topic: Option<String>,
    },
    /// Copy what is whole out of damaged logs, and keep the originals beside them
    Salvage {
        /// The data directory
        dir: PathBuf,
    },
}

pub(crate) fn run(command: Command) -> anyhow::Result<ExitCode> {
    let out = &mut BufWriter::new(io::stdout().lock());
    let code = match command {
        Command::Verify { dir } => verify(&dir, out)?,
        Command::Inspect { dir, topic } => return inspect(&dir, topic.as_deref(), out),
        Command::Salvage { dir } => salvage(&dir, out)?,
    };
    out.flush()?;
    Ok(code)
}

fn verify(dir: &Path, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let repair::VerifyReport { logs, segments, events, notes, corruption } = repair::verify(dir)?;
    notes.iter().try_for_each(|note| writeln!(out, "note: {note}"))?;
    corruption.iter().try_for_each(|corruption| writeln!(out, "damage: {corruption}"))?;
    write!(out, "{logs} logs, {segments} segments, {events} whole events: ")?;
    if corruption.is_empty() {
        writeln!(out, "no damage")?;
        return Ok(ExitCode::SUCCESS);
    }
    writeln!(out, "DAMAGED; `millrace wal salvage` keeps what is whole")?;
    Ok(ExitCode::FAILURE)
}

fn inspect(
    dir: &Path,
    topic_filter: Option<&str>,
    out: &mut impl Write,
) -> anyhow::Result<ExitCode> {
    let mut result = Ok(());
    repair::inspect(dir, |Inspected { file, at, content }| {
        let file = Value::from(file);
        result = match content {
            Replayed::Event(event, _) if topic_filter.is_none_or(|topic| topic == event.topic) => {
                let (topic, offset, time, json) =
                    (Value::from(event.topic), event.offset, event.time_ms, event.json());
                writeln!(
                    out,
                    r#"{{"file":{file},"at":{at},"topic":{topic},"offset":{offset},"timeMs":{time},"event":{json}}}"#
                )
            }
            Replayed::Record(record) if topic_filter.is_none() => {
                writeln!(
                    out,
                    r#"{{"file":{file},"at":{at},"record":{}}}"#,
                    Value::from(format!("{record:?}"))
                )
            }
            _ => Ok(()),
        };
        result.is_ok()
    })?;
    match result.and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error.into()),
        Ok(()) if !repair::verify(dir)?.corruption.is_empty() => {
            eprintln!("warning: damage was passed over; `millrace wal verify` lists it");
        }
        _ => {}
    }
    Ok(ExitCode::SUCCESS)
}

fn salvage(dir: &Path, out: &mut impl Write) -> anyhow::Result<ExitCode> {
    let repair::Salvaged { corruption, events, originals } =
        repair::salvage(dir, crate::random::number()?)?;
    corruption.iter().try_for_each(|corruption| writeln!(out, "damage: {corruption}"))?;
    originals
        .iter()
        .try_for_each(|path| writeln!(out, "the damaged log is kept as {}", path.display()))?;
    match (corruption.len(), originals.len()) {
        (0, _) => writeln!(out, "no damage; nothing was changed")?,
        (_, 0) => writeln!(out, "the manifest and the folders it names are in order again")?,
        (_, logs) => writeln!(
            out,
            "{events} events of {logs} logs were carried over; what lay in the damaged places is lost"
        )?,
    }
    Ok(ExitCode::SUCCESS)
}
