//! The calls that create a disk or a snapshot, and what becomes of one that nobody wants any more.

use super::{directories, leftover, order, record};
use crate::{
    model::{
        Asset, AssetState, Call, ClaimState, Description, Facts, Intent, Item, NextAttempt, Object,
        Order, Quirks, Read, Reason, Record, Result, Stall, Step, Work, Write, refuse,
    },
    rules::core::{
        Abilities, Decision, Ending, Env, Job, Kind, Seen, Success, Then, claims, lookup,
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
    fn prepare(
        &self,
        tx: &mut T,
        env: &Env<'_>,
        job: &mut Job,
        seen: &mut Seen<'_>,
    ) -> Result<Option<Decision>> {
        let (Some(facts), intent) = (seen.facts, &mut job.intent) else {
            return Ok(None);
        };
        let (plugin, profile) = (&intent.site.plugin, intent.profile.as_ref());
        let secrets = env.catalog.secrets_now(plugin, profile);
        // So that correcting a mistyped secrets_file gets the create going.
        let has_other_secrets = secrets != intent.secrets
            && self.source().is_none()
            && !intent.progress.doubt
            && profile.is_none_or(|name| env.catalog.profiles.contains_key(name));
        if !self.provisional && !has_other_secrets {
            return Ok(None);
        }
        let (mut order, mut asset) = (self.clone(), lookup::asset_of(tx, intent)?);
        if has_other_secrets {
            (asset.spec.secrets, intent.secrets) = (secrets.clone(), secrets);
        }
        if order.provisional {
            order::fit(env, Some(facts.quirks()), &mut order, &mut asset)?;
            // While it is still known never to have been sent, so that no leftover follows.
            directories::check_order(facts.quirks(), &order)?;
        }
        intent.work = Work::Create(order);
        if let Some(operation) = job.operation() {
            operation.csi_name = asset.csi_name.clone();
        }
        tx.put(&asset)?;
        Ok(Some(Decision::Moved(Then::Continue)))
    }

    fn call(
        &self,
        _: &mut T,
        _: &Env<'_>,
        job: &mut Job,
        facts: &Facts,
    ) -> Result<Option<(Step, Call)>> {
        Ok((job.intent.work.as_create_mut()).map(|order| order::call(order, facts)))
    }

    fn succeeded(
        &self,
        tx: &mut T,
        env: &Env<'_>,
        job: &mut Job,
        success: Success,
    ) -> Result<Then> {
        let sent_at = success.sent_at;
        let made = success.description(&job.intent)?;
        let mut asset = lookup::asset_of(tx, &job.intent)?;

        let object = Object {
            site: asset.site.clone(),
            kind: asset.at.kind,
            id: made.id.clone(),
        };
        let claim = claims::get(tx, &object)?;
        match claim.as_ref().map(|claim| &claim.state) {
            Some(ClaimState::Held(holder)) if holder.id != asset.at.id => {
                let holder = lookup::name(tx, *holder);
                let ending = Ending::failed(format!(
                    "the plugin answered with {object}, which belongs to {holder}; nothing was deleted"
                ));
                release_id(tx, &asset)?;
                return record::discard(tx, env, job, &asset, ending);
            }
            Some(ClaimState::Deleting(_)) => return Ok(leftover::ask_again(env, job, &object)),
            Some(ClaimState::Deleted(at)) if (sent_at..=env.now).contains(at) => {
                return Ok(leftover::ask_again(env, job, &object));
            }
            Some(_) | None => {}
        }

        // The id is saved before anything is said against the volume.
        if asset.backend_id.as_ref() != Some(&made.id) {
            release_id(tx, &asset)?;
            if let Some(earlier) = asset.backend_id.clone().filter(|_| asset.scratch) {
                leftover::delete_duplicate(tx, env, &job.intent, earlier)?;
            }
            claims::put(
                tx,
                &object,
                ClaimState::Held(asset.at.key()),
                claim.is_some_and(|claim| claim.spared),
            )?;
        }
        asset.backend_id = Some(made.id.clone());
        if let Some(operation) = job.operation() {
            operation.backend_id = asset.backend_id.clone();
        }
        job.intent.progress.doubt = false;
        if let Some(defect) = defect(tx, self, &made) {
            return abandon(
                tx,
                env,
                job,
                &asset,
                Ending::failed(format!("the plugin made {object}, but {defect}")),
            );
        }
        if !made.ready {
            tx.put(&asset)?;
            job.note(env, "the snapshot is cut, but not ready to use");
            let polls = job.intent.progress.failures.saturating_add(1);
            job.next_step();
            job.intent.progress.failures = polls;
            return Ok(job.back_off(env));
        }
        asset.set_state(AssetState::Ready, env.now);
        asset.size = made.size.or(asset.size);
        asset.context = made.context;
        asset.topology = made.topology;
        asset.stall = job.intent.progress.stalled_at.map(|at| {
            Box::new(Stall {
                order: self.clone(),
                at,
            })
        });
        tx.put(&asset)?;
        job.finish(tx, env)
    }

    fn withdraw(&self, tx: &mut T, env: &Env<'_>, job: &mut Job, ending: Ending) -> Result<Then> {
        let asset = lookup::asset_of(tx, &job.intent)?;
        let then = abandon(tx, env, job, &asset, ending)?;
        // A create that we give up on has just failed: do not replay it at once.
        let progress = &job.intent.progress;
        let just_failed =
            progress.patience_from.is_some() && progress.next_attempt == NextAttempt::Now;
        Ok(match then == Then::Continue && just_failed {
            true => job.back_off(env),
            false => then,
        })
    }

    fn inherit(&self, env: &Env<'_>, job: &mut Job) {
        job.intent.progress.stalled_at = Some(env.now);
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

/// A plugin that gives two ids for one name leaves the first to be reported as untracked.
fn release_id(tx: &mut impl Write, asset: &Asset) -> Result<()> {
    asset.object().map_or(Ok(()), |object| {
        claims::change(tx, &object, ClaimState::Released, |claim| {
            claim.secrets = asset.spec.secrets.clone();
        })
    })
}

/// Ends a create that nobody wants any more. If it may have made something, it becomes a leftover.
pub fn abandon(
    tx: &mut impl Write,
    env: &Env<'_>,
    job: &mut Job,
    asset: &Asset,
    ending: Ending,
) -> Result<Then> {
    let is_unsent = job
        .intent
        .work
        .order()
        .is_some_and(|order| order.provisional);
    if asset.backend_id.is_none() && (is_unsent || !job.may_have_taken_effect(tx)?) {
        return record::discard(tx, env, job, asset, ending);
    }
    tx.delete::<Asset>(&asset.key())?;
    leftover::open(tx, env, job, asset, ending)
}
