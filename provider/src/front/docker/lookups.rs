//! Get, List and Capabilities, which no plugin can delay.
//!
//! Both engines take a failure for absence, whatever its text. Docker then drops what it knows
//! of the volume, and gives the next container an empty local one. So while the ledger cannot
//! be read, these answer with what was last known.
//!
//! Neither engine sends Create for a name that Get finds, so a disk that is being destroyed is absent.

use std::{collections::BTreeMap, pin::pin};

use serde_json::{Value, json};
use tokio::{sync::Notify, time::timeout};

use super::{
    Call, Failure, FrontEnd, Result, SHORT_WAIT, caller::MAKER, holder, if_found,
    last_known::Known, protocol::Endpoint, volumes::no_such_volume,
};
use crate::{
    engine::DiskView,
    model::{Asset, AssetName, AssetState},
};

/// The states of a volume whose record cannot be read, and of one that the ledger lacks.
const UNKNOWN: &str = "unknown";
const LOST: &str = "lost";

impl FrontEnd {
    pub(super) async fn describe(&self, name: &AssetName) -> Result<Value> {
        let fresh = async {
            let call = self.call(Endpoint::Get.max_wait()).await?;
            match if_found(call.get(name).await)? {
                Some(view) if view.disk.state != AssetState::Destroying => {
                    self.last_known.note(name);
                    Ok(call.volume(&view))
                }
                Some(_) | None => {
                    self.last_known.forget(name);
                    let lost = call.lost(name).await.ok_or_else(|| no_such_volume(name))?;
                    Ok(volume_json(name, Some(&lost), LOST))
                }
            }
        };
        let mut is_absent = false;
        let last_known = async {
            match self.last_known.one(name).await {
                Known::Volume(disk) => Some(volume_json(name, disk.as_deref(), UNKNOWN)),
                Known::Absent => {
                    is_absent = true;
                    None
                }
                Known::Unknown => None,
            }
        };
        match fresh_or(fresh, &Notify::new(), last_known).await {
            // Docker asks about its own new volumes too, which must not wait for our ledger.
            Err(failure) if is_absent || !failure.is_outage() => Err(failure),
            Err(Failure::Refused(why)) => Err(Failure::ExistenceUnknown(why)),
            described => described,
        }
    }

    /// As text, a volume takes a tenth of the memory.
    pub(super) async fn describe_all(&self) -> Result<Vec<String>> {
        let progress = Notify::new();
        let fresh = async {
            let call = self.call(Endpoint::List.max_wait()).await?;
            let mut lost = BTreeMap::new();
            if call.engine.has_lost_records() {
                let show = |name: &_, disk: Option<&_>| volume_json(name, disk, LOST).to_string();
                lost = self.last_known.all_lost(show).await;
            }
            let show = |view: &DiskView| {
                progress.notify_one();
                (view.disk.state != AssetState::Destroying).then(|| {
                    lost.remove(&view.disk.at.name);
                    call.volume(view).to_string()
                })
            };
            let mut volumes = call.list(show).await?;
            volumes.extend(lost.into_values());
            Ok(volumes)
        };
        let last_known = async {
            let show = |name: &_, disk: Option<&_>| volume_json(name, disk, UNKNOWN).to_string();
            Some(self.last_known.all(show).await?.into_values().collect())
        };
        fresh_or(fresh, &progress, last_known).await
    }

    /// Whether a name means the same volume on every host, whichever plugin is chosen.
    pub(super) fn is_global(&self) -> bool {
        let config =
            (self.gate.engine()).map_or_else(|_| self.initial_config.clone(), |it| it.config());
        let mut plugins = config.catalog.plugins.values();
        config.cluster.is_some() && plugins.all(|offer| offer.site.member.is_none())
    }
}

/// The ledger's answer, unless it is unavailable, or stalls for longer than Podman would wait.
async fn fresh_or<T>(
    fresh: impl Future<Output = Result<T>>,
    progress: &Notify,
    last_known: impl Future<Output = Option<T>>,
) -> Result<T> {
    let (mut fresh, mut last_known) = (pin!(fresh), pin!(last_known));
    let once_stalled = async {
        while timeout(SHORT_WAIT, progress.notified()).await.is_ok() {}
        (&mut last_known).await
    };
    let answer = tokio::select! {
        biased;
        answer = &mut fresh => answer,
        known = once_stalled => return match known {
            Some(known) => Ok(known),
            None => fresh.await,
        },
    };
    match answer {
        Err(failure) if failure.is_outage() => last_known.await.ok_or(failure),
        answer => answer,
    }
}

impl Call<'_> {
    /// Empty unless an engine has it mounted here.
    pub(super) fn mountpoint(&self, view: &DiskView) -> String {
        let path = (self.here(view))
            .and_then(|here| holder::of_engines(here).find_map(|holder| here.path_for(holder)));
        path.unwrap_or_default().to_string_lossy().into_owned()
    }

    fn volume(&self, view: &DiskView) -> Value {
        let disk = &view.disk;
        let holders = view.publications.iter().flat_map(|it| it.holds.keys());
        let mut volume = volume_json(&disk.at.name, Some(disk), &disk.state.to_string());
        volume["Mountpoint"] = self.mountpoint(view).into();
        volume["Status"]["holders"] = json!(holders.collect::<Vec<_>>());
        volume
    }
}

/// All but its mounts, so that no path comes from anywhere but the ledger.
fn volume_json(name: &AssetName, disk: Option<&Asset>, state: &str) -> Value {
    let Some(disk) = disk else {
        return json!({ "Name": name, "Mountpoint": "", "Status": { "state": state } });
    };
    json!({
        "Name": name,
        "Mountpoint": "",
        "CreatedAt": disk.created_at.to_string(),
        "Status": {
            "state": state,
            "plugin": disk.site.plugin,
            "profile": disk.spec.profile,
            "made_by": disk.annotations.get(MAKER),
            "volume_id": disk.backend_id,
            // Go would show a number this large with an exponent.
            "size": disk.size.map(|size| size.to_string()),
        },
    })
}
