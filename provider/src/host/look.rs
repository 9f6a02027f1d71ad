//! Answering the rules' questions about a disk's mounts.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use rustix::mount::{UnmountFlags, unmount};
use tokio::task::JoinSet;

use super::{
    blocking,
    census::{Mounts, Place},
    mount_table,
    path::{self, At},
    prints::{self, Print, Prints},
    probe::{Answer, Face, probe},
    seal, steps,
    users::{Use, Users, disk_dir},
};
use crate::model::{Condition, Expected, Flaw, Look, Mark, Part, Sight, Step, Text};

/// Mounts can be stacked, but not without end.
const MAX_STACKED: usize = 16;

/// What a look needs to know of the plugin.
#[derive(Clone, Debug)]
pub struct Driver {
    /// Whether its targets must be mounts, devices or links.
    pub must_mount: bool,
    pub pids: Vec<u32>,
}

/// Says what is there, and takes nothing away. Calls for the disk may be under way.
pub async fn peek(of: Look, driver: &Driver) -> Sight {
    let parts = examine_all(&of, driver, false).await;
    Sight {
        of,
        parts,
        user: None,
    }
}

/// For the work that has the disk's turn. It takes from a path whatever must not be written to,
/// clears a dead mount out of the way of its teardown, and looks for users.
pub async fn look(of: Look, driver: &Driver, is_repair: bool) -> Sight {
    let parts = examine_all(&of, driver, true).await;
    let user = match of.before {
        Some(step) => user(&of.dir, step, &parts, driver, is_repair).await,
        None => Ok(None),
    };
    let user = user.unwrap_or_else(|error| Some(format!("a user that may be there ({error})")));
    Sight {
        of,
        parts,
        user: user.map(Text::new),
    }
}

async fn user(
    dir: &Path,
    step: Step,
    parts: &BTreeMap<Part, Condition>,
    driver: &Driver,
    is_repair: bool,
) -> io::Result<Option<String>> {
    let (dir, part) = (dir.to_owned(), Part::of(step));
    let read = dir.clone();
    let prints = blocking(move || Ok(Prints::read(&read))).await?;
    if prints.all().next().is_none() && prints.earlier.is_empty() {
        return Ok(None);
    }
    let standing = parts
        .iter()
        .filter(|(other, it)| it.stands() && Some(**other) != part);
    let others: Vec<_> = standing.map(|(other, _)| *other).collect();
    let users = match is_repair && !parts.values().any(|it| it.stands()) {
        true => Users::lately(driver.pids.clone()).await?,
        false => Users::now(driver.pids.clone()).await?,
    };
    blocking(move || {
        Ok(match part {
            Some(part) => users.of_part(&dir, part, &others),
            None => match users.of_disk(&dir) {
                Use::By(user) => Some(user),
                Use::Unused | Use::Unknown(_) => None,
            },
        })
    })
    .await
}

async fn examine_all(look: &Look, driver: &Driver, has_turn: bool) -> BTreeMap<Part, Condition> {
    let mut examining = JoinSet::new();
    for (&part, &expected) in &look.parts {
        let subject = Subject {
            dir: look.dir.clone(),
            part,
            expected,
            must_mount: driver.must_mount,
            has_turn,
            is_undone_next: look.before.and_then(Part::of) == Some(part),
        };
        examining.spawn(async move {
            let condition = subject.examine().await.unwrap_or_else(|error| {
                tracing::warn!("cannot check {}: {error}", subject.path().display());
                Condition::Flawed(Flaw::Hung)
            });
            (part, condition)
        });
    }
    examining.join_all().await.into_iter().collect()
}

#[derive(Clone)]
struct Subject {
    dir: PathBuf,
    part: Part,
    expected: Expected,
    must_mount: bool,
    has_turn: bool,
    is_undone_next: bool,
}

impl Subject {
    fn path(&self) -> PathBuf {
        self.dir.join(self.part.file_name())
    }

