use std::fs;

use csi_proto::{volume_content_source as content, *};
use fake_plugin::{Capability, Code, Deleter, Fault, Quirk, Rpc, digest};

use crate::harness::{MIB, Plugin, at_least, code, volume};

fn copy_of(name: &str, source: content::Type) -> CreateVolumeRequest {
    CreateVolumeRequest {
        volume_content_source: Some(VolumeContentSource {
            r#type: Some(source),
        }),
        ..volume(name)
    }
}

fn clone_of(name: &str, id: &str) -> CreateVolumeRequest {
    copy_of(
        name,
        content::Type::Volume(content::VolumeSource {
            volume_id: id.into(),
        }),
    )
}

fn file_in(plugin: &Plugin, id: &str) -> std::path::PathBuf {
    let state = plugin.control.state().unwrap();
    state
        .volume(id)
        .unwrap()
        .data_path
        .as_ref()
        .unwrap()
        .join("file")
}

#[tokio::test]
async fn a_name_gives_one_volume_until_it_is_deleted() {
    let plugin = Plugin::start(&[]);
    let id = plugin.create("a").await.unwrap();
    assert_eq!(plugin.create("a").await.unwrap(), id);
    let larger = CreateVolumeRequest {
        capacity_range: at_least(2 * MIB),
        ..volume("a")
    };
    assert_eq!(code(plugin.send(larger).await), Code::AlreadyExists);

    assert_eq!(plugin.delete(&id).await, Code::Ok);
    assert_eq!(plugin.delete(&id).await, Code::Ok);
    assert_ne!(plugin.create("a").await.unwrap(), id);
    let deleted = plugin.control.state().unwrap().deleted_volumes.remove(0);
    assert_eq!((deleted.record.id, deleted.deleted_by), (id, Deleter::Host));
    assert!(!deleted.record.data_path.unwrap().exists());
}

#[tokio::test]
async fn the_pool_runs_out_and_a_delete_frees_it() {
    let plugin = Plugin::start(&["--pool-size", "2MiB"]);
    let id = plugin.create("a").await.unwrap();
    assert_eq!(plugin.expand(&id, 3 * MIB).await, Code::ResourceExhausted);
    assert_eq!(plugin.expand(&id, 2 * MIB).await, Code::Ok);
    assert_eq!(code(plugin.create("b").await), Code::ResourceExhausted);
    plugin.delete(&id).await;
    let left = plugin
        .controller()
        .get_capacity(GetCapacityRequest::default())
        .await;
    assert_eq!(left.unwrap().get_ref().available_capacity, 2 * MIB);
}

#[tokio::test]
async fn a_snapshot_becomes_ready_and_restores_what_it_saw() {
    let plugin = Plugin::start(&["--snapshot-polls", "2"]);
    let id = plugin.create("a").await.unwrap();
    fs::write(file_in(&plugin, &id), "then").unwrap();
    let poll = async || {
        let request = CreateSnapshotRequest {
            name: "s".into(),
            source_volume_id: id.clone(),
            ..Default::default()
        };
        let reply = plugin.controller().create_snapshot(request).await;
        reply.unwrap().into_inner().snapshot.unwrap()
    };
    let snapshot_id = poll().await.snapshot_id;
    fs::write(file_in(&plugin, &id), "now").unwrap();
    let restore = copy_of(
        "b",
        content::Type::Snapshot(content::SnapshotSource { snapshot_id }),
    );
    assert_eq!(
        code(plugin.send(restore.clone()).await),
        Code::FailedPrecondition
    );
    assert!(!poll().await.ready_to_use);
    assert!(poll().await.ready_to_use);

    for (request, contents) in [(restore, "then"), (clone_of("c", &id), "now")] {
        let copy = plugin.send(request).await.unwrap().volume_id;
        assert_eq!(
            fs::read_to_string(file_in(&plugin, &copy)).unwrap(),
            contents
        );
    }
}

#[tokio::test]
async fn the_log_tells_secrets_and_replays_apart_without_showing_secrets() {
    let plugin = Plugin::start(&["--require-secret", "token=sesame"]);
    for (token, expected) in [("barley", Code::Unauthenticated), ("sesame", Code::Ok)] {
        let secrets = [("token".into(), token.into())].into();
        let request = CreateVolumeRequest {
            secrets,
            ..volume("a")
        };
        assert_eq!(code(plugin.send(request).await), expected);
    }
    plugin.create("b").await.unwrap_err();
    let calls = plugin.control.calls().unwrap().calls;
    assert_eq!(calls[0].request_digest, calls[1].request_digest);
    assert_ne!(calls[1].request_digest, calls[2].request_digest);
    assert_eq!(calls[1].secrets["token"], digest("sesame"));
    let text = fs::read_to_string(plugin.path("state/calls.jsonl")).unwrap();
    assert!(
        !text.contains("sesame") && !text.contains("barley"),
        "{text}"
    );
}

