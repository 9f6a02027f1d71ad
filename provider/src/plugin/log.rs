//! The latest output of a supervised plugin, with what we did to it.

use std::{
    collections::VecDeque,
    sync::Mutex,
    time::{Duration, SystemTime},
};

use crate::{model::Text, support::sync::lock};

const MAX_LINES: usize = 2000;
const MAX_BYTES: usize = 256 << 10;
const CAUSES_SHOWN: usize = 3;
const MAX_CAUSE_CHARS: usize = 400;
/// Programs have no common way to mark the line that matters.
const ALARMS: [&str; 14] = [
    "error",
    "fatal",
    "panic",
    "fail",
    "invalid",
    "unknown",
    "missing",
    "denied",
    "cannot",
    "unable",
    "no such",
    "not found",
    "not defined",
    "required",
];

#[derive(Clone)]
pub struct LogLine {
    /// Later than that of every line before, so that it can mark a place.
    pub at: SystemTime,
    pub text: Text,
    pub is_ours: bool,
}

#[derive(Default)]
pub(super) struct Log(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    lines: VecDeque<LogLine>,
    bytes: usize,
}

impl Log {
    /// Something that the plugin wrote, with its secrets hidden.
    pub fn output(&self, text: Text) {
        tracing::info!(target: "diskward::plugin::output", "{text}");
        self.add(text, false);
    }

    pub fn event(&self, text: impl AsRef<str>) {
        self.add(Text::new(text), true);
    }

    fn add(&self, text: Text, is_ours: bool) {
        let mut kept = lock(&self.0);
        let earliest = kept.lines.back().map(|it| it.at + Duration::from_nanos(1));
        let at = SystemTime::now().max(earliest.unwrap_or(SystemTime::UNIX_EPOCH));
        kept.bytes += text.as_str().len();
        kept.lines.push_back(LogLine { at, text, is_ours });
        while kept.lines.len() > MAX_LINES || kept.bytes > MAX_BYTES {
            kept.bytes -= (kept.lines.pop_front()).map_or(0, |it| it.text.as_str().len());
        }
    }

    /// The place of the latest line.
    pub fn end(&self) -> Option<SystemTime> {
        lock(&self.0).lines.back().map(|it| it.at)
    }

    pub fn after(&self, place: Option<SystemTime>) -> Vec<LogLine> {
        let kept = lock(&self.0);
        Vec::from_iter(kept.lines.iter().filter(|it| Some(it.at) > place).cloned())
    }

    /// `end`, with the lines after `place` that are likeliest to say why. The last is often not
    /// one of them, since a page of usage or a stack trace follows the cause.
    pub fn explain(&self, end: &str, place: Option<SystemTime>) -> Text {
        let mut lines = self.after(place);
        lines.retain(|it| !it.is_ours);
        let lines = Vec::from_iter(lines.iter().map(|it| it.text.as_str()));
        let plain = Vec::from_iter(lines.iter().copied().filter(|it| !is_detail(it)));
        let mut telling = if plain.is_empty() { lines } else { plain };
        if let Some(&last) = telling
            .last()
            .filter(|_| telling.iter().any(|it| is_alarm(it)))
        {
            telling.retain(|it| is_alarm(it) || *it == last);
        }
        telling.dedup();
        let shown = telling
            .iter()
            .skip(telling.len().saturating_sub(CAUSES_SHOWN));
        let shown = shown.map(|it| String::from_iter(it.chars().take(MAX_CAUSE_CHARS)));
        match Vec::from_iter(shown).join(" | ") {
            nothing if nothing.is_empty() => Text::new(end),
            lines => Text::new(format!("{end}, after it wrote: {lines}")),
        }
    }
}

/// Indented, or a frame of a Go stack.
fn is_detail(line: &str) -> bool {
    let starts = [" ", "\\t", "goroutine ", "created by "];
    let calls = ["(0x", "({0x", "(...)"];
    starts.iter().any(|it| line.starts_with(it))
        || calls.iter().any(|it| line.contains(it))
        || line.ends_with("()")
}

fn is_alarm(line: &str) -> bool {
    // klog starts a line with its level and the date.
    let is_klog = matches!(line.as_bytes(), [b'E' | b'F', b'0' | b'1', b'0'..=b'9', ..]);
    let line = line.to_lowercase();
    is_klog || ALARMS.iter().any(|word| line.contains(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn explained(output: &str) -> String {
        let log = Log::default();
        log.output(Text::new("error: from the run before"));
        let place = log.end();
        output.lines().for_each(|it| log.output(Text::new(it)));
        let told = log.explain("ended", place).to_string();
        told.replace("ended, after it wrote: ", "")
    }

    #[test]
    fn the_cause_is_found_before_a_page_of_usage_or_a_stack() {
        let usage = "  -v value\n    \tlog errors at this level\n".repeat(40);
        assert_eq!(
            explained(&format!(
                "flag provided but not defined: -x\nUsage of csi:\n{usage}"
            )),
            "flag provided but not defined: -x | Usage of csi:"
        );
        let stack = "goroutine 1 [running]:\nlog.Fatalf(0x1)\n\t/log.go:1\nmain.main()\n".repeat(9);
        assert_eq!(
            explained(&format!("I0102 starting\nF0102 no node id\n{stack}")),
            "F0102 no node id"
        );
        assert_eq!(explained("a\nb\nc\nd"), "b | c | d");
        assert_eq!(explained(""), "ended");
    }

    #[test]
    fn only_the_latest_lines_are_kept() {
        let log = Log::default();
        (0..5000).for_each(|nth| log.event(format!("{nth:0500}")));
        let kept = log.after(None);
        assert_eq!(kept.len(), MAX_BYTES / 500);
        assert!(kept.last().unwrap().text.as_str().ends_with("4999"));
    }
}