    async fn examine(&self) -> io::Result<Condition> {
        let mut first = None;
        for _ in 0..MAX_STACKED {
            let (condition, to_cut) = self.examine_top().await?;
            let Some(path) = to_cut.filter(|_| self.has_turn) else {
                // What was underneath may be the disk's own mount.
                return Ok(first.filter(|_| !condition.stands()).unwrap_or(condition));
            };
            first.get_or_insert(condition);
            if let Err(error) = blocking(move || cut(&path)).await {
                tracing::warn!("cannot unmount {}: {error}", self.path().display());
                break;
            }
        }
        Ok(first.unwrap_or(Condition::Flawed(Flaw::Replaced)))
    }

    /// With the path to take the mount from, if it must go.
    async fn examine_top(&self) -> io::Result<(Condition, Option<PathBuf>)> {
        let this = self.clone();
        let (found, prints) =
            blocking(move || Ok((find(&this.path(), this.part)?, Prints::read(&this.dir)))).await?;
        let print = prints.of(self.part);
        let Some((path, at)) = found else {
            return Ok((self.nothing_there(print.cloned()).await?, None));
        };
        let flawed = |flaw, is_cut: bool| (Condition::Flawed(flaw), is_cut.then(|| path.clone()));
        // The link has outlived the reboot, and device names have not.
        if at != At::Mount && prints.is_from_earlier_boot {
            return Ok(flawed(Flaw::Replaced, true));
        }
        let face = match probe(&path).await {
            Answer::Shows(face) => face,
            Answer::Silent(why) => {
                tracing::debug!("{} does not answer: {why}", path.display());
                return Ok(flawed(Flaw::Hung, false));
            }
            Answer::Dead(why) => {
                tracing::debug!("{} is dead: {why}", path.display());
                // The next disk to be attached may get the device's number.
                let is_cut = self.is_undone_next || print.is_some_and(|it| it.face.node.is_some());
                if is_cut && self.has_turn {
                    let (dir, part) = (self.dir.clone(), self.part);
                    blocking(move || {
                        prints::forget(&dir, part);
                        Ok(())
                    })
                    .await?;
                }
                return Ok(flawed(Flaw::Dead, is_cut));
            }
        };
        if print.is_some_and(|it| it.face == face) {
            return Ok((Condition::Sound, None));
        }
        let (this, was, seen) = (self.clone(), print.cloned(), (face.clone(), path.clone()));
        match blocking(move || this.judge(was.as_ref(), seen.0, &seen.1, at)).await? {
            Some(flaw @ Flaw::Replaced) => return Ok(flawed(flaw, true)),
            Some(flaw @ Flaw::Dead) => return Ok(flawed(flaw, self.is_undone_next)),
            Some(flaw) => return Ok(flawed(flaw, false)),
            None => {}
        }
        // An earlier release mounted it, or its driver has mounted it again.
        if self.has_turn || self.expected.mark == Mark::Up {
            self.guard().await?;
            prints::record(&self.dir, self.part, Print::new(face, path, at)).await;
        }
        Ok((Condition::Sound, None))
    }

    /// What is wrong with a mount that answers, but is not the one in the print. Blocks.
    fn judge(
        &self,
        print: Option<&Print>,
        face: Face,
        path: &Path,
        at: At,
    ) -> io::Result<Option<Flaw>> {
        if self.must_mount && self.part != Part::Staging {
            if steps::is_hollow(path, &face) {
                return Ok(Some(Flaw::Replaced));
            }
            if self.expected.read_only && steps::is_writable(at, &face) {
                return Ok(Some(Flaw::Altered));
            }
        }
        let Some(print) = print else {
            return Ok(None);
        };
        let was = &print.face;
        if was.device == face.device && was.generation.is_some() && face.generation.is_none() {
            return Ok(Some(Flaw::Dead));
        }
        if was.is_of_same_volume(&face) && (was.device == face.device || is_remade(print, &face)?) {
            return Ok((was.read_only != face.read_only).then_some(Flaw::Altered));
        }
        // A call that is in doubt may have mounted it anew.
        if self.expected.mark != Mark::Up && print.intruder.as_ref() != Some(&face) {
            return Ok(None);
        }
        if self.has_turn {
            prints::note_intruder(&self.dir, self.part, face);
        }
        Ok(Some(Flaw::Replaced))
    }

