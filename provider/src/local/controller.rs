//! CSI's Controller service.

use csi_proto::{
    self as csi, controller_service_capability as offer, list_snapshots_response,
    list_volumes_response, validate_volume_capabilities_response::Confirmed,
    volume_content_source as content,
};
use tonic::{Request, Response};

use super::{
    Driver, Reply, Service,
    error::{Error, Result, fail},
    id::{Id, Stem},
    pool::{Image, Part, Record},
    request::{self, Range},
    volumes::Order,
};
use crate::model::AssetKind::{self, Disk, Snapshot};

#[tonic::async_trait]
impl csi::controller_server::Controller for Service {
    async fn controller_get_capabilities(
        &self,
        _: Request<csi::ControllerGetCapabilitiesRequest>,
    ) -> Reply<csi::ControllerGetCapabilitiesResponse> {
        use offer::rpc::Type::*;
        let offers = [
            CreateDeleteVolume,
            ListVolumes,
            GetVolume,
            GetCapacity,
            CreateDeleteSnapshot,
            ListSnapshots,
            CloneVolume,
            ExpandVolume,
            SingleNodeMultiWriter,
        ];
        let capabilities = offers.map(|it| csi::ControllerServiceCapability {
            r#type: Some(offer::Type::Rpc(offer::Rpc { r#type: it.into() })),
        });
        Ok(Response::new(csi::ControllerGetCapabilitiesResponse {
            capabilities: capabilities.into(),
        }))
    }

    async fn create_volume(
        &self,
        request: Request<csi::CreateVolumeRequest>,
    ) -> Reply<csi::CreateVolumeResponse> {
        let order = order(request.into_inner())?;
        let source = order.source.as_ref().filter(|it| it.kind() == Disk);
        let about = [Some(Stem::of(Disk, &order.name)), source.map(Id::stem)];
        self.run(about.into_iter().flatten(), move |driver| {
            let made = driver.create_volume(order)?;
            let volume = Some(volume(&made.id, made.bytes, Some(&made.record)));
            Ok(csi::CreateVolumeResponse { volume })
        })
        .await
    }

    async fn delete_volume(
        &self,
        request: Request<csi::DeleteVolumeRequest>,
    ) -> Reply<csi::DeleteVolumeResponse> {
        let id = request::any_id(Disk, &request.get_ref().volume_id)?;
        self.run(id.as_ref().map(Id::stem), move |driver| {
            id.map_or(Ok(()), |id| driver.delete_volume(&id))?;
            Ok(csi::DeleteVolumeResponse {})
        })
        .await
    }

    async fn controller_expand_volume(
        &self,
        request: Request<csi::ControllerExpandVolumeRequest>,
    ) -> Reply<csi::ControllerExpandVolumeResponse> {
        let request = request.into_inner();
        if request.capacity_range.is_none() {
            fail!(InvalidArgument, "capacity_range is required");
        }
        let range = Range::new(request.capacity_range)?;
        let id = request::id(Disk, &request.volume_id)?;
        self.run([id.stem()], move |driver| {
            Ok(csi::ControllerExpandVolumeResponse {
                capacity_bytes: driver.expand_volume(&id, range)?.cast_signed(),
                node_expansion_required: true,
            })
        })
        .await
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<csi::ValidateVolumeCapabilitiesRequest>,
    ) -> Reply<csi::ValidateVolumeCapabilitiesResponse> {
        let request = request.into_inner();
        check_capabilities(&request.volume_capabilities)?;
        let id = request::id(Disk, &request.volume_id)?;
        self.run([], move |driver| {
            let image = driver.pool.image(&id)?;
            let conflict = request::form(&request.volume_capabilities, &request.parameters)
                .map_or_else(|why| Some(why.to_string()), |form| form.conflict(&image));
            Ok(csi::ValidateVolumeCapabilitiesResponse {
                confirmed: conflict.is_none().then(|| Confirmed {
                    volume_context: request.volume_context,
                    volume_capabilities: request.volume_capabilities,
                    parameters: request.parameters,
                    ..Default::default()
                }),
                message: conflict.unwrap_or_default(),
            })
        })
        .await
    }

