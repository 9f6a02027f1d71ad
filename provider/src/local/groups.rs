//! CSI's GroupController service. A group is no more than the snapshots whose records name it.

use std::{collections::BTreeSet, io};

use csi_proto::{self as csi, group_controller_service_capability as offer};
use tonic::{Request, Response};

use super::{
    Driver, Reply, Service, controller,
    error::{Result, fail},
    id::{Id, Stem},
    pool::{Draft, Image},
    request,
};
use crate::model::AssetKind::{Disk, Group, Snapshot};

#[tonic::async_trait]
impl csi::group_controller_server::GroupController for Service {
    async fn group_controller_get_capabilities(
        &self,
        _: Request<csi::GroupControllerGetCapabilitiesRequest>,
    ) -> Reply<csi::GroupControllerGetCapabilitiesResponse> {
        let r#type = offer::rpc::Type::CreateDeleteGetVolumeGroupSnapshot.into();
        let r#type = Some(offer::Type::Rpc(offer::Rpc { r#type }));
        let capabilities = vec![csi::GroupControllerServiceCapability { r#type }];
        Ok(Response::new(csi::GroupControllerGetCapabilitiesResponse {
            capabilities,
        }))
    }

    async fn create_volume_group_snapshot(
        &self,
        request: Request<csi::CreateVolumeGroupSnapshotRequest>,
    ) -> Reply<csi::CreateVolumeGroupSnapshotResponse> {
        let request = request.into_inner();
        let stem = Stem::of(Group, request::required("name", &request.name)?);
        request::required("source_volume_ids", &request.source_volume_ids.concat())?;
        let sources = request
            .source_volume_ids
            .iter()
            .map(|it| request::id(Disk, it));
        let sources = sources.collect::<Result<BTreeSet<_>>>()?;
        request::form(&[], &request.parameters)?;
        let about = Vec::from_iter(sources.iter().map(Id::stem).chain([stem]));
        self.run(about, move |driver| {
            let group_snapshot = describe(&driver.create_group(&request.name, &sources)?);
            Ok(csi::CreateVolumeGroupSnapshotResponse { group_snapshot })
        })
        .await
    }

    async fn delete_volume_group_snapshot(
        &self,
        request: Request<csi::DeleteVolumeGroupSnapshotRequest>,
    ) -> Reply<csi::DeleteVolumeGroupSnapshotResponse> {
        let id = request::any_id(Group, &request.get_ref().group_snapshot_id)?;
        self.run(id.as_ref().map(Id::stem), move |driver| {
            id.map_or(Ok(()), |id| driver.remove_group(&id))?;
            Ok(csi::DeleteVolumeGroupSnapshotResponse {})
        })
        .await
    }

    async fn get_volume_group_snapshot(
        &self,
        request: Request<csi::GetVolumeGroupSnapshotRequest>,
    ) -> Reply<csi::GetVolumeGroupSnapshotResponse> {
        let id = request::id(Group, &request.get_ref().group_snapshot_id)?;
        self.run([id.stem()], move |driver| {
            match describe(&driver.members(|it| *it == id)?) {
                None => fail!(NotFound, "there is no group snapshot {id}"),
                group_snapshot => Ok(csi::GetVolumeGroupSnapshotResponse { group_snapshot }),
            }
        })
        .await
    }
}

impl Driver {
    fn create_group(&self, name: &str, sources: &BTreeSet<Id>) -> Result<Vec<Image>> {
        let stem = Stem::of(Group, name);
        let made = self.members(|it| it.stem() == stem)?;
        if !made.is_empty() {
            if BTreeSet::from_iter(made.iter().filter_map(|it| it.record.source.clone()))
                != *sources
            {
                fail!(AlreadyExists, "a group has that name, and other sources");
            }
            return Ok(made);
        }
        let (group, mut pairs) = (stem.new_id(), Vec::new());
        for id in sources {
            let source = self.pool.locked(id)?;
            let draft =
                self.draft_snapshot(format!("{name}/{id}"), &source, Some(group.clone()))?;
            pairs.push((source, draft));
        }
        self.copy_to_snapshots(&Vec::from_iter(
            pairs.iter().map(|(from, to)| (from, &to.image)),
        ))?;
        // Until the last is committed, a draft tells the next start to remove those that are.
        let mut drafts = pairs.into_iter().map(|it| it.1);
        let made = drafts
            .by_ref()
            .map(Draft::commit)
            .collect::<Result<Vec<_>>>();
        if made.is_err() {
            self.remove_group(&group)?;
        }
        self.shared.notify_one();
        made
    }

    fn members(&self, is_group: impl Fn(&Id) -> bool) -> Result<Vec<Image>> {
        self.member_ids(is_group)?
            .iter()
            .map(|id| self.pool.image(id))
            .collect()
    }

    fn member_ids(&self, is_group: impl Fn(&Id) -> bool) -> io::Result<Vec<Id>> {
        let group_of = |id: &Id| self.pool.record(id).ok()?.group;
        Ok((self.pool.ids(Snapshot)?)
            .filter(|id| group_of(id).is_some_and(|it| is_group(&it)))
            .collect())
    }

    pub(super) fn remove_group(&self, group: &Id) -> io::Result<()> {
        (self.member_ids(|it| it == group)?.iter()).try_for_each(|id| self.pool.remove(id))
    }
}

fn describe(members: &[Image]) -> Option<csi::VolumeGroupSnapshot> {
    let snapshots = members
        .iter()
        .map(|it| controller::snapshot(&it.id, it.bytes, Some(&it.record)));
    let snapshots = Vec::from_iter(snapshots);
    let first = snapshots.first()?;
    Some(csi::VolumeGroupSnapshot {
        group_snapshot_id: first.group_snapshot_id.clone(),
        creation_time: first.creation_time,
        ready_to_use: true,
        snapshots,
    })
}
