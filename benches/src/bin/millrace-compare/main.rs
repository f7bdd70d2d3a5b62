//! Measures Millrace beside its peers, and writes the report.
//!
//! `cases` defines what is run and the targets, `servers` starts each server, and `rounds` runs the
//! measurements. `results` is the JSON, from which `page` and `charts` make the HTML.
//! `isolation`, `market_data` and `wide` are scenarios with a method and a report of their own.

#![forbid(unsafe_code)]

mod cases;
mod charts;
mod http;
mod isolation;
mod machine;
mod market_data;
mod page;
mod results;
mod rounds;
mod servers;
mod wide;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};

use crate::results::Results;

/// Measures Millrace beside each peer that is installed, and writes report.html and report.json.
///
/// Exits with 1 if Millrace lost or refused an event. A missed target is a result, and no error.
#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    scenario: Option<Scenario>,

    /// Only the cases whose names start like one of these
    cases: Vec<String>,

    /// The servers take turns, so that a machine whose speed drifts treats all alike
    #[arg(long, short, global = true, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,

    /// How long each run is measured
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..))]
    seconds: u16,

    /// Only these servers
    #[arg(long, value_enum, value_delimiter = ',')]
    servers: Vec<servers::Kind>,

    /// Where each server runs, with all its threads
    #[arg(long, global = true, default_value_t = 0)]
    server_core: usize,

    /// Where a second shard runs [default: the generator's first core]
    #[arg(long)]
    second_core: Option<usize>,

    /// Where the generator runs, with a thread for each
    #[arg(long, global = true, value_delimiter = ',', default_value = "1")]
    load_cores: Vec<usize>,

    /// The servers use this port and the next two, on loopback
    #[arg(long, global = true, default_value_t = 18105, value_parser = clap::value_parser!(u16).range(1..65534))]
    port: u16,

    /// The broker [default: the one beside this program]
    #[arg(long, global = true, value_name = "FILE")]
    millrace: Option<PathBuf>,

    /// Where the report goes. The servers keep their data there too, so it must be on a real disk
    #[arg(long, global = true, value_name = "DIR", default_value = "target/compare")]
    out: PathBuf,

    /// Run nothing, and make the page again from the report.json in --out
    #[arg(long)]
    render: bool,
}

#[derive(Subcommand)]
enum Scenario {
    Isolation(isolation::Options),
    MarketData(market_data::Options),
    Wide(wide::Options),
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::parse();
    let (out, json) = (&arguments.out, arguments.out.join("report.json"));
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    match &arguments.scenario {
        Some(Scenario::Isolation(options)) => return isolation::run(&arguments, options),
        Some(Scenario::MarketData(options)) => return market_data::run(&arguments, options),
        Some(Scenario::Wide(options)) => return wide::run(&arguments, options),
        None => {}
    }
    if !arguments.render {
        fs::write(&json, serde_json::to_vec(&rounds::run(&arguments)?)?)?;
    }
    let bytes = fs::read(&json).with_context(|| format!("cannot read {}", json.display()))?;
    let results: Results = serde_json::from_slice(&bytes)?;
    let charts = charts::all(&results)?;
    for chart in &charts {
        fs::write(out.join(format!("{}.svg", chart.name)), &chart.svg)?;
    }
    fs::write(out.join("report.html"), page::render(&results, &charts))?;
    println!("{results}\nThe report is {}", out.join("report.html").display());
    Ok(if results.has_millrace_failure() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
