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
pub enum Grade {
    Ok,
    Skipped,
    /// It works, with a catch.
    Quirk,
    /// Something of the check's is still on record.
    Unsettled,
    Broken,
}

#[derive(Serialize)]
pub struct Remark {
    pub result: Grade,
    /// How the step's calls took being sent again.
    replay: Option<Grade>,
    pub detail: String,
}

#[derive(Serialize)]
struct Row {
    check: String,
    access: Option<&'static str>,
    #[serde(flatten)]
    remark: Remark,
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

impl Grade {
    pub fn because(self, detail: impl Into<String>) -> Remark {
        Remark {
            result: self,
            replay: None,
            detail: detail.into(),
        }
    }
}

impl Remark {
    pub fn of(answer: &Answer) -> Self {
        let operation = match answer {
            Ok(operation) => operation,
            Err(refusal) => return Grade::Broken.because(refusal.to_string()),
        };
        let mut remark = match (operation.state(), &operation.first_error) {
            (OperationState::Finished, None) => Grade::Ok.because(optional(&operation.message)),
            (OperationState::Finished, Some(error)) => {
                Grade::Quirk.because(format!("it took a retry, after {error}"))
            }
            (OperationState::Pending, _) => Grade::Broken.because(format!(
                "operation {} outlasted --timeout: {}",
                operation.id,
                wording::progress(operation)
            )),
            _ => Grade::Broken.because(optional(&operation.message)),
        };
        let problems = operation.replays.iter().filter_map(|replay| {
            let problem = replay.problem.as_ref()?;
            Some(format!("replay of {}: {problem}", replay.method))
        });
        let problems = phrase(problems, "; ");
        if !problems.is_empty() {
            remark.replay = Some(Grade::Broken);
            remark.detail = phrase([problems, remark.detail], "; ");
        } else if !operation.replays.is_empty() {
            remark.replay = Some(Grade::Ok);
        }
        remark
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
        self.result == Grade::Broken || self.replay == Some(Grade::Broken)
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
    pub fn add(&mut self, check: &str, mut remark: Remark) {
        let access = self.access;
        self.works &= !remark.is_broken();
        let same = |row: &Row| row.check == check && row.access == access;
        let at = self.checks.iter().position(same);
        match at {
            Some(at) => remark = self.checks.remove(at).remark.and(remark),
            None => output::note(phrase(
                ["checked".into(), check.into(), optional(&access)],
                " ",
            )),
        }
        let row = Row {
            check: check.to_owned(),
            access,
            remark,
        };
        self.checks.insert(at.unwrap_or(self.checks.len()), row);
    }

    pub fn exit(&self) -> Exit {
        let unsettled = |row: &Row| row.remark.result == Grade::Unsettled;
        match (self.works, self.checks.iter().any(unsettled)) {
            (false, _) => Exit::Failed,
            (true, true) => Exit::Unsettled,
            (true, false) => Exit::Done,
        }
    }

    pub fn render(&self) -> String {
        let rows = self.checks.iter().map(|row| {
            [
                row.check.clone(),
                optional(&row.access),
                word(row.remark.result),
                word(row.remark.replay),
                row.remark.detail.clone(),
            ]
        });
        let broken = self.checks.iter().filter(|row| row.remark.is_broken());
        let broken = broken.map(|row| phrase([row.check.clone(), optional(&row.access)], " "));
        let driver = [&self.driver, &self.driver_version].map(optional);
        let summary = output::fields([
            ("Driver", phrase(driver, " ")),
            match self.works {
                true => ("Broken", "nothing".to_owned()),
                false => ("Broken", phrase(broken, ", ")),
            },
        ]);
        let table = output::table(["CHECK", "ACCESS", "RESULT", "REPLAY", "DETAIL"], rows);
        format!("{table}\n\n{summary}")
    }
}
