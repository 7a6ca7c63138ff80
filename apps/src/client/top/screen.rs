//! The lines of `top`, for a terminal of any width.

use std::collections::HashMap;

use pollmode::Error;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use super::rates::{Rates, Row};
use crate::client::stats;
use crate::text::format::{list, percent, short};
use crate::text::table::Table;

/// The narrowest sparkline that is worth drawing.
const SHORTEST_HISTORY: usize = 8;
const BAR: usize = 10;

pub fn lines(
    name: &str,
    rates: &Rates,
    last_error: Option<&Error>,
    width: usize,
) -> Vec<Line<'static>> {
    let mut lines = vec![Line::from(vec![
        stats::title(name, &rates.now).bold(),
        "  (q quits, arrows scroll)".dim(),
    ])];
    let alerts = last_error.map(Error::to_string).into_iter().chain(stats::alerts(&rates.now));
    lines.extend(alerts.map(|alert| Line::from(alert.red().bold())));

    let mut pools = stats::pools(&rates.now);
    pools.fit(width, &["PORTS", "MiB", "PAGES"]);
    let plain = [
        stats::members(&rates.now),
        drops(rates, width),
        stats::matches(&rates.now),
        stats::outputs(&rates.now),
        stats::recordings(&rates.now),
        workers(rates, width),
        pools,
    ]
    .map(|table| table.lines().into_iter().map(Line::from).collect());
    for mut section in [ports(rates, width)]
        .into_iter()
        .chain(plain)
        .filter(|section: &Vec<_>| !section.is_empty())
    {
        let rest = " ".repeat(width.saturating_sub(section[0].width()));
        section[0] = Line::from((section[0].to_string() + &rest).reversed());
        lines.push(Line::default());
        lines.extend(section);
    }
    lines
}

fn ports(rates: &Rates, width: usize) -> Vec<Line<'static>> {
    let mut table = Table::new(&[
        "PORT", "LINK", ">RX p/s", ">RX b/s", ">RSS", ">TX p/s", ">TX b/s", ">DROP/s",
    ]);
    let mut rows: Vec<Row> = Vec::new();
    for port in &rates.now.ports {
        let whole = rates.latest(&(port.name.clone(), None))[0].packets;
        for queue in [None].into_iter().chain(stats::queues(port).map(|(queue, ..)| Some(queue))) {
            let row = (port.name.clone(), queue);
            let [rx, tx] = rates.latest(&row);
            let (name, link, share) = match queue {
                Some(queue) => (format!("  queue {queue}"), "", percent(rx.packets, whole)),
                None => (port.name.clone(), stats::link(port), String::new()),
            };
            let [a, b, c, d, dropped] =
                [rx.packets, rx.bits, tx.packets, tx.bits, rx.drops + tx.drops]
                    .map(|rate| format!("{:>5}", short(rate)));
            table.add(&[&name, &link, &a, &b, &format!("{share:>4}"), &c, &d, &dropped]);
            rows.push(row);
        }
    }
    table.fit(width.saturating_sub(SHORTEST_HISTORY + 2), &["TX b/s", "RX b/s"]);
    table.fit(width, &["LINK", "RSS"]);

    let room = width.saturating_sub(table.width() + 2);
    // Both directions if there is room, and otherwise their sum.
    let (charts, each): (&[(&str, [f64; 2])], _) = match room {
        ..SHORTEST_HISTORY => (&[], 0),
        SHORTEST_HISTORY..40 => (&[("HISTORY", [1.0, 1.0])], room),
        _ => (&[("RX HISTORY", [1.0, 0.0]), ("TX HISTORY", [0.0, 1.0])], (room - 2) / 2),
    };
    let line = |(text, row): (String, Option<&Row>)| {
        let is_losing =
            row.is_some_and(|row| rates.latest(row).iter().any(|rate| rate.drops > 0.0));
        let chart = |(heading, weights): &(&str, [f64; 2])| match row {
            Some(row) => {
                let recent = rates
                    .history(row)
                    .rev()
                    .take(each)
                    .map(|[rx, tx]| weights[0] * rx.packets + weights[1] * tx.packets);
                format!("  {:>each$}", sparkline(&recent.collect::<Vec<_>>())).cyan()
            }
            None => Span::raw(format!("  {heading:each$}")),
        };
        [if is_losing { text.yellow() } else { Span::raw(text) }]
            .into_iter()
            .chain(charts.iter().map(chart))
            .collect()
    };
    let rows = [None].into_iter().chain(rows.iter().map(Some));
    table.lines().into_iter().zip(rows).map(line).collect()
}

/// `values` has the newest first. The highest is a full block, and only 0 is blank.
fn sparkline(values: &[f64]) -> String {
    let highest = values.iter().copied().fold(0.0, f64::max);
    let block = |&value: &f64| {
        (0_u8..)
            .zip(" ▁▂▃▄▅▆▇█".chars())
            .find(|(eighths, _)| 8.0 * value <= f64::from(*eighths) * highest)
    };
    values.iter().rev().map(|value| block(value).map_or('█', |(_, block)| block)).collect()
}

fn drops(rates: &Rates, width: usize) -> Table {
    let mut table = Table::new(&["PORT", "SIDE", "DROPPED AS", ">NOW/s", ">TOTAL"]);
    let earlier: HashMap<_, _> = stats::drops(&rates.before).collect();
    for (key @ (port, side, reason), count) in stats::drops(&rates.now) {
        let rate = rates.per_second(count, earlier.get(&key).copied().unwrap_or(0));
        table.add(&[&port, &side, &reason, &short(rate), &short(count as f64)]);
    }
    table.fit(width, &["SIDE", "NOW/s"]);
    table
}

fn workers(rates: &Rates, width: usize) -> Table {
    let mut table = Table::new(&["WORKER", "CPU", ">LOAD", " ", "POLLS"]);
    for (index, worker) in rates.now.workers.iter().enumerate() {
        let load = rates.load(index);
        let bar: String = (0..BAR)
            .map(|cell| if (cell as f64 + 0.5) < load * BAR as f64 { '█' } else { '·' })
            .collect();
        let figure = if worker.stalled { "stalled".to_owned() } else { percent(load, 1.0) };
        table.add(&[&index, &list(&worker.cpus), &figure, &bar, &list(&worker.queues)]);
    }
    // The queues are last, and may run off the edge.
    table.fit(width, &[" "]);
    table
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_history_runs_from_old_to_new_and_shows_any_traffic() {
        assert_eq!(super::sparkline(&[800.0, 400.0, 1.0, 0.0]), " ▁▄█");
        assert_eq!(super::sparkline(&[0.0, 0.0]), "  ");
    }
}
