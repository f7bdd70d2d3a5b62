//! Measures what one heavy client does to a bystander.
//!
//! `cases` says what each heavy client sends, as steps for the `client`. A `trial` runs one case on
//! a fresh `broker` beside the `bystander`, and `table` shows the results.

mod broker;
mod bystander;
mod cases;
mod client;
mod table;
mod trial;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::Serialize;

use self::cases::{CASES, Case};
use self::trial::Trial;
use crate::Arguments;
use crate::machine::Machine;
use crate::servers::{Kind, Program};

const SIZES: [usize; 2] = [1, 10];
const DOCS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/benchmarks.md");

/// A case gets another round only if that would end within this time of its first.
const ROUNDS_TIME: Duration = Duration::from_secs(12);

/// Measures a bystander beside each heavy client, and writes isolation.json.
///
/// A run of all cases at both sizes on the broker beside this program also rewrites the tables in
/// docs/benchmarks.md. Exits with 1 if a bystander lost or was refused anything.
#[derive(clap::Args)]
pub(crate) struct Options {
    /// Only the cases whose names start like one of these
    cases: Vec<String>,

    /// Only this multiple of each case's size [default: 1 and 10]
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..))]
    size: Option<u8>,

    /// One more setting for the broker
    #[arg(short = 'D', value_name = "KEY=VALUE")]
    settings: Vec<String>,

    /// Record the broker with `perf` while the heavy client is at work, into this file
    #[arg(long, value_name = "FILE")]
    perf: Option<PathBuf>,
}

/// The rounds of one case at one size.
#[derive(Serialize)]
struct Row {
    case: &'static str,
    size: usize,
    rounds: Vec<Result<Trial, String>>,
}

pub(crate) fn run(arguments: &Arguments, options: &Options) -> Result<ExitCode> {
    let machine = Machine::describe(arguments)?;
    let program = Program::find(Kind::Millrace, arguments).context("cannot run the broker")?;
    millrace_io::raise_descriptor_limit();
    millrace_io::pin_to_cores(&arguments.load_cores)?;

    let sizes = options.size.map_or(SIZES.to_vec(), |size| vec![size.into()]);
    let rows = (chosen_cases(&options.cases)?.into_iter().cartesian_product(sizes))
        .map(|(case, size)| run_rounds(case, size, &program, arguments, options))
        .collect_vec();

    let json = serde_json::json!({ "machine": machine, "rows": rows });
    fs::write(arguments.out.join("isolation.json"), serde_json::to_vec(&json)?)?;
    let tables = table::render(&rows);
    println!("{tables}");
    let is_standard = arguments.millrace.is_none() && options.settings.is_empty();
    if is_standard && options.perf.is_none() && rows.len() == CASES.len() * SIZES.len() {
        fs::write(DOCS, table::replace_in(&fs::read_to_string(DOCS)?, &tables)?)?;
    }
    let mut rounds = rows.iter().flat_map(|row| &row.rounds);
    let is_harmless = rounds.all(|round| round.as_ref().is_ok_and(|it| it.harm.is_empty()));
    Ok(if is_harmless { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn chosen_cases(starts: &[String]) -> Result<Vec<&'static Case>> {
    for start in starts {
        ensure!(
            CASES.iter().any(|case| case.name.starts_with(start)),
            "no case {start}; there are {}",
            CASES.iter().map(|case| case.name).join(", ")
        );
    }
    let is_chosen = |name: &str| starts.is_empty() || starts.iter().any(|it| name.starts_with(it));
    Ok(CASES.iter().filter(|case| is_chosen(case.name)).collect())
}

fn run_rounds(
    case: &Case,
    size: usize,
    program: &Program,
    arguments: &Arguments,
    options: &Options,
) -> Row {
    let (script, began) = ((case.script)(size), Instant::now());
    let mut row = Row { case: case.name, size, rounds: Vec::new() };
    for round in 1..=u32::from(arguments.rounds) {
        let trial =
            trial::run(&script, program, arguments, options).map_err(|it| format!("{it:#}"));
        match &trial {
            Ok(trial) => eprintln!("{} ×{size}: {trial}", case.name),
            Err(error) => eprintln!("{} ×{size} FAILED: {error}", case.name),
        }
        row.rounds.push(trial);
        if began.elapsed() / round * (round + 1) > ROUNDS_TIME {
            break;
        }
    }
    row
}
