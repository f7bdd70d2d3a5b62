//! Runs the rounds. Each run has a fresh server, and the order of the servers changes with each round.

use std::time::SystemTime;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use millrace_load::{Options, Report, Timings};

use crate::Arguments;
use crate::cases::{self, Case};
use crate::machine::Machine;
use crate::results::{Results, Run, Server, TargetResult, Trial};
use crate::servers::{Kind, Program, local_socket};

#[derive(Parser)]
struct Load {
    #[command(flatten)]
    options: Options,
}

/// One server in one case.
struct Entry<'a> {
    case: &'a Case,
    program: &'a Program,
    trial: Trial,
    latencies: Timings,
}

pub(crate) fn run(arguments: &Arguments) -> Result<Results> {
    let (machine, date) = (Machine::describe(arguments)?, SystemTime::now());
    // The servers inherit the descriptor limit, and the generator's threads inherit the cores.
    millrace_io::raise_descriptor_limit();
    millrace_io::pin_to_cores(&arguments.load_cores)?;

    let (cases, programs) = (chosen_cases(arguments)?, installed(arguments));
    let mut entries_by_case: Vec<Vec<_>> =
        cases.iter().map(|case| entries(case, &programs, arguments)).collect();
    for round in 1..=arguments.rounds {
        for entries in &mut entries_by_case {
            for turn in 0..entries.len() {
                let index = (turn + usize::from(round)) % entries.len();
                eprint!("round {round} of {}: ", arguments.rounds);
                entries[index].run_round(arguments);
            }
        }
    }

    let trials: Vec<_> = entries_by_case
        .into_iter()
        .flatten()
        .map(|it| it.trial.with_curve(&it.latencies))
        .collect();
    Ok(Results {
        date: humantime::format_rfc3339_seconds(date).to_string(),
        rounds: arguments.rounds,
        machine,
        servers: programs.into_iter().map(Server::from).collect(),
        target_results: cases::TARGETS
            .iter()
            .filter_map(|target| TargetResult::of(target, &trials))
            .collect(),
        trials,
    })
}

fn chosen_cases(arguments: &Arguments) -> Result<Vec<Case>> {
    let (mut cases, wanted) = (cases::all(), &arguments.cases);
    for start in wanted {
        let names: Vec<_> = cases.iter().map(|case| case.name.as_str()).collect();
        ensure!(
            names.iter().any(|name| name.starts_with(start)),
            "no case {start}; there are {}",
            names.join(", ")
        );
    }
    cases.retain(|case| {
        wanted.is_empty() || wanted.iter().any(|start| case.name.starts_with(start))
    });
    Ok(cases)
}

fn installed(arguments: &Arguments) -> Vec<Program> {
    let wanted =
        if arguments.servers.is_empty() { Kind::value_variants() } else { &arguments.servers };
    let find = |kind: &Kind| {
        let found = Program::find(*kind, arguments);
        if found.is_none() {
            eprintln!("SKIPPED {}, which is not installed", kind.name());
        }
        found
    };
    wanted.iter().filter_map(find).collect()
}

fn entries<'a>(case: &'a Case, programs: &'a [Program], arguments: &Arguments) -> Vec<Entry<'a>> {
    let is_staged = ["isolation", "subjects"].iter().any(|it| case.arguments.starts_with(it));
    let threads = if is_staged { 1 } else { arguments.load_cores.len() };
    let entry = |program: &'a Program| {
        let address = match case.setup.is_local {
            true => format!("--url unix:{}", local_socket(arguments).display()),
            false => program.kind.address(arguments, !case.arguments.starts_with("stream")),
        };
        let seconds = arguments.seconds;
        let trial = Trial {
            case: case.name.clone(),
            server: program.kind,
            server_options: program.options(case.setup, arguments),
            load_options: format!(
                "{} {address} --threads {threads} --warm-up 500ms --duration {seconds}s",
                case.arguments_for(program.kind),
            ),
            unit: String::new(),
            runs: Vec::new(),
            latency_curve: Vec::new(),
        };
        Entry { case, program, trial, latencies: Timings::default() }
    };
    programs.iter().filter(|program| case.servers.contains(&program.kind)).map(entry).collect()
}

impl Entry<'_> {
    fn run_round(&mut self, arguments: &Arguments) {
        let run = self.measure(arguments).map_err(|error| format!("{error:#}"));
        let (case, server) = (&self.case.name, self.program.kind.name());
        match &run {
            Ok(run) => eprintln!("{case} on {server}: {:.2} {}", run.figure, self.trial.unit),
            Err(error) => eprintln!("{case} on {server} FAILED: {error}"),
        }
        self.trial.runs.push(run);
    }

    fn measure(&mut self, arguments: &Arguments) -> Result<Run> {
        let Self { case, program, trial, latencies } = self;
        let folder = tempfile::tempdir_in(&arguments.out)?;
        let start = || program.start(case.setup, arguments, folder.path());
        if case.stored_events > 0 {
            let (server, address) = (start()?, program.kind.address(arguments, false));
            load(
                &format!("durable --pipelined --events {} {address}", case.stored_events),
                server.child.id(),
            )?;
        }
        let server = start()?;
        let report = load(&trial.load_options, server.child.id())?;
        latencies.merge_from(&report.latency_ns.delivery);
        trial.unit = report.figure.as_ref().map(|it| it.unit.clone()).unwrap_or_default();
        Run::of(report, server.start_time)
    }
}

fn load(options: &str, pid: u32) -> Result<Report> {
    let Load { options } =
        Load::try_parse_from(["millrace-load"].into_iter().chain(options.split(' ')))?;
    let report = millrace_load::run(&Options { pid: Some(pid), quiet: true, ..options })?;
    ensure!(!report.faults.any(), "{}", report.faults);
    Ok(report)
}
