//! The calls that create a disk or a snapshot, and what becomes of one that nobody wants any more.

use super::{directories, group, leftover, order, record};
use crate::{
    model::{
        Asset, AssetState, Call, ClaimState, Description, Facts, Intent, Item, NextAttempt, Object,
        Order, Quirks, Read, Reason, Record, Result, Stall, Step, Work, Write, refuse,
    },
    rules::core::{
        Abilities, Cx, Decision, Ending, Env, Kind, Seen, Success, Then, claims, lookup,
    },
};

impl<T: Write> Kind<T> for Order {
    fn check_plugin(&self, _: &T, _: &Intent, plugin: &Abilities<'_>) -> Result<()> {
        order::capabilities(self)
            .into_iter()
            .try_for_each(|it| plugin.need(it))
    }

    fn check_safety(&self, tx: &T, _: &Env<'_>, intent: &Intent, quirks: &Quirks) -> Result<()> {
        if !intent.progress.doubt {
            directories::check_order(quirks, self)?;
            return directories::check_not_nested(tx, quirks, &intent.site, self);
        }
        if let Some(object) = directories::taken_over(tx, quirks, intent)? {
            refuse!(
                Reason::VolumeTaken,
                "an operator has taken over {object}, and another attempt would overwrite it"
            );
        }
        directories::check_order(quirks, self)
    }

    /// While no attempt can have made anything, a create follows the driver and the configuration.
    fn prepare(&self, cx: &mut Cx<'_, T>, seen: &mut Seen<'_>) -> Result<Option<Decision>> {
        let (Some(facts), intent) = (seen.facts, &mut cx.job.intent) else {
            return Ok(None);
        };
        let (plugin, profile) = (&intent.site.plugin, intent.profile.as_ref());
        let secrets = cx.env.catalog.secrets_now(plugin, profile);
        // So that correcting a mistyped secrets_file gets the create going.
        let has_other_secrets = secrets != intent.secrets
            && self.source().is_none()
            && !intent.progress.doubt
            && profile.is_none_or(|name| cx.env.catalog.profiles.contains_key(name));
        if !self.provisional && !has_other_secrets {
            return Ok(None);
        }
        let (mut order, mut asset) = (self.clone(), lookup::asset_of(cx.tx, intent)?);
        if has_other_secrets {
            (asset.spec.secrets, intent.secrets) = (secrets.clone(), secrets);
        }
        if order.provisional {
            order::fit(cx.env, Some(facts.quirks()), &mut order, &mut asset)?;
            // While it is still known never to have been sent, so that no leftover follows.
            directories::check_order(facts.quirks(), &order)?;
        }
        intent.work = Work::Create(order);
        if let Some(operation) = cx.job.operation() {
            operation.csi_name = asset.csi_name.clone();
        }
        cx.tx.put(&asset)?;
        Ok(Some(Decision::Moved(Then::Continue)))
    }

    fn call(&self, cx: &mut Cx<'_, T>, facts: &Facts) -> Result<Option<(Step, Call)>> {
        Ok((cx.job.intent.work.as_create_mut()).map(|order| order::call(order, facts)))
    }

