//! Shows the results: a line for each trial, and tables in Markdown for all.

use std::fmt::{self, Display, Formatter};

use anyhow::{Context, Result};
use itertools::Itertools;

use super::Row;
use super::broker::{LongTurns, TURN_MS_MAX};
use super::bystander::{Latency, PATHS};
use super::trial::Trial;

/// The most that the bystander's 99th percentile should grow by.
const RATIO_MAX: f64 = 2.0;

const BEGIN: &str = "<!-- `benches/compare isolation` writes from here. -->\n";
const END: &str = "<!-- It writes up to here. -->\n";

const BYSTANDER_HEAD: &str = "\
| Case | Size | Quiet p99 | Publish: p50, p99, slowest | Feed | Subscription | p99, in times | Lost or refused |
|---|---|---|---|---|---|---|---|";

const BROKER_HEAD: &str = "\
| Case | Size | Rounds | The heavy client got | Work, s | Longest turn, ms | In the setup | Preempted: shard, bystander, stolen, ms | MiB more | After a restart |
|---|---|---|---|---|---|---|---|---|---|";

pub(super) fn render(rows: &[Row]) -> String {
    let (bystander, broker): (Vec<_>, Vec<_>) = rows.iter().map(lines).unzip();
    format!("{BYSTANDER_HEAD}\n{}\n\n{BROKER_HEAD}\n{}\n", bystander.join("\n"), broker.join("\n"))
}

/// Returns `page` with `tables` in place of those that it has.
pub(super) fn replace_in(page: &str, tables: &str) -> Result<String> {
    let (before, rest) = page.split_once(BEGIN).context("the page has no place for the tables")?;
    let (_, after) = rest.split_once(END).context("the page's place for the tables has no end")?;
    Ok(format!("{before}{BEGIN}\n{tables}\n{END}{after}"))
}

/// A row's line in each table. Latencies are from the round with the median ratio. Turns, memory and
/// harm are the worst of any round.
fn lines(Row { case, size, rounds }: &Row) -> (String, String) {
    let name = format!("| `{case}` | {size}");
    let trials: Vec<&Trial> = match rounds.iter().map(Result::as_ref).try_collect() {
        Ok(trials) => trials,
        Err(error) => {
            let line = format!("{name} | **failed:** {} |", error.lines().join(" "));
            return (line.clone(), line);
        }
    };
    let by = |figure: fn(&Trial) -> f64| {
        trials.iter().copied().sorted_by(|a, b| figure(a).total_cmp(&figure(b))).collect_vec()
    };
    let worst = |figure| by(figure)[trials.len() - 1];
    let (median, slowest) =
        (by(Trial::ratio)[trials.len() / 2], worst(|it| it.heavy.turns.longest_ms));
    let harm = &worst(|it| it.harm.len() as f64).harm;

    let bystander = format!(
        "{name} | {} | {} | {} | {} |",
        time(median.quiet.paths[0].p99_us),
        median.beside.paths.iter().join(" | "),
        marked(format!("{:.1}", median.ratio()), median.ratio() > RATIO_MAX),
        if harm.is_empty() { "nothing".into() } else { marked(harm.join("; "), true) },
    );
    let broker = format!(
        "{name} | {} | {} | {} | {} | {} | {} | {:.0} | {:.0} |",
        trials.len(),
        median.answers(),
        median.work(),
        slowest.heavy.turns,
        worst(|it| it.setup_turns.longest_ms).setup_turns,
        slowest.preemptions(),
        worst(|it| it.heavy.grown_mib).heavy.grown_mib,
        worst(|it| it.restarted_mib).restarted_mib,
    );
    (bystander, broker)
}

impl Trial {
    /// The 99th percentile beside the heavy client over the quiet one, on the path where that is most.
    fn ratio(&self) -> f64 {
        let paths = self.beside.paths.iter().zip(&self.quiet.paths);
        paths.map(|(beside, quiet)| beside.p99_us / quiet.p99_us).fold(0.0, f64::max)
    }

    fn answers(&self) -> String {
        self.outcomes.iter().map(|(outcome, count)| format!("{count} × {outcome}")).join(", ")
    }

    fn work(&self) -> String {
        self.heavy.seconds.map_or("unfinished".into(), |seconds| format!("{seconds:.2}"))
    }

    fn preemptions(&self) -> String {
        let (shard, bystander) =
            (self.beside.shard_preempted_ms, self.beside.bystander_preempted_ms);
        format!("{shard:.1}, {bystander:.1}, {}", self.heavy.stolen_ms)
    }
}

impl Display for Trial {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { quiet, beside, heavy, .. } = self;
        writeln!(f, "{:.1} times the quiet p99, over {} events", self.ratio(), beside.events)?;
        for (path, name) in PATHS.iter().enumerate() {
            writeln!(f, "  {name}: {}; quiet: {}", beside.paths[path], quiet.paths[path])?;
        }
        write!(f, "  longest turn, ms: {}; in the setup: {}", heavy.turns, self.setup_turns)?;
        writeln!(f, "; shard preempted, bystander preempted, stolen: {}", self.preemptions())?;
        write!(f, "  work, s: {}; answers: {}", self.work(), self.answers())?;
        write!(f, "; {:.0} MiB more, {:.0} after a restart", heavy.grown_mib, self.restarted_mib)?;
        self.harm.iter().try_for_each(|harm| write!(f, "\n  HARM: {harm}"))
    }
}

impl Display for Latency {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&[self.p50_us, self.p99_us, self.slowest_us].map(time).join(", "))
    }
}

impl Display for LongTurns {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.too_long {
            0 => write!(f, "≤ {}", self.longest_ms),
            count => write!(f, "**≤ {}** ({count} over {TURN_MS_MAX})", self.longest_ms),
        }
    }
}

fn time(us: f64) -> String {
    match us {
        ..1e3 => format!("{us:.0} µs"),
        ..1e6 => format!("{:.1} ms", us / 1e3),
        ..f64::INFINITY => format!("{:.1} s", us / 1e6),
        _ => "never".into(),
    }
}

fn marked(text: String, is_missed: bool) -> String {
    if is_missed { format!("**{text}**") } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_tables_replace_the_old_ones_in_the_docs() {
        let page = std::fs::read_to_string(super::super::DOCS).unwrap();
        let first = replace_in(&page, "the first tables\n").unwrap();
        assert!(first.contains("the first tables") && first.starts_with("# Benchmarks"));
        assert_eq!(replace_in(&first, "others\n").unwrap(), replace_in(&page, "others\n").unwrap());
    }
}
