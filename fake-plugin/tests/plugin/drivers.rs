//! The quirks by which real drivers give answers that mean less than they seem to.

use std::{fs, time::Duration};

use csi_proto::{identity_client::IdentityClient, *};
use fake_plugin::{Code, Quirk, digest};

use crate::harness::{MIB, Plugin, at_least, code, map, restoring, volume};

async fn get(plugin: &Plugin, id: &str) -> Code {
    let volume_id = id.into();
    let request = ControllerGetVolumeRequest { volume_id };
    code(plugin.controller().controller_get_volume(request).await)
}

fn stored(plugin: &Plugin) -> usize {
    fs::read_dir(plugin.path("state/data")).unwrap().count()
}

#[tokio::test]
async fn an_imitation_takes_the_drivers_name_unless_a_flag_gives_another() {
    for (flags, name) in [
        (&["--imitate", "nfs"][..], "nfs.csi.k8s.io"),
        (&["--imitate", "nfs", "--driver-name", "other"], "other"),
    ] {
        let plugin = Plugin::start(flags);
        let mut client = IdentityClient::new(plugin.channel("csi.sock"));
        let info = client.get_plugin_info(GetPluginInfoRequest {}).await;
        assert_eq!(info.unwrap().into_inner().name, name);
    }
}

#[tokio::test]
async fn a_remembered_id_is_not_deleted_again_until_it_is_forgotten() {
    let mut plugin = Plugin::start(&["--quirk", "name-as-id,remember-deletes=1h"]);
    let cycle = async |plugin: &Plugin| {
        assert_eq!(plugin.create("a").await.unwrap(), "a");
        assert_eq!(plugin.delete("a").await, Code::Ok);
        stored(plugin)
    };
    assert_eq!(cycle(&plugin).await, 0);
    assert_eq!(cycle(&plugin).await, 1);
    plugin.restart();
    assert_eq!(cycle(&plugin).await, 0);
    assert_eq!(cycle(&plugin).await, 1);
    let brief = Quirk::RememberDeletes(Duration::from_nanos(1));
    (plugin.control.configure(|it| it.quirks.insert(0, brief))).unwrap();
    assert_eq!(cycle(&plugin).await, 0);
}

#[tokio::test]
async fn look_ups_of_an_absent_volume_can_succeed_or_fail_as_internal() {
    for (quirk, absent) in [
        ("confirm-any-id", Code::Ok),
        ("missing-is-internal", Code::Internal),
    ] {
        let plugin = Plugin::start(&["--quirk", quirk]);
        let id = plugin.create("a").await.unwrap();
        assert_eq!(plugin.validate(&id).await, Code::Ok);
        assert_eq!(plugin.delete(&id).await, Code::Ok);
        assert_eq!(
            [plugin.validate(&id).await, get(&plugin, &id).await],
            [absent; 2]
        );
    }
}

#[tokio::test]
async fn look_ups_miss_good_volumes_after_a_restart() {
    let mut plugin = Plugin::start(&["--quirk", "forget-on-restart"]);
    let id = plugin.create("a").await.unwrap();
    assert_eq!(plugin.validate(&id).await, Code::Ok);
    plugin.restart();
    assert_eq!(
        [plugin.validate(&id).await, get(&plugin, &id).await],
        [Code::NotFound; 2]
    );
    assert_eq!(stored(&plugin), 1);
    assert_eq!(plugin.create("a").await.unwrap(), id);
    assert_eq!(plugin.validate(&id).await, Code::Ok);
}

#[tokio::test]
async fn a_snapshot_can_be_as_small_as_its_data() {
    let plugin = Plugin::start(&["--quirk", "snapshot-size-used"]);
    let sized = |name, bytes| CreateVolumeRequest {
        capacity_range: at_least(bytes),
        ..volume(name)
    };
    let id = plugin.send(sized("a", 1024 * MIB)).await.unwrap().volume_id;
    let data = plugin.control.state().unwrap().volumes.remove(0).data_path;
    let noise = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(65_536));
    fs::write(data.unwrap().join("file"), noise).unwrap();
    let snapshot = plugin.snapshot("s", &id).await;
    assert!((1..MIB).contains(&snapshot.size_bytes));
    let copy = plugin
        .send(restoring(&snapshot, sized("b", snapshot.size_bytes)))
        .await;
    assert_eq!(copy.unwrap().capacity_bytes, snapshot.size_bytes);
}

#[tokio::test]
async fn the_first_use_formats_a_volume_and_a_copy_keeps_that() {
    let direct = "PUBLISH_UNPUBLISH_VOLUME,STAGE_UNSTAGE_VOLUME";
    let plugin = Plugin::start(&["--imitate", "ceph-rbd", "--disable", direct]);
    let formatted = async |request: CreateVolumeRequest, fs_type| {
        let made = plugin.send(request.clone()).await.unwrap();
        assert_eq!(
            plugin.publish(&made, &request.name, fs_type).await,
            Code::Ok
        );
        let state = plugin.control.state().unwrap();
        state.volume(&made.volume_id).unwrap().clone()
    };
    assert_eq!(formatted(volume("a"), "").await.fs_type.unwrap(), "ext2");
    let named = formatted(volume("b"), "xfs").await;
    let copy = restoring(&plugin.snapshot("s", &named.id).await, volume("c"));
    assert_eq!(named.fs_type.unwrap(), "xfs");
    assert_eq!(formatted(copy, "ext4").await.fs_type.unwrap(), "xfs");
}

#[tokio::test]
async fn only_ids_like_those_of_kubernetes_are_deleted() {
    let plugin = Plugin::start(&["--imitate", "juicefs"]);
    for (name, left) in [
        ("pvc-0a1b2c3d-0000-4000-8000-0123456789ab", 0),
        ("my-pvc-0a1b2c3d-0000-4000-8000-0123456789ab-2", 0),
        ("pvc-0a1b2c3d-0000-4000-8000-0123456789a", 1),
        ("disk-0a1b2c3d-0000-4000-8000-0123456789ab", 2),
    ] {
        assert_eq!(plugin.create(name).await.unwrap(), name);
        assert_eq!(
            (plugin.delete(name).await, stored(&plugin)),
            (Code::Ok, left)
        );
    }
}

#[tokio::test]
async fn another_account_answers_ok_to_a_delete_and_does_nothing() {
    let plugin = Plugin::start(&["--quirk", "accounts=token"]);
    let create = async |token| {
        let secrets = map(&[("token", token)]);
        let request = CreateVolumeRequest {
            secrets,
            ..volume("a")
        };
        plugin.send(request).await.unwrap().volume_id
    };
    let delete = async |id: &str, token| {
        let request = DeleteVolumeRequest {
            volume_id: id.into(),
            secrets: map(&[("token", token)]),
        };
        plugin.controller().delete_volume(request).await.unwrap();
        stored(&plugin)
    };
    let (ours, theirs) = (create("ours").await, create("theirs").await);
    assert_ne!(ours, theirs);
    assert_eq!(create("theirs").await, theirs);
    assert_eq!(plugin.validate(&ours).await, Code::NotFound);
    assert_eq!(plugin.delete(&ours).await, Code::Ok);
    assert_eq!(delete(&ours, "theirs").await, 2);
    assert_eq!(delete(&ours, "ours").await, 1);
    let left = plugin.control.state().unwrap().volumes.remove(0);
    assert_eq!((left.id, left.account), (theirs, Some(digest("theirs"))));
}
