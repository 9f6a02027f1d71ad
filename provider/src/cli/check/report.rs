//! What a check found.

use serde::Serialize;

use super::Answer;
use crate::{
    cli::{
        Exit,
        output::{self, optional, phrase, word},
        wording,
    },
    proto::{OperationState, PluginStatus},
};

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Skipped,
    /// It works, but not in the usual way.
    Quirk,
    /// Something of the check's is still on record.
    Unsettled,
    Broken,
}

#[derive(Serialize)]
pub struct Verdict {
    pub result: Status,
    /// What happened when the step's calls were sent again.
    replay: Option<Status>,
    pub detail: String,
}

#[derive(Serialize)]
struct Row {
    check: String,
    access: Option<&'static str>,
    #[serde(flatten)]
    verdict: Verdict,
}

#[derive(Serialize)]
pub struct Report {
    plugin: String,
    driver: Option<String>,
    driver_version: Option<String>,
    /// Nothing that the plugin advertises is broken.
    works: bool,
    checks: Vec<Row>,
    /// That of the rows being added.
    #[serde(skip)]
    pub access: Option<&'static str>,
}

impl Status {
    pub fn because(self, detail: impl Into<String>) -> Verdict {
        Verdict {
            result: self,
            replay: None,
            detail: detail.into(),
        }
    }
}

impl Verdict {
    pub fn of(answer: &Answer) -> Self {
        let operation = match answer {
            Ok(operation) => operation,
            Err(refusal) => return Status::Broken.because(refusal.to_string()),
        };
        let mut verdict = match (operation.state(), &operation.first_error) {
            (OperationState::Finished, None) => Status::Ok.because(optional(&operation.message)),
            (OperationState::Finished, Some(error)) => {
                Status::Quirk.because(format!("it took a retry, after {error}"))
            }
            (OperationState::Pending, _) => Status::Broken.because(format!(
                "operation {} outlasted --timeout: {}",
                operation.id,
                wording::progress(operation)
            )),
            _ => Status::Broken.because(optional(&operation.message)),
        };
        let problems = operation.replays.iter().filter_map(|replay| {
            let problem = replay.problem.as_ref()?;
            Some(format!("replay of {}: {problem}", replay.method))
        });
        let problems = phrase(problems, "; ");
        if !problems.is_empty() {
            verdict.replay = Some(Status::Broken);
            verdict.detail = phrase([problems, verdict.detail], "; ");
        } else if !operation.replays.is_empty() {
            verdict.replay = Some(Status::Ok);
        }
        verdict
    }

    /// Both as one, as bad as the worse.
    pub fn and(self, other: Self) -> Self {
        let repeats = self.detail.contains(&other.detail);
        Self {
            result: self.result.max(other.result),
            replay: self.replay.max(other.replay),
            detail: match repeats {
                true => self.detail,
                false => phrase([self.detail, other.detail], "; "),
            },
        }
    }

    pub fn is_broken(&self) -> bool {
        self.result == Status::Broken || self.replay == Some(Status::Broken)
    }
}

impl Report {
    pub fn new(plugin: &PluginStatus) -> Self {
        Self {
            plugin: plugin.name.clone(),
            driver: plugin.driver.clone(),
            driver_version: plugin.driver_version.clone(),
            works: true,
            checks: Vec::new(),
            access: None,
        }
    }

    /// A check that is made more than once has one row.
    pub fn add(&mut self, check: &str, mut verdict: Verdict) {
        let access = self.access;
        self.works &= !verdict.is_broken();
        let same = |row: &Row| row.check == check && row.access == access;
        let at = self.checks.iter().position(same);
        match at {
            Some(at) => verdict = self.checks.remove(at).verdict.and(verdict),
            None => output::note(format!("checked {}", title(check, access))),
        }
        let row = Row {
            check: check.to_owned(),
            access,
            verdict,
        };
        self.checks.insert(at.unwrap_or(self.checks.len()), row);
    }

    pub fn exit(&self) -> Exit {
        let is_left = |row: &Row| row.verdict.result == Status::Unsettled;
        match (self.works, self.checks.iter().any(is_left)) {
            (false, _) => Exit::Failed,
            (true, true) => Exit::Unfinished,
            (true, false) => Exit::Done,
        }
    }

    pub fn render(&self) -> String {
        let rows = self.checks.iter().map(|row| {
            [
                row.check.clone(),
                optional(&row.access),
                word(row.verdict.result),
                word(row.verdict.replay),
                row.verdict.detail.clone(),
            ]
        });
        let broken = self.checks.iter().filter(|row| row.verdict.is_broken());
        let broken = phrase(broken.map(|row| title(&row.check, row.access)), ", ");
        let driver = [&self.driver, &self.driver_version].map(optional);
        let summary = output::fields([
            ("Driver", phrase(driver, " ")),
            ("Broken", if self.works { "nothing".into() } else { broken }),
        ]);
        let table = output::table(["CHECK", "ACCESS", "RESULT", "REPLAY", "DETAIL"], rows);
        format!("{table}\n\n{summary}")
    }
}

fn title(check: &str, access: Option<&str>) -> String {
    phrase([check.to_owned(), optional(&access)], " ")
}
