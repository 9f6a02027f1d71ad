//! Expanding disks.

use super::{node_expand, sources};
use crate::{
    model::{
        Asset, AssetName, Call, Capability, Expansion, Facts, Finding, HolderName, Intent,
        MemberState, Publication, Read, Reason, Reply, Result, Side, Size, Step, Work, Write,
        refuse,
    },
    rules::core::{
        Abilities, Admission, Cx, Ending, FailedCall, Job, Kind, Start, Success, Then, lookup,
        queue,
    },
};

pub fn start(
    cx: &mut Admission<'_, impl Write>,
    name: &AssetName,
    size: Size,
    is_relative: bool,
) -> Result<Start> {
    let disk = &cx.disk(name)?;
    lookup::ready(disk)?;
    let size = match is_relative {
        true => added(cx.tx, disk, size)?,
        false => size,
    };
    cx.operation.size = Some(size);
    let publications = lookup::publications(cx.tx, disk.at.id)?;
    let is_behind = disk.node_expansion_due || publications.iter().any(|it| it.must_grow);
    match disk.size {
        Some(now) if size < now => refuse!(
            Reason::InvalidArgument,
            "{} holds {now}, and cannot shrink to {size}",
            disk.at
        ),
        Some(now) if size == now && !is_behind => {
            return Ok(Start::finished(format!("{} already holds {size}", disk.at)));
        }
        Some(_) | None => {}
    }
    sources::check_may_grow(cx.tx, disk, size)?;
    let on = if disk.size == Some(size) {
        Side::Node
    } else {
        Side::Controller
    };
    if on == Side::Node && disk.node_expansion_due {
        node_expand::tell_nodes(cx.tx, disk)?;
    }
    let mut job = Job::queued(cx.tx, cx.env, disk, Work::Expand(Expansion { size, on }))?;
    // The node's part must run where the disk is mounted; this node is preferred.
    let members = publications.into_iter().map(|it| it.member);
    if let Some(member) = members.max_by_key(|it| *it == cx.env.me.member) {
        job.intent.pinned_to = Some(member);
    }
    Ok(job.into())
}

/// The sum is fixed when the request is accepted, so no replay adds again. It goes on top of the
/// expansions that are under way, or two that came together would grow the disk once.
fn added(tx: &impl Read, disk: &Asset, more: Size) -> Result<Size> {
    let Some(now) = disk.size else {
        refuse!(
            Reason::WrongState,
            "the size of {} is unknown, so nothing can be added to it; give the whole size",
            disk.at
        );
    };
    let queue = queue::of(tx, disk.at.id)?;
    let under_way = queue
        .iter()
        .filter_map(|it| Some(it.work.as_expand()?.size));
    match under_way.fold(now, Size::max).plus(more.bytes()) {
        Some(size) => Ok(size),
        None => refuse!(
            Reason::InvalidArgument,
            "{now} and {more} come to 8EiB or more"
        ),
    }
}

impl<T: Write> Kind<T> for Expansion {
    fn check_plugin(&self, tx: &T, intent: &Intent, plugin: &Abilities<'_>) -> Result<()> {
        if self.on == Side::Node || !plugin.has(Capability::ExpandVolume) {
            return match plugin.has(Capability::NodeExpandVolume) {
                true => Ok(()),
                false => plugin.need(Capability::ExpandVolume),
            };
        }
        // Holders who come after it is accepted wait behind it, and are no obstacle.
        if plugin.has(Capability::OnlineExpansion) || intent.owner.is_some() {
            return Ok(());
        }
        let disk = lookup::asset_of(tx, intent)?;
        let publications = lookup::publications(tx, disk.at.id)?;
        let holds = publications.iter().flat_map(Publication::active);
        check_offline(&disk, holds.map(|(holder, _)| holder))
    }

    /// Takes the node's part to each live member in turn. The others follow when they return, or at
    /// their next publish.
    fn without_call(&self, cx: &mut Cx<'_, T>) -> Result<Option<Then>> {
        if cx.job.intent.operation.is_none() {
            return Ok(Some(Then::Close));
        }
        if self.on == Side::Controller {
            return Ok(None);
        }
        let disk = cx.asset()?;
        if node_expand::mounted(cx.tx, &cx.job.intent)?
            .is_some_and(|(here, slot)| node_expand::is_due(&disk, &here, slot))
        {
            return Ok(None);
        }
        let mut absent = Vec::new();
        for publication in lookup::publications(cx.tx, disk.at.id)? {
            if !node_expand::is_behind(&disk, &publication) {
                continue;
            }
            if lookup::member(cx.tx, &publication.member)?.state == MemberState::Active {
                cx.job.intent.pinned_to = Some(publication.member);
                return Ok(Some(Then::Continue));
            }
            absent.push(publication.member);
        }
        let ending = if !absent.is_empty() {
            let absent = lookup::listed(absent);
            Ending::finished(format!(
                "the volume has grown, and {absent} will follow on return"
            ))
        } else if disk.node_expansion_due {
            Ending::finished(
                "the volume has grown, and the node will follow when the disk is next published read-write",
            )
        } else {
            Ending::FINISHED
        };
        cx.close(ending).map(Some)
    }

