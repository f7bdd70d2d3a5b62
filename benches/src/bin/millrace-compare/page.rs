//! The report, as one HTML file that loads nothing.

use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::charts::Chart;
use crate::machine::Machine;
use crate::results::{Results, Run, Trial, rounded};

const STYLE: &str = "
body { font: 15px/1.45 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem; color: #1c2430 }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem; border-bottom: 1px solid #dde2e8 }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.missed { color: #b3261e; font-weight: 600 }
svg { max-width: 100%; height: auto }
pre { white-space: pre-wrap; font-size: 13px }
small { color: #566 }
";

pub(crate) fn render(results: &Results, charts: &[Chart]) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width";
            title { "Millrace beside its peers" }
            style { (PreEscaped(STYLE)) }
            h1 { "Millrace beside its peers" }
            (method(results))
            h2 { "Targets" }
            (targets(results))
            @for chart in charts { h2 { (chart.title) } (PreEscaped(&chart.svg)) }
            h2 { "All figures" }
            table {
                tr {
                    th { "Case" } th { "Server" }
                    @for title in ["Figure", "CPU, % of a core", "MiB", "p50 µs", "p99 µs", "Start, ms"] { th.number { (title) } }
                }
                @for trial in &results.trials { (row(trial)) }
            }
            h2 { "Servers" }
            @for server in &results.servers {
                h3 { (server.kind.name()) " " small { (server.version) } }
                p { (server.stores) "." }
                @if let Some(settings) = &server.settings { details { summary { "Settings" } pre { (settings) } } }
            }
        }
    };
    page.into_string()
}

fn method(Results { date, rounds, machine, .. }: &Results) -> Markup {
    let Machine { processor, cores, memory, kernel, file_system, server_core, second_core, .. } =
        machine;
    html! {
        p {
            "Measured at " (date) " on " (if machine.is_virtual { "a virtual machine" } else { "a machine" })
            " with " (cores) " cores of " (processor) ", " (memory) " of memory, Linux " (kernel) " and " (file_system)
            ", over loopback. Each server has core " (server_core) " for all its threads, a second shard core " (second_core)
            ", and the generator core " (machine.load_cores.iter().join(", ")) "."
        }
        p {
            "Figures are medians of " (rounds) " interleaved rounds; brackets and whiskers hold the least and the most. "
            "Every run checks that each reader gets each event once and in order. Latency counts from when an event was due. "
            "Memory is what no file backs, without the kernel's socket buffers."
        }
    }
}

fn targets(results: &Results) -> Markup {
    html! {
        table {
            tr { th { "Figure" } th { "Against" } th.number { "Ratio" } th { "Target" } th {} }
            @for result in &results.target_results {
                tr {
                    td { (result.title) }
                    td { (result.against.map_or("", |kind| kind.name())) }
                    td.number { (result.ratio) }
                    td { (result.bound) }
                    td.missed[!result.is_met] { (result.label()) }
                }
            }
        }
    }
}

fn row(trial: &Trial) -> Markup {
    let columns: [fn(&Run) -> Option<f64>; 5] = [
        |run| Some(run.cpu * 100.0),
        |run| Some(run.anonymous_bytes as f64 / f64::from(1 << 20)),
        |run| Some(run.delivery_us?.p50),
        |run| Some(run.delivery_us?.p99),
        |run| Some(run.start_ms),
    ];
    let others = trial.runs.iter().flatten().take(1).flat_map(|run| &run.other_figures);
    let other = |unit: &str| {
        trial.spread(|run| Some(run.other_figures.iter().find(|it| it.unit == unit)?.value))
    };
    html! {
        tr {
            td { details { summary { (trial.case) } pre { (trial.server_options) "\nmillrace-load " (trial.load_options) } } }
            td { (trial.server.name()) br; small { (trial.remarks()) } }
            td.number {
                @if let Some(figure) = trial.figure() { (figure) br; small { (trial.unit) } }
                @for figure in others {
                    @if let Some(spread) = other(&figure.unit) { br; small { (rounded(spread.median)) " " (figure.unit) } }
                }
            }
            @for column in columns { td.number { @if let Some(spread) = trial.spread(column) { (rounded(spread.median)) } } }
        }
    }
}
