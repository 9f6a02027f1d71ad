//! `diskward recover`.

use std::path::PathBuf;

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
            let text = format!("The mount under {} {is} known as disk {disk}.", request.dir);
            return context.show(&request, |_| Text::new(text).to_string());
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
        let is_placed = report.items.iter().all(|it| it.result != "unplaced");
        Ok(Exit::done_if(is_placed && report.waiting.is_none()))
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
        let result = |item: &Recovered| item.result.replace('_', " ");
        let rows = self.items.iter().map(|item| {
            [
                subject(item),
                result(item),
                optional(&item.profile),
                output::size(item.size_bytes),
                optional(&item.volume_id.as_ref().or(item.snapshot_id.as_ref())),
                optional(&item.detail),
            ]
        });
        let table = match self.items.is_empty() {
            true => "There is nothing to recover.".to_owned(),
            false => output::table(["WHAT", "RESULT", "PROFILE", "SIZE", "ID", "DETAIL"], rows),
        };
        let counts = output::tally(self.items.iter().map(result), |word| word);
        let state = match (&self.waiting, self.dry_run) {
            (_, true) => "Nothing has been changed yet.".to_owned(),
            (Some(why), false) => format!(
                "Creates are still refused, since {}. Deal with what is not accounted for first.",
                Text::new(why)
            ),
            (None, false) => String::new(),
        };
        phrase([table, counts, state], "\n\n")
    }
}
