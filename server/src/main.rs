//! Millrace: a thread-per-core event broker.
//!
//! `serve` starts the threads. Each `shard` runs a loop that moves bytes between its sockets and its
//! front end, which has the protocols and the core. `routes` gathers the HTTP routes of all crates,
//! `access` and `security` hold the users, keys and certificates, and `policy` the policies of topics.

#![forbid(unsafe_code)]

mod access;
mod audit;
#[cfg(feature = "aws")]
mod aws;
mod backend;
mod client;
mod cluster;
mod configs;
mod doctor;
mod http_client;
mod limits;
mod logging;
mod metrics;
mod monitoring;
mod pages;
mod policy;
mod random;
mod routes;
mod security;
mod serve;
mod settings;
mod shard;
mod state;
mod tls;
mod udp;
mod wal_tool;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{Args, CommandFactory, Parser, Subcommand};

use crate::policy::Plan;
use crate::security::Security;
use crate::serve::Prepared;

/// A thread-per-core event broker. Without a command, it serves.
#[derive(Parser)]
#[command(version, after_long_help = MORE_HELP, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    sources: Sources,
}

#[derive(Subcommand)]
enum Command {
    /// Run the broker
    Serve(Sources),
    /// Check the settings and the files that they name, and print each setting with its value and origin
    Config(Sources),
    /// Check this machine for a broker with these settings, and say what to change
    Doctor(Sources),
    /// Publish an event, or one for each line of standard input
    Pub(client::PubArgs),
    /// Follow a topic's feed
    Sub(client::SubArgs),
    /// Check, show or repair a data directory that no broker is using
    #[command(subcommand)]
    Wal(wal_tool::Command),
    /// Print the completions for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the man pages
    Man {
        /// A directory that exists
        dir: PathBuf,
    },
}

#[derive(Args)]
struct Sources {
    /// A properties file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A setting, which overrides the environment and the file
    #[arg(short = 'D', value_name = "KEY=VALUE")]
    defines: Vec<String>,
}

const MORE_HELP: &str = "\
A setting comes from -D, else from the environment (MILLRACE_WAL_SYNC for millrace.wal.sync), else from the file. \
`millrace config` lists them all.

The broker listens on 127.0.0.1:10105, has its console on 127.0.0.1:10106, and keeps its data in ./data. \
SIGTERM stops it, and SIGHUP reloads the limits, the policy file, the access file and the certificates.

It exits with 2 for a bad command line or setting, and with 1 for any other failure.";

/// The exit code for bad settings, as for a bad command line.
const USAGE: u8 = 2;

fn main() -> ExitCode {
    let cli = Cli::parse();
    millrace_io::merge_freed_memory_at_once();
    tls::install_provider();
    let result = match cli.command.unwrap_or(Command::Serve(cli.sources)) {
        Command::Serve(sources) => with_settings(&sources, serve::run),
        Command::Config(sources) => with_settings(&sources, |Prepared { plan, .. }| {
            plan.loaded.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
            io::stdout().write_all(plan.render().as_bytes())?;
            Ok(ExitCode::SUCCESS)
        }),
        Command::Doctor(sources) => {
            with_settings(&sources, |it| doctor::run(&it.plan).map(|()| ExitCode::SUCCESS))
        }
        Command::Pub(args) => client::publish(args).map(|()| ExitCode::SUCCESS),
        Command::Sub(args) => client::subscribe(args).map(|()| ExitCode::SUCCESS),
        Command::Wal(command) => wal_tool::run(command),
        Command::Completions { shell } => {
            // The generator panics if it cannot write.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "millrace", &mut script);
            io::stdout().write_all(&script).map(|()| ExitCode::SUCCESS).map_err(Into::into)
        }
        Command::Man { dir } => clap_mangen::generate_to(Cli::command(), &dir)
            .map(|()| ExitCode::SUCCESS)
            .with_context(|| format!("cannot write to {}", dir.display())),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn with_settings(
    sources: &Sources,
    run: impl FnOnce(Prepared) -> anyhow::Result<ExitCode>,
) -> anyhow::Result<ExitCode> {
    let text = |(name, value): (OsString, OsString)| {
        Some((name.into_string().ok()?, value.into_string().ok()?))
    };
    let load = || {
        let env = std::env::vars_os().filter_map(text).collect();
        let loaded = settings::load(sources.config.as_deref(), &sources.defines, env)?;
        let mut plan = Plan::of(loaded, policy::machine_bytes())?;
        let loaded = &mut plan.loaded;
        let security = Security::load(&loaded.settings, &loaded.references, &mut loaded.warnings)?;
        loaded.warn_of_unknown_variables();
        let backend = backend::prepare(&loaded.settings, &loaded.kafka_client)?;
        let cluster = cluster::Plan::of(&loaded.settings)?;
        anyhow::Ok(Prepared { plan, security, backend, cluster })
    };
    match load() {
        Ok(prepared) => run(prepared),
        Err(error) => {
            eprintln!("error: {error:#}");
            Ok(ExitCode::from(USAGE))
        }
    }
}