#[tokio::test]
async fn a_capability_that_is_off_is_neither_advertised_nor_served() {
    let mut plugin = Plugin::start(&[]);
    let ask = async |plugin: &Plugin| {
        let mut client = plugin.controller();
        let all = client
            .controller_get_capabilities(ControllerGetCapabilitiesRequest {})
            .await;
        let listed = client.list_volumes(ListVolumesRequest::default()).await;
        (all.unwrap().get_ref().capabilities.len(), code(listed))
    };
    assert_eq!(ask(&plugin).await, (15, Code::Ok));
    plugin.control.disable(Capability::ListVolumes).unwrap();
    plugin.restart();
    assert_eq!(ask(&plugin).await, (14, Code::Unimplemented));
    plugin.control.reset().unwrap();
    assert_eq!(ask(&plugin).await, (15, Code::Ok));
}

#[tokio::test]
async fn volumes_are_placed_only_where_there_is_a_node() {
    let other = "DIR/b.sock,node=b,topology.zone=b";
    let plugin = Plugin::start(&["--topology", "zone=a", "--extra-endpoint", other]);
    let place = |zone: &str| {
        vec![Topology {
            segments: [("zone".into(), zone.into())].into(),
        }]
    };
    let request = |zone| CreateVolumeRequest {
        accessibility_requirements: Some(TopologyRequirement {
            requisite: place(zone),
            preferred: vec![],
        }),
        ..volume(zone)
    };
    assert_eq!(
        plugin.send(request("b")).await.unwrap().accessible_topology,
        place("b")
    );
    assert_eq!(
        code(plugin.send(request("c")).await),
        Code::ResourceExhausted
    );
}

#[tokio::test]
async fn a_create_can_answer_ok_and_be_wrong() {
    let plugin = Plugin::start(&[]);
    let first = plugin.create("first").await.unwrap();
    fs::write(file_in(&plugin, &first), "data").unwrap();
    let with = async |quirk, request| {
        plugin.inject(Fault::on(Rpc::CreateVolume).times(1).quirk(quirk));
        plugin.send(request).await.unwrap()
    };
    assert_eq!(with(Quirk::OtherId, volume("a")).await.volume_id, first);
    assert_eq!(
        with(Quirk::ReplyId("x".into()), volume("a"))
            .await
            .volume_id,
        "x"
    );
    assert_ne!(with(Quirk::SkipWork, volume("a")).await.volume_id, "");
    assert_eq!(plugin.count(), 1);
    assert_eq!(with(Quirk::NoId, volume("a")).await.volume_id, "");
    assert_eq!(plugin.count(), 2);
    assert_eq!(
        with(Quirk::Capacity(5), volume("b")).await.capacity_bytes,
        5
    );
    assert_eq!(
        with(Quirk::UnknownCapacity, volume("c"))
            .await
            .capacity_bytes,
        0
    );

    let empty = with(Quirk::IgnoreSource, clone_of("d", &first)).await;
    assert_eq!(empty.content_source, None);
    assert!(!file_in(&plugin, &empty.volume_id).exists());

    assert_eq!(
        with(Quirk::NewId("../up".into()), volume("e"))
            .await
            .volume_id,
        "../up"
    );
    assert!(!plugin.path("state/up").exists());
    let random = with(Quirk::RandomId, volume("f")).await.volume_id;
    assert!(u128::from_str_radix(&random, 16).is_ok(), "{random}");

    let twin = with(Quirk::Duplicate, volume("first")).await.volume_id;
    assert_ne!(twin, first);
    plugin.delete(&first).await;
    assert_eq!(plugin.create("first").await.unwrap(), twin);
}

#[tokio::test]
async fn the_quirks_of_real_drivers_apply_to_every_call() {
    let quirks =
        "refuse-clone-replay,refuse-deleted-names,missing-is-abnormal,missing-is-not-found";
    let plugin = Plugin::start(&["--quirk", quirks]);
    let id = plugin.create("a").await.unwrap();
    assert_eq!(code(plugin.send(clone_of("b", &id)).await), Code::Ok);
    assert_eq!(
        code(plugin.send(clone_of("b", &id)).await),
        Code::AlreadyExists
    );
    assert_eq!(plugin.delete(&id).await, Code::Ok);
    assert_eq!(plugin.delete(&id).await, Code::NotFound);
    assert_eq!(code(plugin.create("a").await), Code::AlreadyExists);
    let request = ControllerGetVolumeRequest { volume_id: id };
    let reply = plugin
        .controller()
        .controller_get_volume(request)
        .await
        .unwrap();
    assert!(
        reply
            .into_inner()
            .status
            .unwrap()
            .volume_condition
            .unwrap()
            .abnormal
    );
}

#[tokio::test]
async fn a_volume_removed_behind_the_back_returns_with_its_data() {
    let mut plugin = Plugin::start(&[]);
    let id = plugin.create("a").await.unwrap();
    fs::write(file_in(&plugin, &id), "data").unwrap();
    plugin.control.remove(&id).unwrap();
    assert_eq!(plugin.expand(&id, MIB).await, Code::NotFound);
    plugin.restart();
    plugin.control.restore(&id).unwrap();
    plugin.control.resize(&id, 7 * MIB).unwrap();
    assert_eq!(
        plugin.send(volume("a")).await.unwrap().capacity_bytes,
        7 * MIB
    );
    assert_eq!(fs::read_to_string(file_in(&plugin, &id)).unwrap(), "data");
}
