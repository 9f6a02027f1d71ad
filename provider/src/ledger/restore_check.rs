//! Noticing that the ledger is older than the one we last wrote to, before anything acts on it.
//!
//! Each commit counts itself in the ledger, and then in the member's [`Mark`]. A ledger that is
//! behind the mark has lost commits. A shared store also says where a row lies, which shows a
//! restored dump to a member that has no mark.

use std::path::Path;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    Fault, Tx,
    mark::{Mark, Position},
};
use crate::model::{
    Error, FORMAT, Format, KEY, Member, MemberName, Range, Read, Record, Result, Text, Write,
};

pub(super) const ORIGIN: &str = "origin";
const COMMITS: &str = "commits/";
const BEHIND: &str =
    "the ledger lacks commits that were made to it, so it was restored or has lost its log";

/// These rows lie beside the [`Format`], and have its field, so that they read as one.
#[derive(Clone, Serialize, Deserialize)]
struct Origin {
    version: u32,
    /// Where a member starts that has no row of its own.
    start: Position,
    /// Where this very row was written.
    place: Option<String>,
}

/// Each member has its own, so that counting makes no two transactions conflict.
#[derive(Clone, Serialize, Deserialize)]
struct Commits {
    version: u32,
    member: MemberName,
    position: Position,
}

impl Record for Origin {
    const TABLE: &'static str = Format::TABLE;

    fn key(&self) -> String {
        ORIGIN.to_owned()
    }
}

impl Record for Commits {
    const TABLE: &'static str = Format::TABLE;

    fn key(&self) -> String {
        format!("{COMMITS}{}", self.member)
    }
}

