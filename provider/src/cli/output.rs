//! Everything that reaches the terminal. Text from outside is made safe here.

use std::{
    collections::BTreeMap,
    env,
    fmt::Display,
    io::{self, BufWriter, Write},
    sync::LazyLock,
};

use bytesize::ByteSize;
use comfy_table::{Attribute, Cell, ColumnConstraint, ContentArrangement, Table, presets};
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::{Exit, Failure};
use crate::model::{Map, Text};

const GAP: u16 = 2;
/// The least width in which wrapped prose can be read.
const MIN_PROSE_WIDTH: usize = 16;
const MAX_FITTED_ROWS: usize = 1000;

/// The live lines on standard error, which notes must not run into.
static LIVE: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Writes a line to standard output, and says whether anybody still reads it.
pub fn deliver(text: impl Display) -> Result<bool, Failure> {
    write(|out| writeln!(out, "{text}"))
}

fn write(text: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<bool, Failure> {
    let mut stdout = BufWriter::new(io::stdout().lock());
    match text(&mut stdout).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Failure::io(format!(
            "cannot write to standard output: {error}"
        ))),
    }
}

/// Writes text that is already safe to standard output. A closed pipe is no error.
pub fn print(text: impl Display) -> Result<(), Failure> {
    deliver(text).map(drop)
}

pub fn print_json(value: &impl Serialize) -> Result<(), Failure> {
    /// It is given whole characters.
    struct Safe<'a>(&'a mut dyn Write);
    impl Write for Safe<'_> {
        fn write(&mut self, json: &[u8]) -> io::Result<usize> {
            let safe = safe_json(&String::from_utf8_lossy(json));
            self.0.write_all(safe.as_bytes()).map(|()| json.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            self.0.flush()
        }
    }
    let written = write(|out| {
        serde_json::to_writer_pretty(Safe(out), value)?;
        writeln!(out)
    });
    written.map(drop)
}

/// The same value. JSON lets a string hold some of what controls a terminal, but need not.
pub fn safe_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if c != '\n' && Text::needs_escape(c) {
            safe.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Prints why a command failed, and returns its exit code.
pub fn failure(failure: &Failure, json: bool) -> Exit {
    let lines = failure
        .message
        .lines()
        .map(|line| Text::new(line).to_string());
    note(format!("error: {}", Vec::from_iter(lines).join("\n")));
    if json {
        failure_as_json(failure);
    }
    failure.exit
}

/// On one line, because it may end the stream of `watch`.
pub fn failure_as_json(Failure { code, message, .. }: &Failure) {
    let json = serde_json::json!({"error": {"code": code, "message": message}});
    // The failure is already on standard error, and the exit code stays its own.
    print(safe_json(&json.to_string())).ok();
}

/// Writes text that is already safe to standard error.
pub fn note(text: impl Display) {
    // There is nowhere to report that standard error is closed.
    LIVE.suspend(|| writeln!(io::stderr(), "{text}").ok());
}

/// A line on standard error that is redrawn until dropped, and hidden unless on a terminal.
pub fn live_line(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template);
    let bar = ProgressBar::no_length()
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()))
        .with_finish(ProgressFinish::AndClear);
    LIVE.add(bar)
}

pub fn colour_allowed() -> bool {
    env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// Aligned columns. On a narrow terminal the last column wraps, and if that is not enough,
/// each row becomes a block of labelled values.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.set_header(header.map(|title| match colour_allowed() {
        true => Cell::new(title).add_attribute(Attribute::Bold),
        false => Cell::new(title),
    }));
    let rows: Vec<_> = rows.into_iter().collect();
    for row in &rows {
        table.add_row(row.iter().map(|it| cell(it)));
    }
    let mut widths = column_widths(&table);
    let needed = widths.pop().unwrap_or(0).min(MIN_PROSE_WIDTH) + widths.iter().sum::<usize>();
    if !rows.is_empty() && room(&table).is_some_and(|room| needed > room) {
        let blocks = rows
            .into_iter()
            .map(|row| fields(header.into_iter().zip(row)));
        return phrase(blocks, "\n\n");
    }
    render(table)
}

/// Prints a [`table`]. One that is far too long for a screen is only aligned, a row at a time,
/// since fitting it would take a kilobyte for each.
pub fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl ExactSizeIterator<Item = [String; N]> + Clone,
) -> Result<(), Failure> {
    if rows.len() <= MAX_FITTED_ROWS {
        return print(table(header, rows));
    }
    let rows =
        std::iter::once(header.map(Text::new)).chain(rows.map(|row| row.map(|it| cell(&it))));
    let mut widths = [0; N];
    for row in rows.clone() {
        for (width, it) in widths.iter_mut().zip(row).take(N - 1) {
            *width = it.as_str().chars().count().max(*width);
        }
    }
    let written = write(|out| {
        rows.into_iter().try_for_each(|row| {
            let padded = row.iter().zip(widths.map(|it| it + usize::from(GAP)));
            let line =
                String::from_iter(padded.map(|(it, width)| format!("{:width$}", it.as_str())));
            writeln!(out, "{}", line.trim_end())
        })
    });
    written.map(drop)
}

fn cell(text: &str) -> Text {
    Text::new(if text.is_empty() { "-" } else { text })
}

/// Labelled values, one a line. Empty ones are left out.
pub fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let mut table = Table::new();
    for (label, value) in fields.into_iter().filter(|(_, value)| !value.is_empty()) {
        table.add_row([Text::new(label), Text::new(value)]);
    }
    render(table)
}

/// Each with the gap after it.
fn column_widths(table: &Table) -> Vec<usize> {
    let widths = table.column_max_content_widths().into_iter();
    widths.map(|it| it.saturating_add(GAP).into()).collect()
}

