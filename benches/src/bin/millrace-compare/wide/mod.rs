//! Times each feature through each interface, with small, usual and large events.
//!
//! `ways_in` and `ways_out` have the cases, and each runs on a fresh `bench`.

mod bench;
mod grpc;
mod ways_in;
mod ways_out;

use std::fmt::Write;
use std::fs;
use std::process::ExitCode;

use anyhow::{Context, Result};

use self::bench::Bench;
use crate::Arguments;
use crate::results::{Spread, rounded};
use crate::servers::{Kind, Program};

/// The sizes of an event's data, and how many events a case takes of each.
const SIZES: [(usize, usize); 3] = [(40, 100_000), (256, 100_000), (64 << 10, 1000)];

/// Times each feature through each interface, and writes wide.md.
#[derive(clap::Args)]
pub(crate) struct Options {
    /// Only the cases whose titles hold one of these
    cases: Vec<String>,
}

/// Returns the broker's CPU time for each event, in microseconds.
type Case = fn(&mut Bench<'_>) -> Result<f64>;

pub(crate) fn run(arguments: &Arguments, options: &Options) -> Result<ExitCode> {
    let program = Program::find(Kind::Millrace, arguments).context("cannot run the broker")?;
    millrace_io::pin_to_cores(&arguments.load_cores)?;
    let mut table = "| Case | 40 bytes | 256 bytes | 64 KiB |\n|---|---|---|---|\n".to_owned();
    let is_chosen =
        |title: &str| options.cases.is_empty() || options.cases.iter().any(|it| title.contains(it));
    for (title, case) in ways_in::CASES.iter().chain(ways_out::CASES).filter(|it| is_chosen(it.0)) {
        let mut row = format!("| {title} |");
        for (bytes, events) in SIZES {
            let round = |_| {
                case(&mut Bench::start(&program, arguments, bytes, events, title.contains("TLS"))?)
            };
            let figures: Result<Vec<_>> = (0..arguments.rounds).map(round).collect();
            let figures = figures.with_context(|| format!("{title}, with {bytes} bytes"))?;
            let spread = Spread::of(figures.into_iter()).expect("there is at least one round");
            write!(row, " {} |", rounded(spread.median))?;
        }
        println!("{row}");
        writeln!(table, "{row}")?;
    }
    fs::write(arguments.out.join("wide.md"), table)?;
    Ok(ExitCode::SUCCESS)
}
