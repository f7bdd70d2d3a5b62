//! The `millrace-load` command.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use millrace_load::{Credentials, Options, Ticker};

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
    #[arg(long)]
    json: bool,
}

#[derive(Subcommand)]
enum Tool {
    /// Publish made-up prices, for examples/price-board to show
    Ticker(Ticker),
}

fn main() -> ExitCode {
    execute(Command::parse()).unwrap_or_else(|error| {
        eprintln!("millrace-load: {error:#}");
        ExitCode::FAILURE
    })
}

fn execute(Command { options, tool, credentials, json }: Command) -> Result<ExitCode> {
    if let Some(Tool::Ticker(ticker)) = tool {
        let ticker = Ticker { credentials, ..ticker };
        writeln!(io::stdout(), "{}", serde_json::to_string(&ticker.run()?)?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let options = options.expect("without a subcommand, clap requires a scenario");
    let report = millrace_load::run(&Options { credentials, ..options })?;
    let text = if json { serde_json::to_string(&report)? } else { report.to_string() };
    writeln!(io::stdout(), "{text}")?;
    Ok(if report.faults.any() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