/// The terminal's width. A serial console says 0.
fn room(table: &Table) -> Option<usize> {
    table.width().filter(|it| *it > 0).map(usize::from)
}

fn render(mut table: Table) -> String {
    table.load_style(presets::NOTHING);
    if room(&table).is_some() {
        table.set_content_arrangement(ContentArrangement::Dynamic);
    }
    let mut widths = column_widths(&table);
    widths.pop();
    let mut room = room(&table)
        .unwrap_or(usize::MAX)
        .saturating_sub(MIN_PROSE_WIDTH);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, GAP));
        // Names and ids come first, and are kept whole so that they can be copied.
        if let Some(left) = widths.get(index).and_then(|it| room.checked_sub(*it)) {
            column.set_constraint(ColumnConstraint::ContentWidth);
            room = left;
        }
    }
    table.trim_fmt()
}

/// The word that JSON has for a state.
pub fn word(state: impl Serialize) -> String {
    let value = serde_json::to_value(state).unwrap_or_default();
    value.as_str().unwrap_or_default().to_owned()
}

pub fn optional(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

/// `word` if `condition` holds, and otherwise nothing.
pub fn flag(condition: bool, word: &str) -> String {
    if condition { word } else { "" }.to_owned()
}

/// The parts that are not empty, as one phrase.
pub fn phrase(parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
    parts.join(separator)
}

/// `label` and the value, if there is one.
pub fn labelled(label: &str, value: &Option<impl Display>) -> String {
    optional(&value.as_ref().map(|value| format!("{label} {value}")))
}

/// As [`phrase`], for text from outside that is not going into a table.
pub fn safe_phrase(parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    let safe = parts.into_iter().map(|part| Text::new(part).to_string());
    phrase(safe, separator)
}

/// How often each value occurs, as `created: 2, failed: 1`.
pub fn tally<T: Ord>(values: impl Iterator<Item = T>, name: impl Fn(T) -> String) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for value in values {
        *counts.entry(value).or_default() += 1;
    }
    let counted = |(value, count)| format!("{}: {count}", name(value));
    phrase(counts.into_iter().map(counted), ", ")
}

pub fn pairs(map: &Map) -> String {
    let pairs = map.iter().map(|(key, value)| format!("{key}={value}"));
    phrase(pairs, ", ")
}

pub fn bytes(count: u64) -> String {
    ByteSize(count).to_string()
}

/// A disk's or snapshot's size, of which zero means unknown.
pub fn size(count: u64) -> String {
    flag(count > 0, &bytes(count))
}

fn instant(time: Option<prost_types::Timestamp>) -> Option<Timestamp> {
    time.and_then(|time| Timestamp::new(time.seconds, time.nanos).ok())
}

pub fn time(time: Option<prost_types::Timestamp>) -> String {
    instant(time)
        .map(|time| format!("{time:.0}"))
        .unwrap_or_default()
}

/// How long ago, as `5m`.
pub fn age(time: Option<prost_types::Timestamp>) -> String {
    instant(time)
        .map(|time| span(Timestamp::now().duration_since(time)))
        .unwrap_or_default()
}

/// When, as `5m ago` or `in 2s`.
pub fn relative(time: Option<prost_types::Timestamp>) -> String {
    match instant(time).map(|time| time.duration_since(Timestamp::now())) {
        Some(ahead) if ahead.is_positive() => format!("in {}", span(ahead)),
        Some(ahead) => format!("{} ago", span(ahead.abs())),
        None => String::new(),
    }
}

pub fn next_try(due: Option<prost_types::Timestamp>) -> String {
    match instant(due) {
        Some(at) if at > Timestamp::now() => format!("next try {}", relative(due)),
        Some(_) => "next try now".to_owned(),
        None => String::new(),
    }
}

/// Both the time and how far off it is.
pub fn moment(at: Option<prost_types::Timestamp>) -> String {
    flag(at.is_some(), &format!("{} ({})", time(at), relative(at)))
}

pub fn seconds(count: u64) -> String {
    span(SignedDuration::from_secs(count.cast_signed()))
}

fn span(duration: SignedDuration) -> String {
    match duration.as_secs() {
        ..1 => format!("{}ms", duration.as_millis().max(0)),
        seconds @ 1..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", duration.as_mins()),
        7200..172_800 => format!("{}h", duration.as_hours()),
        _ => format!("{}d", duration.as_hours() / 24),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn json_keeps_its_value_and_has_no_control_characters(
            raw in "(?s)(.|[\0-\u{a0}\u{2028}-\u{2069}]){0,40}",
        ) {
            let json = safe_json(&serde_json::to_string(&raw).unwrap());
            assert!(!json.contains(Text::needs_escape));
            assert_eq!(serde_json::from_str::<String>(&json).unwrap(), raw);
        }
    }

    #[test]
    fn a_cell_cannot_control_the_terminal_or_forge_a_row() {
        let text = fields([("volume", "a\x1b[2J\nb".to_owned())]);
        assert_eq!(text, "volume  a\\u{1b}[2J\\nb");
    }

    #[test]
    fn a_narrow_table_wraps_prose_and_keeps_ids_whole() {
        let id = "0193f1c2-7a00-7000-8000-0123456789ab";
        let mut table = Table::new();
        table
            .set_width(70)
            .add_row([id, "pending", &"word ".repeat(30)]);
        let text = render(table);
        assert!(text.contains(id), "{text}");
        assert!(text.lines().all(|line| line.len() <= 70), "{text}");
    }

    #[test]
    fn a_terminal_of_no_width_wraps_nothing() {
        let mut table = Table::new();
        table.set_width(0).add_row(["Sidecar", "healthy and up"]);
        assert_eq!(render(table), "Sidecar  healthy and up");
    }
}