/// Makes a restored ledger safe. It is told how we know.
type Pause = Box<dyn Fn(&mut Tx<'_>, &str) -> Result<()> + Send>;

/// Counts one member's commits, and pauses a ledger that has fewer than its mark.
pub struct RestoreCheck {
    member: MemberName,
    is_shared: bool,
    key: String,
    mark: Mark,
    pause: Pause,
    has_committed: bool,
}

/// What a transaction found when it began.
pub(super) struct Found {
    position: Position,
    restored: Option<&'static str>,
}

impl RestoreCheck {
    /// `member` is absent for a standalone sidecar.
    pub fn new(
        state_dir: &Path,
        member: Option<&MemberName>,
        pause: impl Fn(&mut Tx<'_>, &str) -> Result<()> + Send + 'static,
    ) -> Self {
        let name = member.cloned().unwrap_or_else(MemberName::standalone);
        Self {
            key: format!("{COMMITS}{name}"),
            member: name,
            is_shared: member.is_some(),
            mark: Mark::read(state_dir, member),
            pause: Box::new(pause),
            has_committed: false,
        }
    }

    /// Keeps a copy of the mark in `dir`, where a restore of the state directory does not reach it.
    pub fn copy_mark(state_dir: &Path, member: Option<&MemberName>, dir: &Path) {
        Mark::read(state_dir, member).copy_to(&mut Mark::read(dir, member));
    }

    /// Goes by the later of the mark and its copy in `dir`. Must come before [`Self::new`].
    pub fn restore_mark(state_dir: &Path, member: Option<&MemberName>, dir: &Path) {
        Mark::read(state_dir, member).catch_up_with(&Mark::read(dir, member));
    }

    /// Comes first in every transaction.
    pub(super) fn begin(&mut self, tx: &mut Tx<'_>) -> Result<Found> {
        let own = readable::<Commits>(tx, &self.key).map(|row| row.position);
        if let (true, Some(position), Some(mark)) = (self.has_committed, own, &self.mark.position)
            && position.follows(mark)
        {
            let restored = None;
            return Ok(Found { position, restored });
        }
        let restored = self.why_restored(tx)?;
        if restored.is_some() && self.has_committed && !self.is_shared {
            // It may have lost our own joining, and a standalone sidecar joins only once.
            return Err(Error::Store(Text::new(
                "it has lost commits while in use; restart the sidecar, which then pauses every plugin",
            )));
        }
        let origin = readable::<Origin>(tx, ORIGIN).map(|origin| origin.start);
        let position = match (restored, origin) {
            (None, Some(start)) => own.unwrap_or(start),
            (None, None) => self.start_afresh(tx, Uuid::new_v4(), 0)?,
            (Some(how), _) => {
                (self.pause)(tx, how)?;
                // The other members' marks are of the same ledger, and need not pause it again.
                let mark = self.mark.position;
                let ledger = origin.or(mark).map_or_else(Uuid::new_v4, |it| it.ledger);
                let restores = origin.iter().chain(&mark).map(|it| it.restores).max();
                self.start_afresh(tx, ledger, restores.unwrap_or(0).saturating_add(1))?
            }
        };
        if restored.is_none() {
            let failed =
                |error| Fault::new(format!("cannot write to the state directory: {error}"));
            self.mark.create().map_err(failed)?;
        }
        Ok(Found { position, restored })
    }

    /// How we know that the ledger is an older copy, if it is.
    pub(super) fn why_restored(&self, tx: &Tx<'_>) -> Result<Option<&'static str>> {
        let origin = readable::<Origin>(tx, ORIGIN);
        if let Some(origin) = &origin {
            if origin.place != tx.place()? {
                return Ok(Some(
                    "the ledger was restored from a dump, or copied from another database",
                ));
            }
            if !self.is_shared && !self.mark.exists && !self.has_committed {
                return Ok(Some(
                    "the ledger came without its ledger.mark, and may be an old copy",
                ));
            }
        }
        let Some(mark) = &self.mark.position else {
            return Ok(None);
        };
        let own = readable::<Commits>(tx, &self.key).map(|row| row.position);
        let is_stranger =
            || readable::<Member>(tx, self.member.as_str()).is_none_or(|it| it.is_only_a_name());
        Ok(match own.or(origin.map(|origin| origin.start)) {
            Some(position) if position.follows(mark) => None,
            Some(position) if position.ledger == mark.ledger => Some(BEHIND),
            // A cluster that we have yet to join holds no work of ours.
            _ if self.is_shared && !self.has_committed && is_stranger() => None,
            None => Some(BEHIND),
            _ => Some(
                "the ledger is not the one that this sidecar last used, and may be an old copy",
            ),
        })
    }

    /// Starts every member's count again.
    fn start_afresh(&self, tx: &mut Tx<'_>, ledger: Uuid, restores: u64) -> Result<Position> {
        loop {
            let rows = tx.scan_each::<Commits>(Range::of(KEY, COMMITS))?;
            if rows.is_empty() {
                break;
            }
            (rows.iter()).try_for_each(|(key, _)| tx.delete::<Commits>(key))?;
        }
        let start = Position {
            ledger,
            restores,
            commits: 0,
        };
        let mut origin = Origin {
            version: FORMAT,
            start,
            place: None,
        };
        // The row has a place only once it is written.
        tx.put(&origin)?;
        origin.place = tx.place()?;
        tx.put(&origin)?;
        Ok(start)
    }

    /// Comes last in a transaction that has written.
    pub(super) fn count(&self, tx: &mut Tx<'_>, found: &mut Found) -> Result<()> {
        found.position.commits = found.position.commits.saturating_add(1);
        tx.put(&Commits {
            version: FORMAT,
            member: self.member.clone(),
            position: found.position,
        })
    }

    pub(super) fn committed(&mut self, found: Found) {
        if let Some(how) = found.restored {
            tracing::warn!("{how}; every plugin is paused until `diskward plugin resume`");
        }
        self.has_committed = true;
        self.mark.advance(found.position);
    }

    pub(super) fn renew_mark(&mut self) {
        if self.has_committed {
            self.mark.renew();
        }
    }
}

/// A damaged row counts as none. A failure of the store stays with the transaction.
fn readable<R: Record>(tx: &Tx<'_>, key: &str) -> Option<R> {
    tx.get(key).ok().flatten()
}
