use csi::{
    ValidateVolumeCapabilitiesRequest as Validate, controller_service_capability::rpc::Type,
};

use super::*;

const UNLISTED: Option<Unlisted<'_>> = Some(Unlisted { listed: None });

fn asset(kind: &str) -> Asset {
    let record = serde_json::json!({
        "at": { "kind": kind, "name": "a", "id": uuid::Uuid::nil() },
        "site": { "plugin": "p" },
        "state": "ready",
        "created_by": { "id": "o" },
        "created_at": 0,
        "changed_at": 0,
        "backend_id": id(),
    });
    serde_json::from_value(record).unwrap()
}

fn volume(abnormal: bool) -> csi::ControllerGetVolumeResponse {
    csi::ControllerGetVolumeResponse {
        volume: Some(csi::Volume {
            volume_id: id().to_string(),
            capacity_bytes: 7,
            ..Default::default()
        }),
        status: Some(csi::controller_get_volume_response::VolumeStatus {
            volume_condition: Some(csi::VolumeCondition {
                abnormal,
                message: "odd".into(),
            }),
            ..Default::default()
        }),
    }
}

#[tokio::test]
async fn a_volume_is_absent_only_if_the_plugin_says_not_found() {
    let (host, disk) = (Host::new(), asset("disk"));
    let stub = host.stub("good");
    stub.advertise(&[Type::GetVolume.into()]);
    let plugin = host.connect().await;
    assert_eq!(
        plugin.look_up(&disk, &OWN_SECRETS, UNLISTED).await,
        Presence::Unsupported
    );
    stub.reply::<csi::ControllerGetVolumeRequest>(volume(false));
    assert_eq!(
        plugin.look_up(&disk, &OWN_SECRETS, UNLISTED).await,
        Presence::Present(Size::from_bytes(7))
    );

    stub.reply::<csi::ControllerGetVolumeRequest>(volume(true));
    assert_eq!(
        plugin.look_up(&disk, &OWN_SECRETS, UNLISTED).await,
        Presence::Unknown(Text::new("odd"))
    );
    stub.reply::<Validate>(Default::default());
    assert_eq!(
        plugin.look_up(&disk, &OWN_SECRETS, UNLISTED).await,
        Presence::Present(Size::from_bytes(7))
    );
    stub.answer::<Validate>(Answer::Status(Status::internal("not found")));
    assert!(matches!(
        plugin.look_up(&disk, &OWN_SECRETS, UNLISTED).await,
        Presence::Unknown(_)
    ));
    stub.answer::<Validate>(Answer::Status(Status::not_found("")));
    assert_eq!(
        plugin.look_up(&disk, &OWN_SECRETS, UNLISTED).await,
        Presence::Absent
    );
}

#[tokio::test]
async fn a_plugin_that_ignores_the_snapshot_filter_proves_no_absence() {
    let (host, snapshot) = (Host::new(), asset("snapshot"));
    let stub = host.stub("good");
    stub.advertise(&[Type::ListSnapshots.into()]);
    let plugin = host.connect().await;
    let look_up = async |listed: &[&str]| {
        let entry = |id: &&str| csi::list_snapshots_response::Entry {
            snapshot: Some(csi::Snapshot {
                snapshot_id: (*id).into(),
                ..Default::default()
            }),
        };
        stub.reply::<csi::ListSnapshotsRequest>(csi::ListSnapshotsResponse {
            entries: listed.iter().map(entry).collect(),
            next_token: String::new(),
        });
        plugin.look_up(&snapshot, &OWN_SECRETS, UNLISTED).await
    };
    assert_eq!(look_up(&["v"]).await, Presence::Present(None));
    assert_eq!(look_up(&[]).await, Presence::Absent);
    assert!(matches!(look_up(&["other"]).await, Presence::Unknown(_)));
}

#[tokio::test]
async fn validation_needs_a_confirmation_of_what_was_asked() {
    let host = Host::new();
    let stub = host.stub("good");
    stub.advertise(&[Type::GetVolume.into()]);
    stub.reply::<csi::ControllerGetVolumeRequest>(volume(false));
    let plugin = host.connect().await;
    let validate = async |confirmed: Option<Access>| {
        stub.reply::<Validate>(csi::ValidateVolumeCapabilitiesResponse {
            confirmed: confirmed.map(|access| {
                csi::validate_volume_capabilities_response::Confirmed {
                    volume_capabilities: vec![convert::capability(&access)],
                    ..Default::default()
                }
            }),
            message: String::new(),
        });
        let volume = Volume {
            id: id(),
            access: Access::default(),
            context: Map::new(),
        };
        let call = Call::Validate {
            volume,
            parameters: Map::new(),
            trial: host.path("trial"),
        };
        plugin.call(&call, &OWN_SECRETS).await
    };
    let block = Access {
        form: Form::Block,
        ..Access::default()
    };
    let reader = Access {
        mode: AccessMode::SingleNodeReaderOnly,
        ..Access::default()
    };
    for confirmed in [None, Some(block), Some(reader)] {
        assert!(matches!(
            validate(confirmed).await,
            Err(Failure::Plugin(Code::InvalidArgument, _))
        ));
    }
    let reply = validate(Some(Access::default())).await;
    assert!(matches!(reply, Ok(Reply::Exists(found)) if found.size == Size::from_bytes(7)));
}

#[tokio::test]
async fn a_publish_that_mounts_nothing_is_unusable_unless_configured() {
    let mut host = Host::new();
    let stub = host.stub("good");
    stub.reply::<csi::NodePublishVolumeRequest>(Default::default());
    let plugin = host.connect().await;
    let publish = Call::Publish {
        group: None,
        volume: Volume {
            id: id(),
            access: Access::default(),
            context: Map::new(),
        },
        publish_context: Map::new(),
        staging: None,
        target: host.path("disk/target"),
        read_only: false,
    };
    assert!(matches!(
        plugin.call(&publish, &OWN_SECRETS).await,
        Err(Failure::Unusable(_))
    ));
    assert!(host.path("disk").is_dir() && !host.path("disk/target").exists());
    host.config.verify_mounts = false;
    assert!(plugin.reconfigure(&host.config));
    assert!(matches!(
        plugin.call(&publish, &OWN_SECRETS).await,
        Ok(Reply::Done(None))
    ));
    host.config.endpoint = host.path("elsewhere");
    assert!(!plugin.reconfigure(&host.config));
}
