//! `diskward apply`: checks every entry of a file, then creates the disks that are absent and,
//! with `--update`, changes those that differ.

mod file;
mod plan;
mod task;

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroUsize,
    path::PathBuf,
};

use tokio::task::JoinSet;

use self::{
    file::{File, Settings},
    task::{Mode, Row, Status, Task},
};
use super::{
    Context, Exit, Failure, Outcome,
    args::{self, AsLeader},
    output::{self, optional, word},
    submit::{self, Wait},
};
use crate::{client::Client, config::file::Document, model::OperationId, proto::ListRequest};

/// One mistake may be in every entry of a large file.
const MAX_PROBLEMS: usize = 100;
const UNLISTED_SHOWN: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// TOML with one table for each disk, under `disks`; - reads standard input
    file: PathBuf,
    /// Also bring the disks that exist in line: sizes, labels, mutable parameters, protection and mounts
    #[arg(long)]
    update: bool,
    /// Check the file and say what would be done, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// How many disks to work on at once
    #[arg(long, short, default_value = "128", value_name = "N")]
    jobs: NonZeroUsize,
    /// Give each create the id PREFIX/DISK; repeating the command with it joins them
    #[arg(long, value_name = "PREFIX")]
    id: Option<OperationId>,
    /// Return as soon as each disk's last operation is accepted
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    wait: Wait,
    #[command(flatten)]
    leader: AsLeader,
    /// The member that is being asked, if any mount needs that known.
    #[arg(skip)]
    member: String,
}

impl Args {
    pub async fn run(mut self, context: &Context) -> Outcome {
        let file = File::read(Document::read(args::or_stdin(&self.file))?)?;
        for (index, outline) in file.outlines.iter().enumerate() {
            if let Some(Err(why)) = self
                .id_of(&outline.name)
                .map(|id| id.parse::<OperationId>())
            {
                return Err(file.error(index, format!("--id is too long: {why}")).into());
            }
        }
        let client = context.client()?.pipelined();
        let deadline = self.wait.deadline();
        if file.mounts.is_some() {
            self.member = client.status().await?.member;
            self.note_other_members(&file);
        }
        let mut rows = self.compare(&client, &file).await?;
        let unlisted = self.unlisted(&client, &file).await?;
        if !self.dry_run {
            tokio::select! {
            done = self.carry_out(&client, &file, &mut rows) => done?,
            () = submit::stop(deadline) => {}
            }
        }
        if self.update {
            let row = |name| {
                Row::new(
                    name,
                    Status::Unlisted,
                    Some("not in the file, and left as it is".into()),
                )
            };
            rows.extend(unlisted.into_iter().map(row));
        } else if !unlisted.is_empty() {
            let more = unlisted.len().saturating_sub(UNLISTED_SHOWN);
            let more = output::flag(more > 0, &format!("and {more} more"));
            let names = output::safe_phrase(
                unlisted.into_iter().take(UNLISTED_SHOWN).chain([more]),
                ", ",
            );
            output::note(format!("not in the file, and left as they are: {names}"));
        }

        match context.json {
            true => output::print_json(&rows)?,
            false => self.print(&rows)?,
        }
        let any = |status| rows.iter().any(|row| row.result == status);
        let is_unfinished = !self.dry_run
            && (any(Status::Absent)
                || any(Status::Outdated)
                || any(Status::Pending) && !self.no_wait);
        if is_unfinished {
            output::note(
                "what was accepted goes on; run the same command to follow it and start the rest",
            );
        }
        let is_stuck =
            |row: &Row| self.dry_run && row.result == Status::Outdated && row.detail.is_some();
        if any(Status::Failed)
            || any(Status::Differs)
            || any(Status::Missing)
            || rows.iter().any(is_stuck)
        {
            return Ok(Exit::Failed);
        }
        Ok(Exit::done_if(!is_unfinished))
    }

    /// A mistyped member would otherwise go unnoticed.
    fn note_other_members(&self, file: &File) {
        let mounts = file.mounts.iter().flatten();
        let mut others =
            BTreeSet::from_iter(mounts.filter_map(|(_, it)| Some(it.member.as_ref()?.to_string())));
        others.remove(&self.member);
        if !others.is_empty() && !self.member.is_empty() {
            let others = output::phrase(others, ", ");
            output::note(format!(
                "this is member {}, so the mounts for these are skipped: {others}",
                self.member
            ));
        }
    }

    /// The disks that could have come from this file, and are not in it.
    async fn unlisted(&self, client: &Client, file: &File) -> Result<Vec<String>, Failure> {
        let listed = BTreeSet::from_iter(file.outlines.iter().map(|it| &*it.name));
        let framework = self.leader.leader().map(|it| it.framework);
        let mut disks = client.disks(ListRequest {
            labels: file.labels.clone(),
            framework: optional(&framework),
            ..ListRequest::default()
        });
        let mut names = Vec::new();
        while let Some(disk) = disks.next().await? {
            let is_anothers = disk.framework != framework || disk.made_by.is_some() || disk.scratch;
            if !is_anothers && !listed.contains(&*disk.name) {
                names.push(disk.name);
            }
        }
        Ok(names)
    }

