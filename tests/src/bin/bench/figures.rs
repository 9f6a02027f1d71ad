//! Printing figures, and saving them as `target/bench.json`.

use std::{collections::BTreeMap, env, fs, path::PathBuf};

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Default)]
pub struct Figures(BTreeMap<String, f64>);

impl Figures {
    /// Prints and keeps the median of some runs, with their range.
    pub fn report(&mut self, key: &str, runs: impl IntoIterator<Item = f64>) {
        println!("{}", self.line(key, runs).1);
    }

    pub fn judge(&mut self, key: &str, runs: impl IntoIterator<Item = f64>, target: Target) {
        let (median, line) = self.line(key, runs);
        let (words, bound, met) = match target {
            Target::AtLeast(bound) => ("at least", bound, median >= bound),
            Target::AtMost(bound) => ("at most", bound, median <= bound),
        };
        println!(
            "{line:<68} target {words} {bound}: {}",
            if met { "met" } else { "MISSED" }
        );
    }

    fn line(&mut self, key: &str, runs: impl IntoIterator<Item = f64>) -> (f64, String) {
        let mut runs: Vec<f64> = runs.into_iter().collect();
        let median = quantile(&mut runs, 0.5);
        self.0.insert(key.into(), median);
        let digits = if median < 10.0 {
            3
        } else {
            usize::from(median < 1000.0)
        };
        let (least, most) = (runs[0], runs[runs.len() - 1]);
        (
            median,
            format!("  {key:<32} {median:>9.digits$}  ({least:.digits$} to {most:.digits$})"),
        )
    }

    pub fn save(&self) -> PathBuf {
        let program = env::current_exe().unwrap();
        let path = program.ancestors().nth(2).unwrap().join("bench.json");
        fs::write(&path, serde_json::to_string_pretty(&self.0).unwrap() + "\n").unwrap();
        path
    }
}

/// Sorts the values too.
pub fn quantile(values: &mut [f64], fraction: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * fraction).round() as usize]
}
