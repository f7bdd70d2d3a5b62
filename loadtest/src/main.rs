//! The `millrace-load` command.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use millrace_load::Options;

/// Puts a broker under load, checks every delivery, and reports what it cost.
///
/// Exits with 1 if the run failed or found a fault, and with 2 if the command line is malformed.
#[derive(Parser)]
#[command(version)]
struct Command {
    #[command(flatten)]
    options: Options,

    /// Print the result as one line of JSON
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    execute(&Command::parse()).unwrap_or_else(|error| {
        eprintln!("millrace-load: {error:#}");
        ExitCode::FAILURE
    })
}

fn execute(command: &Command) -> Result<ExitCode> {
    let report = millrace_load::run(&command.options)?;
    let text = if command.json { serde_json::to_string(&report)? } else { report.to_string() };
    writeln!(io::stdout(), "{text}")?;
    Ok(if report.faults.any() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