    fn succeeded(&self, cx: &mut Cx<'_, T>, success: Success) -> Result<Then> {
        let sent_at = success.sent_at;
        let made = success.description(&cx.job.intent)?;
        let mut asset = cx.asset()?;

        let object = Object::new(&asset.site, asset.at.kind, made.id.clone());
        let claim = claims::get(cx.tx, &object)?;
        match claim.as_ref().map(|claim| &claim.state) {
            Some(ClaimState::Held(holder)) if holder.id != asset.at.id => {
                let holder = lookup::name(cx.tx, *holder);
                let ending = Ending::failed(format!(
                    "the plugin answered with {object}, which belongs to {holder}; nothing was deleted"
                ));
                release_id(cx.tx, &asset)?;
                return record::discard(cx, &asset, ending);
            }
            Some(ClaimState::Deleting(_)) => return Ok(leftover::ask_again(cx, &object)),
            Some(ClaimState::Deleted(at)) if (sent_at..=cx.env.now).contains(at) => {
                return Ok(leftover::ask_again(cx, &object));
            }
            Some(_) | None => {}
        }

        // The id is saved before anything is said against the volume.
        if asset.backend_id.as_ref() != Some(&made.id) {
            let spared = claim.is_some_and(|claim| claim.spared);
            take_id(cx.tx, cx.env, &cx.job.intent, &mut asset, &object, spared)?;
        }
        claims::set_members(cx.tx, &object, made.member_ids())?;
        if let Some(operation) = cx.job.operation() {
            operation.backend_id = asset.backend_id.clone();
        }
        cx.job.intent.progress.doubt = false;
        if let Some(defect) =
            defect(cx.tx, self, &made).or(group::defect(cx.tx, &object, self, &made)?)
        {
            let ending = Ending::failed(format!("the plugin made {object}, but {defect}"));
            return abandon(cx, &asset, ending);
        }
        if !made.ready {
            cx.tx.put(&asset)?;
            cx.note("the snapshot is cut, but not ready to use");
            let polls = cx.job.intent.progress.failures.saturating_add(1);
            cx.job.next_step();
            cx.job.intent.progress.failures = polls;
            return Ok(cx.back_off());
        }
        asset.set_state(AssetState::Ready, cx.env.now);
        group::record_members(cx, &mut asset, self, &made)?;
        asset.size = made.size.or(asset.size);
        asset.context = made.context;
        asset.topology = made.topology;
        let (order, stalled_at) = (self.clone(), cx.job.intent.progress.stalled_at);
        asset.stall = stalled_at.map(|at| Box::new(Stall { order, at }));
        cx.tx.put(&asset)?;
        cx.finish()
    }

    fn withdraw(&self, cx: &mut Cx<'_, T>, ending: Ending) -> Result<Then> {
        let asset = cx.asset()?;
        let then = abandon(cx, &asset, ending)?;
        // A create that we give up on has just failed: do not replay it at once.
        let progress = &cx.job.intent.progress;
        let just_failed =
            progress.patience_from.is_some() && progress.next_attempt == NextAttempt::Now;
        Ok(match then == Then::Continue && just_failed {
            true => cx.back_off(),
            false => then,
        })
    }

    fn inherit(&self, cx: &mut Cx<'_, T>) {
        cx.job.intent.progress.stalled_at = Some(cx.env.now);
    }
}

fn defect(tx: &impl Read, order: &Order, made: &Description) -> Option<String> {
    let Item::Volume { size, source, .. } = &order.item else {
        return None;
    };
    if let Some(actual) = made.size.filter(|actual| actual < size) {
        return Some(format!("it holds {actual} and not the {size} asked for"));
    }
    let ignored = source
        .as_ref()
        .filter(|source| made.source.as_ref() != Some(&source.id));
    ignored.map(|source| {
        format!(
            "does not say that it was filled from {}",
            lookup::name(tx, source.asset)
        )
    })
}

/// Gives the asset an id in place of any that it had. The caller writes the asset.
pub fn take_id(
    tx: &mut impl Write,
    env: &Env<'_>,
    intent: &Intent,
    asset: &mut Asset,
    object: &Object,
    spared: bool,
) -> Result<()> {
    release_id(tx, asset)?;
    let earlier = asset.backend_id.replace(object.id.clone());
    if let Some(earlier) = earlier.filter(|_| asset.scratch) {
        leftover::delete_duplicate(tx, env, intent, earlier)?;
    }
    claims::put(tx, object, ClaimState::Held(asset.at.key()), spared)
}

/// A plugin that gives two ids for one name leaves the first to be reported as untracked.
fn release_id(tx: &mut impl Write, asset: &Asset) -> Result<()> {
    asset.object().map_or(Ok(()), |object| {
        claims::change(tx, &object, ClaimState::Released, |claim| {
            claim.secrets = asset.spec.secrets.clone();
        })
    })
}

/// Ends a create that nobody wants any more. If it may have made something, it becomes a leftover.
pub fn abandon(cx: &mut Cx<'_, impl Write>, asset: &Asset, ending: Ending) -> Result<Then> {
    let is_unsent = cx.job.intent.work.order().is_some_and(|it| it.provisional);
    if asset.backend_id.is_none() && (is_unsent || !cx.job.may_have_taken_effect(cx.tx)?) {
        return record::discard(cx, asset, ending);
    }
    cx.tx.delete::<Asset>(&asset.key())?;
    leftover::open(cx, asset, ending)
}
