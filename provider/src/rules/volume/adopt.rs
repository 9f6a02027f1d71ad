//! Adopting a volume that the plugin already has.

use super::{directories, parameters, record, spec};
use crate::{
    model::{
        AdoptDisk, Adoption, Asset, AssetKind, AssetState, Call, Capability, ClaimState,
        Difference, Facts, Finding, Intent, KEY, Map, Object, Quirks, Read, Reason, Result, Step,
        Text, Work, Write, refuse,
    },
    rules::core::{
        Abilities, Admission, Cx, Ending, Env, Job, Kind, Start, Success, Then, claims, lookup,
    },
};

pub fn start(cx: &mut Admission<'_, impl Write>, request: &AdoptDisk) -> Result<Start> {
    if let Some(earlier) = record::same_name(cx, AssetKind::Disk, &request.name)? {
        return Ok(earlier);
    }
    parameters::check_map("context", &request.context)?;
    let (site, spec, _) = spec::resolve(cx.env, &request.choice, &Map::new(), None)?;
    let object = Object::new(&site, AssetKind::Disk, request.volume_id.clone());
    claims::check_free(cx.tx, &object)?;
    claims::check_not_stranded(cx.tx, cx.env, &object)?;

    let disk = Asset {
        context: request.context.clone(),
        protected: true,
        ..record::new(cx, AssetKind::Disk, &request.name, site, spec)
    };
    cx.operation.backend_id = Some(object.id.clone());
    cx.tx.put(&disk)?;
    let volume_id = object.id;
    Ok(Job::first(cx.env, &disk, Work::Adopt(Adoption { volume_id })).into())
}

impl<T: Write> Kind<T> for Adoption {
    fn check_plugin(&self, _: &T, _: &Intent, plugin: &Abilities<'_>) -> Result<()> {
        match plugin.has(Capability::NodeService) {
            true => Ok(()),
            false => plugin.need(Capability::ControllerService),
        }
    }

    fn check_safety(&self, tx: &T, _: &Env<'_>, intent: &Intent, quirks: &Quirks) -> Result<()> {
        let asset = lookup::asset_of(tx, intent)?;
        if let Some(key) = quirks.connection_key {
            check_own_connection(tx, &asset, key)?;
        }
        let Some(layout) = quirks.layout else {
            return Ok(());
        };
        let object = Object::new(&asset.site, asset.at.kind, self.volume_id.clone());
        directories::check_adoption(tx, layout, &object, &asset.context)
    }

    fn without_call(&self, cx: &mut Cx<'_, T>) -> Result<Option<Then>> {
        Ok(cx.job.intent.operation.is_none().then_some(Then::Close))
    }

    fn call(&self, cx: &mut Cx<'_, T>, _: &Facts) -> Result<Option<(Step, Call)>> {
        let disk = cx.asset()?;
        let call = Call::Validate {
            volume: disk.volume(self.volume_id.clone()),
            trial: cx.env.catalog.mount_root.join(disk.at.id.to_string()),
            parameters: disk.spec.parameters,
        };
        Ok(Some((Step::Validate, call)))
    }

    /// The claim is taken only now, so a delete that got in first wins and the adoption fails.
    fn succeeded(&self, cx: &mut Cx<'_, T>, success: Success) -> Result<Then> {
        if cx.job.intent.operation.is_none() {
            return Ok(Then::Close);
        }
        let found = success.description(&cx.job.intent)?;
        let mut disk = cx.asset()?;
        let object = Object::new(&disk.site, AssetKind::Disk, self.volume_id.clone());
        let claim = claims::get(cx.tx, &object)?;
        let obstacle = match claim.as_ref().map(|claim| &claim.state) {
            Some(ClaimState::Deleted(at))
                if (cx.job.intent.created_at..=cx.env.now).contains(at) =>
            {
                Some(format!("{object} has just been deleted"))
            }
            _ => claims::check_free(cx.tx, &object)
                .err()
                .map(|refusal| refusal.to_string()),
        };
        if let Some(obstacle) = obstacle {
            return record::discard(cx, &disk, Ending::failed(obstacle));
        }

        let finding = cx.tx.get::<Finding>(&object.key())?;
        let listed_size = match finding.map(|it| it.difference) {
            Some(Difference::Untracked { size } | Difference::Unsettled { size }) => size,
            _ => None,
        };
        claims::put(cx.tx, &object, ClaimState::Held(disk.at.key()), true)?;
        disk.set_state(AssetState::Ready, cx.env.now);
        disk.backend_id = Some(object.id);
        disk.size = found.size.or(listed_size);
        disk.topology = found.topology;
        disk.context = found.context.into_iter().chain(disk.context).collect();
        cx.tx.put(&disk)?;
        if let Some(operation) = cx.job.operation().filter(|_| found.unproven) {
            operation.message = Some(Text::new(
                "the plugin cannot say whether this volume exists; publish the disk and look at it before you rely on it",
            ));
        }
        cx.finish()
    }

    fn withdraw(&self, cx: &mut Cx<'_, T>, ending: Ending) -> Result<Then> {
        // If it was cancelled while its call was under way, its record has gone already.
        if cx.job.intent.operation.is_some() {
            let disk = cx.asset()?;
            let _ = record::discard(cx, &disk, ending)?;
        }
        Ok(cx.job.close_when_idle())
    }
}

/// Across plugins too, since they share the node's connections.
fn check_own_connection(tx: &impl Read, disk: &Asset, key: &str) -> Result<()> {
    let Some(value) = disk.context.get(key) else {
        return Ok(());
    };
    tx.each(KEY, "", |other: Asset| {
        if other.at.id != disk.at.id && other.context.get(key) == Some(value) {
            refuse!(
                Reason::InUse,
                "{} has the same {key}, and this driver would disconnect both when either is unpublished; give each volume its own {key}",
                other.at
            );
        }
        Ok(())
    })
}
