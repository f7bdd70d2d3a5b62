//! Starts the threads of a run, and merges their reports.

use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};

use crate::barrier::Barrier;
use crate::clock::Clock;
use crate::connection_set::ConnectionSet;
use crate::options::{Options, Peer};
use crate::plan::Plan;
use crate::process::{self, Server};
use crate::recorder::Recorder;
use crate::report::Report;
use crate::runner::Runner;
use crate::{jetstream, scenario};

/// Runs a scenario, after raising the process's descriptor limit.
///
/// # Errors
///
/// If the options make no sense, or a connection cannot be made or kept. Lost, repeated and
/// refused events are no error: they are in [`Report::faults`].
pub fn run(options: &Options) -> Result<Report> {
    let plan = Plan::new(options)?;
    process::raise_descriptor_limit(plan.workload.connections() + 2 * plan.threads as u64)?;
    if plan.peer != Peer::Jetstream {
        return run_threads(&plan, options);
    }
    let report = jetstream::create_streams(&plan).and_then(|()| run_threads(&plan, options));
    let deleted = report.is_ok().then(|| jetstream::delete_streams(&plan));
    deleted.transpose().and(report)
}

fn run_threads(plan: &Plan, options: &Options) -> Result<Report> {
    let (barrier, polls) = Barrier::new(plan.threads)?;
    let (tracker, clock) = (Arc::new(plan.tracker()), Clock::start());
    let work = |thread, poll| {
        let recorder = Recorder::new(thread, plan.template()?, Arc::clone(&tracker));
        // Only the first thread prints progress and samples the server.
        let server = options.pid.filter(|_| thread == 0).map(Server::find).transpose()?;
        let connections = ConnectionSet::new(plan, &barrier, thread, poll, clock, recorder);
        let quiet = options.quiet || thread > 0;
        report(Runner::new(plan, &barrier, thread, clock, connections, server, quiet))
    };
    // The first error is the cause of the others.
    let work = |thread, poll| match work(thread, poll) {
        Err(_) if !barrier.abort() => None,
        outcome => Some(outcome),
    };
    let reports: Result<Vec<_>> = thread::scope(|scope| {
        let spawn = |(thread, poll)| scope.spawn(move || work(thread, poll));
        let threads: Vec<_> = polls.into_iter().enumerate().map(spawn).collect();
        threads.into_iter().filter_map(|it| it.join().expect("a thread panicked")).collect()
    });
    reports?.into_iter().reduce(Report::merge_from).context("no thread ran")
}

/// Runs the scenario on one thread.
fn report(mut runner: Runner) -> Result<Report> {
    let measured = scenario::measure(&mut runner);
    // Unsubscribe even after a failure, or the subscriptions would stay for days. The failure's
    // error takes precedence.
    let left = runner.connections.leave();
    let report = Report::new(runner.plan, measured?, runner.connections.recorder.faults());
    // If the server has stopped answering, the faults say more than the failed unsubscribe.
    if report.faults.any() { Ok(report) } else { left.map(|()| report) }
}