    fn call(&self, cx: &mut Cx<'_, T>, facts: &Facts) -> Result<Option<(Step, Call)>> {
        let (intent, Self { size, on }) = (&cx.job.intent, *self);
        let disk = lookup::asset_of(cx.tx, intent)?;
        // An expansion ahead in the queue may have gone further.
        let size = disk.size.map_or(size, |now| now.max(size));
        if on == Side::Controller && facts.has(Capability::ExpandVolume) {
            // A teardown ahead in the queue stops short if somebody has since asked to publish.
            if !facts.has(Capability::OnlineExpansion) {
                let mut publications = lookup::publications(cx.tx, disk.at.id)?;
                publications.retain(Publication::stands);
                check_offline(&disk, publications.iter().flat_map(|p| p.holds.keys()))?;
            }
            let mut volume = lookup::volume_of(intent, &disk)?;
            (volume.access).set_flags(cx.env.catalog.flags_now(&disk.site.plugin, &disk.spec));
            return Ok(Some((Step::Expand, Call::Expand { volume, size })));
        }
        match node_expand::mounted(cx.tx, intent)? {
            Some((publication, slot)) if on == Side::Node || !publication.is_read_only(slot) => {
                let volume = lookup::mounted_volume(intent, &disk, &publication)?;
                Ok(Some(node_expand::call(&publication, slot, volume, size)))
            }
            Some(_) | None => refuse!(
                Reason::WrongState,
                "plugin {} expands only a published disk; publish {} read-write first",
                intent.site,
                disk.at
            ),
        }
    }

    /// The size is recorded even if the operation has meanwhile been cancelled.
    fn succeeded(&self, cx: &mut Cx<'_, T>, success: Success) -> Result<Then> {
        let Success { step, reply, .. } = success;
        let Reply::Expanded {
            size: reported,
            node_expansion_required: node_too,
        } = reply
        else {
            return Err(lookup::lacks(&cx.job.intent, "size in its reply"));
        };
        let (asked, mut disk) = (self.size, cx.asset()?);
        if step == Step::Expand {
            let facts = cx.env.host.facts(&disk.site.plugin);
            let node_can = facts.is_none_or(|facts| facts.has(Capability::NodeExpandVolume));
            // A replay finds the volume grown already, and may then say that nodes have nothing to do.
            let may_be_due = cx.job.intent.progress.doubt || disk.node_expansion_due;
            disk.node_expansion_due = node_can && (node_too || may_be_due);
            disk.node_expansion_guessed = disk.node_expansion_due && !node_too;
            if disk.node_expansion_due {
                node_expand::tell_nodes(cx.tx, &disk)?;
            }
        } else {
            // Where the first node's step is the expansion itself, the others follow that.
            if self.on == Side::Controller {
                node_expand::tell_nodes(cx.tx, &disk)?;
            }
            node_expand::succeeded(cx.tx, &cx.job.intent, &mut disk)?;
        }
        cx.job.next_step();

        // A node reports its file system, which is a little smaller than the volume.
        let size = reported.filter(|_| step == Step::Expand).unwrap_or(asked);
        disk.size = disk.size.max(Some(size));
        if step == Step::Expand && disk.size == Some(size) {
            disk.asked_size = Some(asked).filter(|it| *it < size);
        }
        if let Some(operation) = cx.job.operation() {
            operation.size = disk.size;
        }
        if step == Step::Expand && reported.is_some() {
            disk.may_hold = None;
        }
        disk.changed_at = cx.env.now;
        cx.tx.put(&disk)?;
        if let Some(object) = disk.object() {
            cx.tx.delete::<Finding>(&object.key())?;
        }
        if size < asked {
            let ending = Ending::failed(format!(
                "the plugin answered OK, but the volume holds {size} and not {asked}"
            ));
            return cx.close(ending);
        }
        cx.job.intent.work = Work::Expand(Self {
            on: Side::Node,
            ..*self
        });
        if cx.job.intent.operation.is_none() {
            return Ok(Then::Close);
        }
        if let Some(seen) = reported.filter(|it| step == Step::NodeExpand && *it < asked)
            && !(lookup::publications(cx.tx, disk.at.id)?.iter()).any(|it| it.must_grow)
        {
            return cx.close(Ending::finished(format!(
                "the volume has grown to {asked}, and the node reports {seen}; if that is the old size, the rest comes when the disk is next mounted"
            )));
        }
        Ok(Then::Continue)
    }

    fn failed(&self, cx: &mut Cx<'_, T>, failure: &FailedCall) -> Result<Then> {
        if self.on == Side::Node
            && let Some(then) = node_expand::failed(cx, failure)?
        {
            return Ok(then);
        }
        self.retry_or_withdraw(cx, failure)
    }

    fn withdraw(&self, cx: &mut Cx<'_, T>, ending: Ending) -> Result<Then> {
        if cx.job.may_have_taken_effect(cx.tx)? {
            let mut disk = cx.asset()?;
            disk.may_hold = disk.may_hold.max(Some(self.size));
            disk.changed_at = cx.env.now;
            cx.tx.put(&disk)?;
        }
        cx.give_up(ending)
    }
}

/// For a plugin that expands only a volume that is on no node.
fn check_offline<'a>(disk: &Asset, holders: impl Iterator<Item = &'a HolderName>) -> Result<()> {
    let mut holders = holders.peekable();
    if holders.peek().is_some() {
        refuse!(
            Reason::Held,
            "plugin {} does not advertise ONLINE expansion, and {} is held by {}; unpublish it first",
            disk.site,
            disk.at,
            lookup::listed(holders)
        );
    }
    Ok(())
}
