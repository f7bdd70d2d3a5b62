//! Formats a report as a table.

use std::fmt::{self, Display, Formatter};

use crate::recorder::{Faults, Stages};
use crate::report::{Figure, Generator, Report, ServerUsage};
use crate::schedule::Pace;
use crate::timeline::Interval;
use crate::timings::Percentiles;
use crate::workload::Workload;

const MIB: f64 = 1024.0 * 1024.0;

impl Display for Report {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let title = format!("{:?} on {:?}", self.scenario, self.peer).to_lowercase();
        writeln!(f, "{title} for {:.2} s\n{}\n", self.seconds, self.workload)?;
        write_counts(f, self)?;
        write_latencies(f, &self.latency_us)?;
        write_timeline(f, &self.timeline)?;
        if let Some(server) = self.server {
            write_server(f, server)?;
        }
        self.figure.iter().try_for_each(|figure| writeln!(f, "result: {figure}"))?;
        self.other_figures.iter().try_for_each(|figure| writeln!(f, "  also: {figure}"))?;
        write!(f, "generator: {}\nfaults: {}", self.generator, self.faults)
    }
}

impl Display for Generator {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "threads {}, the busiest at {:.0}%", self.threads, self.busy * 100.0)?;
        if self.was_the_limit {
            write!(
                f,
                ". IT WAS THE LIMIT: the server may be quicker. Try more --threads, or machines"
            )?;
        }
        Ok(())
    }
}

impl Display for Figure {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let decimals = match self.value.abs() {
            value if value.fract() == 0.0 || value >= 1000.0 => 0,
            10.0.. => 1,
            _ => 2,
        };
        write!(f, "{:.decimals$} {}", self.value, self.unit)
    }
}

impl Display for Workload {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Self { topics, readers, publishers, event_bytes, .. } = self;
        let manner = if self.pipelined { "pipelined" } else { "waiting for each answer" };
        let transport = format!("{:?}", self.transport).to_lowercase();
        let choice = if self.by_subject { ", by subject" } else { "" };
        write!(f, "topics {topics}, readers each {readers} ({transport}{choice}), ")?;
        for (label, count) in [
            ("stalled", self.stalled),
            ("subjects", self.subjects),
            ("bystanders", self.bystanders),
        ] {
            count.iter().try_for_each(|count| write!(f, "{label} {count}, "))?;
        }
        write!(f, "publishers {publishers} ({manner}), {event_bytes}-byte events, ")?;
        match self.pace {
            Pace::Rate(events) => write!(f, "{events} a second"),
            Pace::InFlight(events) => write!(f, "{events} in flight"),
        }
    }
}

impl Display for Faults {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        if !self.any() {
            return write!(f, "none");
        }
        let Self { gaps, repeats, missing, corrupt, refused, unanswered, unsent, first_refusal } =
            self;
        write!(f, "gaps {gaps}, repeats {repeats}, missing {missing}, corrupt {corrupt}, ")?;
        write!(f, "refused {refused}, unanswered {unanswered}, unsent {unsent}")?;
        first_refusal.iter().try_for_each(|reason| write!(f, "\nfirst refusal: {reason}"))
    }
}

fn write_counts(f: &mut Formatter, Report { counts, per_second, .. }: &Report) -> fmt::Result {
    write_heading(f, "events", &["total", "per second"])?;
    for (label, count, rate) in [
        ("accepted", counts.accepted, per_second.map(|rates| rates.accepted)),
        ("delivered", counts.delivered, per_second.map(|rates| rates.delivered)),
        ("acked", counts.acked, per_second.map(|rates| rates.acked)),
    ] {
        if count > 0 {
            write_row(f, label, 0, [count as f64].into_iter().chain(rate))?;
        }
    }
    writeln!(f)
}

fn write_latencies(f: &mut Formatter, latencies: &Stages<Option<Percentiles>>) -> fmt::Result {
    let Stages { send, answer, delivery } = *latencies;
    if send.is_none() {
        return Ok(());
    }
    write_heading(f, "µs from due time", &["p50", "p90", "p99", "p99.9", "max"])?;
    for (label, stage) in [("to send", send), ("to answer", answer), ("to delivery", delivery)] {
        if let Some(Percentiles { p50, p90, p99, p999, max }) = stage {
            write_row(f, label, 1, [p50, p90, p99, p999, max])?;
        }
    }
    writeln!(f)
}

fn write_timeline(f: &mut Formatter, intervals: &[Interval]) -> fmt::Result {
    if intervals.is_empty() {
        return Ok(());
    }
    write_heading(f, "over time", &["accepted/s", "p50 µs", "p99 µs", "anon. MiB"])?;
    for Interval { seconds, accepted_per_second, delivery_us, memory } in intervals {
        let latencies = delivery_us.map_or([f64::NAN; 2], |it| [it.p50, it.p99]);
        let memory = memory.map(|it| it.anonymous_bytes as f64 / MIB);
        let values = [*accepted_per_second].into_iter().chain(latencies).chain(memory);
        write_row(f, &format!("{seconds:.1} s"), 1, values)?;
    }
    writeln!(f)
}

fn write_server(f: &mut Formatter, server: ServerUsage) -> fmt::Result {
    writeln!(f, "server CPU")?;
    for (label, value) in [
        ("ms in all", Some(server.cpu_seconds * 1e3)),
        ("ns per event", server.cpu_ns_per_event),
        ("ns per delivery", server.cpu_ns_per_delivery),
    ] {
        if value.is_some() {
            write_row(f, label, 0, value)?;
        }
    }
    writeln!(f)?;

    write_heading(f, "server memory", &["resident", "anonymous"])?;
    let total = [server.memory.rss_bytes, server.memory.anonymous_bytes];
    write_row(f, "MiB in all", 1, total.map(|bytes| bytes as f64 / MIB))?;
    if let Some(each) = server.per_connection {
        write_row(f, "B per connection", 0, [each.rss_bytes as f64, each.anonymous_bytes as f64])?;
    }
    writeln!(f)
}

fn write_heading(f: &mut Formatter, title: &str, columns: &[&str]) -> fmt::Result {
    write!(f, "{title:<18}")?;
    columns.iter().try_for_each(|column| write!(f, "{column:>12}"))?;
    writeln!(f)
}

fn write_row(
    f: &mut Formatter,
    label: &str,
    decimals: usize,
    values: impl IntoIterator<Item = f64>,
) -> fmt::Result {
    write!(f, "  {label:<16}")?;
    values.into_iter().try_for_each(|value| write!(f, "{value:>12.decimals$}"))?;
    writeln!(f)
}
