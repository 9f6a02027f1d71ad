//! `diskward recover`.

use std::{collections::BTreeMap, path::PathBuf};

use serde::Serialize;

use super::{
    Context, Exit, Outcome,
    output::{self, optional, phrase},
    submit::{check_terminal, confirm},
};
use crate::{
    client::{self, Client},
    model::{AssetName, Text},
    proto::{IdentifyMountRequest, RecoverRequest, Recovered},
};

#[derive(clap::Args)]
pub struct Args {
    /// Say what would be done, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
    /// Go on without whatever has not been recovered; no volume is deleted
    #[arg(long)]
    afresh: bool,
    /// Only say which disk a mount of an unknown volume is, so that a publish takes it over
    #[arg(long, value_name = "DIR", requires = "disk", conflicts_with = "afresh")]
    mount: Option<PathBuf>,
    /// The disk that is mounted there
    #[arg(long, requires = "mount")]
    disk: Option<AssetName>,
}

#[derive(Serialize)]
struct Report {
    dry_run: bool,
    items: Vec<Recovered>,
    /// Why creates are refused, if they are.
    waiting: Option<String>,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let client = context.client()?;
        if let (Some(dir), Some(disk)) = (&self.mount, &self.disk) {
            let request = IdentifyMountRequest {
                dir: dir.display().to_string(),
                disk: disk.to_string(),
                dry_run: self.dry_run,
            };
            client.identify_mount(request.clone()).await?;
            let is = if self.dry_run { "would be" } else { "is" };
            return context.show(&request, |it| {
                Text::new(format!(
                    "The mount under {} {is} known as disk {disk}.",
                    it.dir
                ))
                .to_string()
            });
        }
        if self.dry_run || !self.yes {
            let plan = self.recover(&client, true).await?;
            if self.dry_run {
                return context.show(&plan, Report::describe);
            }
            if !plan.items.is_empty() || plan.waiting.is_some() {
                output::note(plan.describe());
                check_terminal("this changes the records")?;
                confirm()?;
            }
        }
        let report = self.recover(&client, false).await?;
        context.show(&report, Report::describe)?;
        let is_settled =
            report.waiting.is_none() && report.items.iter().all(|it| it.result != "unplaced");
        Ok(if is_settled {
            Exit::Done
        } else {
            Exit::Unsettled
        })
    }

    async fn recover(&self, client: &Client, dry_run: bool) -> Result<Report, client::Error> {
        let (mut items, mut page_token) = (Vec::new(), String::new());
        loop {
            let request = RecoverRequest {
                dry_run,
                afresh: self.afresh,
                page_token,
            };
            let page = client.recover(request).await?;
            items.extend(page.items);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                items.sort_by_cached_key(|it| (it.mount.is_some(), subject(it)));
                return Ok(Report {
                    dry_run,
                    items,
                    waiting: page.waiting,
                });
            }
        }
    }
}

fn subject(item: &Recovered) -> String {
    let kind = match (&item.mount, &item.snapshot_id) {
        (Some(_), _) => "mount",
        (None, Some(_)) => "snapshot",
        (None, None) => "disk",
    };
    let name = item.disk.as_ref().or(item.snapshot.as_ref());
    format!("{kind} {}", name.map_or("?", String::as_str))
}

impl Report {
    fn describe(&self) -> String {
        let mut counts = BTreeMap::<_, usize>::new();
        for item in &self.items {
            *counts.entry(item.result.replace('_', " ")).or_default() += 1;
        }
        let rows = self.items.iter().map(|item| {
            [
                subject(item),
                item.result.replace('_', " "),
                optional(&item.profile),
                output::size(item.size_bytes),
                optional(&item.volume_id.as_ref().or(item.snapshot_id.as_ref())),
                optional(&item.detail),
            ]
        });
        let mut parts = Vec::new();
        if counts.is_empty() {
            parts.push("There is nothing to recover.".to_owned());
        } else {
            parts.push(output::table(
                ["WHAT", "RESULT", "PROFILE", "SIZE", "ID", "DETAIL"],
                rows,
            ));
            let counts = counts
                .iter()
                .map(|(result, count)| format!("{result}: {count}"));
            parts.push(phrase(counts, ", "));
        }
        parts.push(match (&self.waiting, self.dry_run) {
            (_, true) => "Nothing has been changed yet.".to_owned(),
            (Some(why), false) => format!(
                "Not everything is accounted for, so creates are still refused: {}.",
                Text::new(why)
            ),
            (None, false) => String::new(),
        });
        phrase(parts, "\n\n")
    }
}