    async fn nothing_there(&self, print: Option<Print>) -> io::Result<Condition> {
        if print.is_none() && (self.part == Part::Staging || !self.must_mount) {
            return Ok(Condition::Bare);
        }
        if self.has_turn && self.part != Part::Staging {
            let path = self.path();
            blocking(move || {
                if let Some(print) = print.filter(|it| !it.is_link) {
                    steps::put_placeholder(&path, print.face.is_dir);
                }
                seal::seal(&path);
                Ok(())
            })
            .await?;
        }
        Ok(Condition::Flawed(Flaw::Lost))
    }

    async fn guard(&self) -> io::Result<()> {
        let path = Some(self.path()).filter(|_| self.part != Part::Staging);
        blocking(move || {
            path.inspect(|path| seal::seal(path));
            Ok(())
        })
        .await
    }
}

/// Whether a new FUSE mount is the driver's own of the same source, and no other disk's.
fn is_remade(print: &Print, face: &Face) -> io::Result<bool> {
    if !face.is_fuse {
        return Ok(true);
    }
    let (mounts, path) = (Mounts::ours()?, path::real(&print.path)?);
    let Some(now) = mounts.place_of(&path, face.mount) else {
        return Ok(false);
    };
    let mut same = mounts
        .of(&now.files)
        .filter(|it| it.entry.files() == now.files);
    let is_anothers =
        same.any(|it| disk_dir(&it.entry.point).is_some_and(|it| Some(it) != disk_dir(&path)));
    let is_alike = |was: &Place| (&was.source, &was.files.1) == (&now.source, &now.files.1);
    Ok(!is_anothers && print.place.as_ref().is_none_or(is_alike))
}

/// Before a publish. If the staging is lost just then, the driver binds the host's directory under
/// it, at a path that a holder may have already. One that mounts further down needs it writable.
pub async fn guard_staging(staging: &Path) {
    let staging = staging.to_owned();
    let guard = move || {
        let prints = Prints::read(staging.parent().unwrap_or(&staging));
        if (prints.of(Part::Staging)).is_some_and(|it| it.path == staging) {
            seal::seal(&staging);
        }
        Ok(())
    };
    let _ = blocking(guard).await;
}

/// Where a part shows its volume, if it does. Blocks.
pub(super) fn find(path: &Path, part: Part) -> io::Result<Option<(PathBuf, At)>> {
    let found = match part {
        Part::Staging => path::mount_in(path)?,
        Part::Target(_) => Some(path.to_owned()),
    };
    let with_kind = found
        .map(|path| io::Result::Ok((path::at(&path)?, path)))
        .transpose()?;
    Ok(with_kind.and_then(|(at, path)| at.shows_a_volume().then_some((path, at))))
}

fn is_under_slave(path: &Path) -> io::Result<bool> {
    let (table, real) = (mount_table::ours()?, path::real(path)?);
    let above = table
        .iter()
        .filter(|it| it.point != real && real.starts_with(&it.point));
    Ok(above
        .max_by_key(|it| it.point.as_os_str().len())
        .is_some_and(|it| it.is_slave))
}

/// Takes a mount from its path. Whoever has it open keeps it. Blocks.
pub(super) fn cut(path: &Path) -> io::Result<()> {
    match path::at(path)? {
        At::Mount if is_under_slave(path)? => Err(io::Error::other(
            "only we would lose it, since mount_root is a slave here; that is left to the plugin",
        )),
        At::Mount => Ok(unmount(
            path,
            UnmountFlags::DETACH | UnmountFlags::NOFOLLOW,
        )?),
        At::Link | At::Node => fs::remove_file(path),
        At::Nothing | At::Bare => Ok(()),
    }
}