    async fn controller_get_volume(
        &self,
        request: Request<csi::ControllerGetVolumeRequest>,
    ) -> Reply<csi::ControllerGetVolumeResponse> {
        let id = request::id(Disk, &request.get_ref().volume_id)?;
        self.run([], move |driver| match driver.describe(&id)? {
            Some((bytes, record)) => Ok(csi::ControllerGetVolumeResponse {
                volume: Some(volume(&id, bytes, record.as_ref())),
                status: Some(Default::default()),
            }),
            None => fail!(NotFound, "there is no volume {id}"),
        })
        .await
    }

    async fn list_volumes(
        &self,
        request: Request<csi::ListVolumesRequest>,
    ) -> Reply<csi::ListVolumesResponse> {
        let request = request.into_inner();
        self.run([], move |driver| {
            let entry = |id: &Id, bytes, record: Option<&Record>| {
                let volume = Some(volume(id, bytes, record));
                Some(list_volumes_response::Entry {
                    volume,
                    status: None,
                })
            };
            let (entries, next_token) =
                driver.page(Disk, &request.starting_token, request.max_entries, entry)?;
            Ok(csi::ListVolumesResponse {
                entries,
                next_token,
            })
        })
        .await
    }

    async fn get_capacity(
        &self,
        request: Request<csi::GetCapacityRequest>,
    ) -> Reply<csi::GetCapacityResponse> {
        let request = request.into_inner();
        self.run([], move |driver| {
            let bytes = match request::form(&request.volume_capabilities, &request.parameters) {
                Ok(_) => driver.space.available(&driver.pool)?,
                Err(_) => 0,
            };
            let bytes = bytes.try_into().unwrap_or(i64::MAX);
            Ok(csi::GetCapacityResponse {
                available_capacity: bytes,
                maximum_volume_size: Some(bytes),
                minimum_volume_size: None,
            })
        })
        .await
    }

    async fn create_snapshot(
        &self,
        request: Request<csi::CreateSnapshotRequest>,
    ) -> Reply<csi::CreateSnapshotResponse> {
        let request = request.into_inner();
        let stem = Stem::of(Snapshot, request::required("name", &request.name)?);
        let source = request::id(Disk, &request.source_volume_id)?;
        request::form(&[], &request.parameters)?;
        self.run([stem, source.stem()], move |driver| {
            let Image {
                id, bytes, record, ..
            } = &driver.create_snapshot(request.name, &source)?;
            let snapshot = Some(snapshot(id, *bytes, Some(record)));
            Ok(csi::CreateSnapshotResponse { snapshot })
        })
        .await
    }

    async fn delete_snapshot(
        &self,
        request: Request<csi::DeleteSnapshotRequest>,
    ) -> Reply<csi::DeleteSnapshotResponse> {
        let id = request::any_id(Snapshot, &request.get_ref().snapshot_id)?;
        self.run(id.as_ref().map(Id::stem), move |driver| {
            id.map_or(Ok(()), |id| driver.delete_snapshot(&id))?;
            Ok(csi::DeleteSnapshotResponse {})
        })
        .await
    }

    async fn list_snapshots(
        &self,
        request: Request<csi::ListSnapshotsRequest>,
    ) -> Reply<csi::ListSnapshotsResponse> {
        let request = request.into_inner();
        self.run([], move |driver| {
            let entry = |id: &Id, bytes, record: Option<&Record>| {
                let it = snapshot(id, bytes, record);
                let fits = |wanted: &str, has: &str| wanted.is_empty() || wanted == has;
                (fits(&request.snapshot_id, &it.snapshot_id)
                    && fits(&request.source_volume_id, &it.source_volume_id))
                .then_some(list_snapshots_response::Entry { snapshot: Some(it) })
            };
            let (entries, next_token) = driver.page(
                Snapshot,
                &request.starting_token,
                request.max_entries,
                entry,
            )?;
            Ok(csi::ListSnapshotsResponse {
                entries,
                next_token,
            })
        })
        .await
    }
}

