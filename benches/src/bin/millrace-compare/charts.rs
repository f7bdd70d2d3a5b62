//! The charts, as SVG. A server has the same colour in all of them.

use anyhow::Result;
use itertools::Itertools;
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::results::{NINES, Results, Run, Spread, Trial, rounded};
use crate::servers::Kind;

const WIDTH: u32 = 720;
const FONT: (&str, u32) = ("sans-serif", 16);

pub(crate) struct Chart {
    pub name: &'static str,
    pub title: &'static str,
    pub svg: String,
}

struct Line {
    label: String,
    style: ShapeStyle,
    points: Vec<(f64, f64)>,
}

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// Draws the charts for which there are results.
pub(crate) fn all(results: &Results) -> Result<Vec<Chart>> {
    let of_case = |case: &str| {
        results.trials.iter().filter(|it| it.case == case && it.figure().is_some()).collect_vec()
    };
    let panels = |cases: &[&str]| {
        cases.iter().map(|case| of_case(case)).filter(|it| !it.is_empty()).collect_vec()
    };
    let by_percentile = |trial: &Trial| Line {
        label: format!(
            "{}{}",
            trial.server.name(),
            if trial.case == "latency" { "" } else { ", spinning" }
        ),
        style: colour(trial.server).stroke_width(if trial.case == "latency" { 2 } else { 1 }),
        points: trial
            .latency_curve
            .iter()
            .map(|(quantile, us)| (-(1.0 - quantile).log10(), *us))
            .collect(),
    };
    let percentiles =
        panels(&["latency", "latency-spin"]).concat().into_iter().map(by_percentile).collect_vec();
    let percentile = |nines: &f64| format!("{:.2}", 100.0 - 100.0 * 0.1_f64.powf(*nines));
    let rate = |doublings: &f64| format!("{:.0}", 5000.0 * doublings.exp2());

    let charts = [
        ("cpu", "CPU per delivery: less is better", bars(&panels(&["burst", "tick", "topics"]))?),
        (
            "percentiles",
            "Latency by percentile, one to one at 10,000 events a second",
            lines(&percentiles, "percentile", &percentile)?,
        ),
        (
            "load",
            "Median latency against offered load, over 1,000 topics",
            lines(&by_load(results, |run| Some(run.delivery_us?.p50)), "events a second", &rate)?,
        ),
        (
            "load-p99",
            "The 99th percentile against offered load",
            lines(&by_load(results, |run| Some(run.delivery_us?.p99)), "events a second", &rate)?,
        ),
        ("memory", "Memory: less is better", bars(&panels(&["idle"]))?),
        (
            "rates",
            "Stored events: more is better",
            bars(&panels(&["durable", "stream", "queue-native"]))?,
        ),
    ];
    Ok(charts
        .into_iter()
        .filter_map(|(name, title, svg)| Some(Chart { name, title, svg: svg? }))
        .collect())
}

/// The axis counts doublings from 5,000 events a second.
fn by_load(results: &Results, latency: fn(&Run) -> Option<f64>) -> Vec<Line> {
    let point = |trial: &Trial| {
        let rate: f64 = trial.case.strip_prefix("load-")?.parse().ok()?;
        Some(((rate / 5000.0).log2(), trial.spread(latency)?.median))
    };
    let line = |kind: Kind| Line {
        label: kind.name().to_owned(),
        style: colour(kind).stroke_width(2),
        points: results
            .trials
            .iter()
            .filter(|trial| trial.server == kind)
            .filter_map(point)
            .collect(),
    };
    results.servers.iter().map(|it| line(it.kind)).filter(|line| !line.points.is_empty()).collect()
}

/// The Okabe-Ito palette, which colour-blind readers can tell apart.
fn colour(kind: Kind) -> RGBColor {
    match kind {
        Kind::Millrace => RGBColor(0, 114, 178),
        Kind::Bun => RGBColor(230, 159, 0),
        Kind::Nats | Kind::Jetstream => RGBColor(0, 158, 115),
        Kind::Nchan => RGBColor(204, 121, 167),
        Kind::Valkey => RGBColor(213, 94, 0),
        Kind::Centrifugo => RGBColor(120, 94, 240),
        Kind::Monoio => RGBColor(86, 180, 233),
        Kind::Glommio => RGBColor(140, 140, 140),
    }
}

fn draw(height: u32, content: impl FnOnce(&Area) -> Result<()>) -> Result<Option<String>> {
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        area.fill(&WHITE)?;
        content(&area)?;
        area.present()?;
    }
    Ok(Some(svg))
}

/// Draws a line chart. The x axis runs from 0 to 4, in nines or in doublings of the load.
fn lines(
    lines: &[Line],
    x_title: &str,
    x_label: &dyn Fn(&f64) -> String,
) -> Result<Option<String>> {
    let values = lines.iter().flat_map(|line| &line.points).map(|(_, y)| *y);
    let Some((least, most)) = values.minmax().into_option() else { return Ok(None) };
    draw(400, |area| {
        let decades = 10_f64.powf(least.log10().floor())..10_f64.powf(most.log10().ceil());
        let mut chart = ChartBuilder::on(area)
            .margin(12)
            .margin_right(30)
            .x_label_area_size(44)
            .y_label_area_size(76)
            .build_cartesian_2d(0.0..f64::from(NINES), decades.log_scale())?;
        chart
            .configure_mesh()
            .label_style(FONT)
            .max_light_lines(0)
            .x_labels(NINES as usize + 1)
            .x_label_formatter(x_label)
            .y_label_formatter(&|us| format!("{us:.0}"))
            .x_desc(x_title)
            .y_desc("µs")
            .draw()?;
        for Line { label, style, points } in lines {
            let key = |(x, y)| PathElement::new([(x, y), (x + 20, y)], *style);
            chart
                .draw_series(LineSeries::new(points.iter().copied(), *style))?
                .label(label)
                .legend(key);
        }
        let mut legend = chart.configure_series_labels();
        Ok(legend
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(FONT)
            .background_style(WHITE)
            .draw()?)
    })
}

/// A panel for each case. A bar is the median, and its whisker spans the rounds.
fn bars(panels: &[Vec<&Trial>]) -> Result<Option<String>> {
    const ROW: i32 = 22;
    const LEFT: i32 = 90;
    const LENGTH: f64 = 540.0;

    let rows: usize = panels.iter().map(|trials| trials.len() + 2).sum();
    if rows == 0 {
        return Ok(None);
    }
    draw(rows as u32 * ROW as u32, |area| {
        let mut top = ROW / 2;
        for trials in panels {
            let bars = trials.iter().filter_map(|it| Some((it.server, it.figure()?))).collect_vec();
            let longest =
                bars.iter().map(|(_, figure)| figure.most).fold(f64::MIN_POSITIVE, f64::max);
            let x = |value: f64| LEFT + (value.max(0.0) / longest * LENGTH) as i32;
            area.draw(&Text::new(
                format!("{}: {}", trials[0].case, trials[0].unit),
                (LEFT, top),
                FONT,
            ))?;
            for (kind, Spread { median, least, most }) in bars {
                top += ROW;
                area.draw(&Text::new(kind.name(), (8, top + 2), FONT))?;
                area.draw(&Rectangle::new(
                    [(LEFT, top), (x(median), top + 16)],
                    colour(kind).filled(),
                ))?;
                area.draw(&PathElement::new([(x(least), top + 8), (x(most), top + 8)], BLACK))?;
                area.draw(&Text::new(rounded(median), (x(most) + 8, top + 2), FONT))?;
            }
            top += 2 * ROW;
        }
        Ok(())
    })
}
