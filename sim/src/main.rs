//! Runs many seeds, or shows what happens in one.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use millrace_sim::Coverage;

/// Runs Millrace's core and log under faults. Exits 1 if a seed fails a check.
#[derive(Parser)]
struct Arguments {
    /// The first seed.
    #[arg(default_value_t = 0)]
    seed: u64,
    /// How many seeds to run.
    #[arg(long, default_value_t = 1)]
    count: u64,
    /// Run seeds for this long instead.
    #[arg(long, conflicts_with = "count")]
    seconds: Option<u64>,
    /// Go on after a seed fails.
    #[arg(long)]
    keep_going: bool,
    /// Print the plan, and every fault, request, answer and append.
    #[arg(long)]
    trace: bool,
}

fn main() -> ExitCode {
    let Arguments { seed: first, count, seconds, keep_going, trace } = Arguments::parse();
    if trace {
        let lines = tracing_subscriber::fmt().without_time().with_target(false);
        lines.with_max_level(tracing::Level::DEBUG).init();
    }
    let started = Instant::now();
    let is_wanted = |seed: &u64| match seconds {
        Some(seconds) => started.elapsed() < Duration::from_secs(seconds),
        None => seed - first < count,
    };
    let (mut coverage, mut passed, mut failed) = (Coverage::default(), 0, 0);
    for seed in (first..=u64::MAX).take_while(is_wanted) {
        match millrace_sim::run(seed) {
            Ok(report) => {
                passed += 1;
                coverage.merge(&report.coverage);
            }
            Err(message) => {
                failed += 1;
                println!("{message}");
                if !keep_going {
                    break;
                }
            }
        }
    }
    println!("{coverage}{passed} passed and {failed} failed in {:.1?}", started.elapsed());
    ExitCode::from(u8::from(failed > 0))
}