impl Driver {
    /// Its size and its record. One whose record is damaged still exists.
    fn describe(&self, id: &Id) -> Result<Option<(u64, Option<Record>)>> {
        let image = self.pool.metadata(id, Part::Image)?;
        Ok(image.map(|it| (it.len(), self.pool.record(id).ok())))
    }

    /// The token is the next id, so it stays good whatever is created or deleted meanwhile.
    fn page<T>(
        &self,
        kind: AssetKind,
        token: &str,
        most: i32,
        entry: impl Fn(&Id, u64, Option<&Record>) -> Option<T>,
    ) -> Result<(Vec<T>, String)> {
        let first = Id::parse(kind, token);
        if first.is_none() && !token.is_empty() {
            fail!(Aborted, "starting_token is not one of ours; start again");
        }
        let Ok(most) = usize::try_from(most) else {
            fail!(InvalidArgument, "max_entries cannot be negative");
        };
        let mut entries = Vec::new();
        for id in (self.pool.ids(kind)?).filter(|id| Some(id) >= first.as_ref()) {
            let found = self.describe(&id)?;
            match found.and_then(|(bytes, record)| entry(&id, bytes, record.as_ref())) {
                Some(_) if most > 0 && entries.len() == most => {
                    return Ok((entries, id.to_string()));
                }
                found => entries.extend(found),
            }
        }
        Ok((entries, String::new()))
    }
}

fn check_capabilities(capabilities: &[csi::VolumeCapability]) -> Result<()> {
    if capabilities.is_empty() {
        fail!(InvalidArgument, "volume_capabilities is required");
    }
    Ok(())
}

fn order(request: csi::CreateVolumeRequest) -> Result<Order, Error> {
    request::required("name", &request.name)?;
    check_capabilities(&request.volume_capabilities)?;
    if !request.mutable_parameters.is_empty() {
        fail!(
            InvalidArgument,
            "the local driver has no mutable parameters"
        );
    }
    Ok(Order {
        form: request::form(&request.volume_capabilities, &request.parameters)?,
        range: Range::new(request.capacity_range)?,
        source: match request.volume_content_source.and_then(|it| it.r#type) {
            Some(content::Type::Snapshot(it)) => Some(request::id(Snapshot, &it.snapshot_id)?),
            Some(content::Type::Volume(it)) => Some(request::id(Disk, &it.volume_id)?),
            None => None,
        },
        name: request.name,
    })
}

fn volume(id: &Id, bytes: u64, record: Option<&Record>) -> csi::Volume {
    let source = |id: &Id| match id.kind() {
        Disk => content::Type::Volume(content::VolumeSource {
            volume_id: id.to_string(),
        }),
        Snapshot | AssetKind::Group => content::Type::Snapshot(content::SnapshotSource {
            snapshot_id: id.to_string(),
        }),
    };
    let source = record.and_then(|it| it.source.as_ref()).map(source);
    csi::Volume {
        volume_id: id.to_string(),
        capacity_bytes: bytes.cast_signed(),
        content_source: source.map(|it| csi::VolumeContentSource { r#type: Some(it) }),
        ..Default::default()
    }
}

pub(super) fn snapshot(id: &Id, bytes: u64, record: Option<&Record>) -> csi::Snapshot {
    let source = record.and_then(|it| it.source.as_ref());
    csi::Snapshot {
        snapshot_id: id.to_string(),
        source_volume_id: source.map(Id::to_string).unwrap_or_default(),
        size_bytes: bytes.cast_signed(),
        creation_time: record.map(|it| prost_types::Timestamp {
            seconds: it.created.as_second(),
            nanos: it.created.subsec_nanosecond(),
        }),
        ready_to_use: true,
        group_snapshot_id: record
            .and_then(|it| it.group.as_ref())
            .map(Id::to_string)
            .unwrap_or_default(),
        ..Default::default()
    }
}
