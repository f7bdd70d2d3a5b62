//! The `millrace-load` command.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use millrace_load::{Credentials, Options, Report, Ticker};

/// Puts a broker under load, checks every delivery, and reports what it cost.
///
/// Exits with 1 if the run failed or found a fault, and with 2 if the command line is malformed.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
struct Command {
    #[command(flatten)]
    options: Option<Options>,

    #[command(subcommand)]
    tool: Option<Tool>,

    #[command(flatten)]
    credentials: Credentials,

    /// Print the result as one line of JSON
    #[arg(long, global = true)]
    json: bool,

    /// Also write the result to this file, as JSON
    #[arg(long, short, global = true, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Tool {
    /// Publish made-up prices, for examples/price-board to show
    Ticker(Ticker),
    /// Add up the results of machines that loaded one server at the same time
    Merge {
        /// What each wrote with --output
        #[arg(required = true)]
        files: Vec<PathBuf>,
    },
}

fn main() -> ExitCode {
    execute(Command::parse()).unwrap_or_else(|error| {
        eprintln!("millrace-load: {error:#}");
        ExitCode::FAILURE
    })
}

fn execute(Command { options, tool, credentials, json, output }: Command) -> Result<ExitCode> {
    let report = match tool {
        Some(Tool::Ticker(ticker)) => {
            let ticker = Ticker { credentials, ..ticker };
            writeln!(io::stdout(), "{}", serde_json::to_string(&ticker.run()?)?)?;
            return Ok(ExitCode::SUCCESS);
        }
        Some(Tool::Merge { files }) => {
            Report::merge(files.iter().map(|path| read(path)).collect::<Result<_>>()?)?
        }
        None => {
            let options = options.expect("without a subcommand, clap requires a scenario");
            millrace_load::run(&Options { credentials, ..options })?
        }
    };
    let line = serde_json::to_string(&report)? + "\n";
    write!(io::stdout(), "{}", if json { line.clone() } else { format!("{report}\n") })?;
    if let Some(path) = output {
        fs::write(&path, line).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(if report.faults.any() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn read(path: &Path) -> Result<Report> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_slice(&bytes)
        .with_context(|| format!("{} is no result of millrace-load", path.display()))
}