    /// One row for each entry, or the reasons why the file cannot be applied.
    async fn compare(&self, client: &Client, file: &File) -> Result<Vec<Row>, Failure> {
        let mode = Mode {
            update: self.update,
            dry_run: self.dry_run,
        };
        let mut tasks = file.entries(0..file.outlines.len()).map(|entry| {
            let (index, entry) = entry?;
            let compared = self
                .task(client, entry)
                .compare(file.outlines[index].depth > 0, mode);
            Ok(async move { (index, compared.await) })
        });
        let mut rows = vec![Row::new(String::new(), Status::Absent, None); file.outlines.len()];
        let mut problems = BTreeMap::new();
        let mut running = JoinSet::new();
        while let Some((index, compared)) = self.next(&mut running, &mut tasks).await? {
            match compared {
                Ok(row) => rows[index] = row,
                Err(error) if matches!(error.code(), "invalid_argument" | "not_found") => {
                    problems.insert(index, file.error(index, error).to_string());
                    if problems.len() == MAX_PROBLEMS {
                        let more = "The entries after these were not checked.";
                        problems.insert(usize::MAX, more.to_owned());
                        break;
                    }
                }
                Err(error) => {
                    let mut failure = Failure::from(error);
                    failure.message = file.error(index, &failure.message).to_string();
                    return Err(failure);
                }
            }
        }
        if problems.is_empty() {
            return Ok(rows);
        }
        let problems = output::phrase(problems.into_values(), "\n");
        Err(Failure::usage(format!("{problems}\nNothing was created.")))
    }

    /// Keeps `rows` true at every moment, because waiting may be cut short.
    async fn carry_out(
        &self,
        client: &Client,
        file: &File,
        rows: &mut [Row],
    ) -> Result<(), Failure> {
        let mut waves = BTreeMap::<_, Vec<_>>::new();
        for (index, (outline, row)) in file.outlines.iter().zip(&*rows).enumerate() {
            if matches!(
                row.result,
                Status::Absent | Status::Outdated | Status::Pending
            ) {
                waves.entry(outline.depth).or_default().push(index);
            }
        }
        let bar = output::live_line("applying {wide_bar} {pos}/{len} {elapsed}");
        bar.set_length(waves.values().map(|wave| wave.len() as u64).sum());
        bar.enable_steady_tick(submit::REDRAW);
        while let Some((_, wave)) = waves.pop_first() {
            // Clones need their sources ready, even with --no-wait.
            let wait = !self.no_wait || !waves.is_empty();
            let mut wave = file.entries(wave.into_iter());
            let mut running = JoinSet::new();
            loop {
                let mut tasks = wave.by_ref().map(|entry| {
                    let (index, entry) = entry?;
                    let done = self
                        .task(client, entry)
                        .carry_out(rows[index].clone(), wait);
                    rows[index].result = Status::Pending;
                    Ok(async move { (index, done.await) })
                });
                let Some((index, row)) = self.next(&mut running, &mut tasks).await? else {
                    break;
                };
                // The sidecar is unavailable, and every other entry would only wait to learn the same.
                let is_unavailable = matches!(row.result, Status::Absent | Status::Outdated);
                rows[index] = row;
                bar.inc(1);
                if is_unavailable {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Starts as many `tasks` as `--jobs` allows, and returns the next result.
    async fn next<T: Send + 'static>(
        &self,
        running: &mut JoinSet<T>,
        tasks: &mut impl Iterator<Item = Result<impl Future<Output = T> + Send + 'static, Failure>>,
    ) -> Result<Option<T>, Failure> {
        for task in tasks.take(self.jobs.get() - running.len()) {
            running.spawn(task?);
        }
        let result = running.join_next().await.transpose();
        result.map_err(|error| Failure::io(format!("{error}; run the same command again")))
    }

    /// No disk's name has a slash, so two prefixes never give the same id.
    fn id_of(&self, name: &str) -> Option<String> {
        Some(format!("{}/{name}", self.id.as_ref()?))
    }

    fn task(&self, client: &Client, Settings { create, wishes }: Settings) -> Task {
        Task {
            client: client.clone(),
            id: self.id_of(&create.name),
            leader: self.leader.leader(),
            create,
            wishes,
            member: self.member.clone(),
        }
    }

    fn print(&self, rows: &[Row]) -> Result<(), Failure> {
        let result = |status| match status {
            Status::Absent if self.dry_run => "to create".to_owned(),
            Status::Outdated if self.dry_run => "to update".to_owned(),
            status => word(status),
        };
        if rows.is_empty() {
            return output::print("The file lists no disks.");
        }
        let counts = output::tally(rows.iter().map(|row| row.result), result);
        let cells = rows.iter().map(|row| {
            let room = row.has_room.map(|it| {
                if it {
                    "the pool has room"
                } else {
                    "the pool has no room"
                }
            });
            let forecast = [output::labelled("on member", &row.member), optional(&room)];
            let detail = row.changes.iter().chain(&row.detail).cloned();
            let detail = output::phrase(detail.chain(forecast), "; ");
            [row.name.clone(), result(row.result), detail]
        });
        output::print_table(["DISK", "RESULT", "DETAIL"], cells)?;
        output::print(format!("\n{counts}"))
    }
}
