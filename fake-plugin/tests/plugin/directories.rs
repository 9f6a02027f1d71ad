//! The quirk `directories`, judged by the share.

use std::{
    fs,
    path::{Path, PathBuf},
};

use csi_proto::{node_client::NodeClient, *};
use fake_plugin::Code;

use crate::harness::{Plugin, code, map, restoring, volume};

fn start(quirks: &str) -> (Plugin, PathBuf) {
    let plugin = Plugin::start(&["--quirk", quirks]);
    let share = plugin.control.share("/export").unwrap();
    (plugin, share)
}

fn request(name: &str, more: &[(&str, &str)]) -> CreateVolumeRequest {
    CreateVolumeRequest {
        parameters: map(&[&[("server", "nas"), ("share", "/export")], more].concat()),
        ..volume(name)
    }
}

fn plant(file: &Path, text: &str) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, text).unwrap();
}

fn entries(directory: &Path) -> Vec<String> {
    let names = fs::read_dir(directory).unwrap();
    let names = names.map(|it| it.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.collect();
    names.sort();
    names
}

#[tokio::test]
async fn the_parameters_choose_the_directory_and_the_id() {
    let (mut plugin, share) = start("directories");
    let plain = plugin.send(request("a", &[])).await.unwrap();
    assert_eq!(
        (plain.volume_id.as_str(), plain.capacity_bytes),
        ("nas#export#a##", 0)
    );
    assert_eq!(plain.volume_context["subDir"], "a");

    let template = "${pvc.metadata.namespace}-${pvc.metadata.name}-${pv.metadata.name}";
    let sent = [
        ("SUBDIR", template),
        ("onDelete", "retain"),
        ("csi.storage.k8s.io/pvc/namespace", "x"),
        ("csi.storage.k8s.io/pvc/name", "y"),
        ("csi.storage.k8s.io/pv/name", "z"),
    ];
    let filled = plugin.send(request("b", &sent)).await.unwrap();
    assert_eq!(filled.volume_id, "nas#export#x-y-z#b#retain");
    assert_eq!(filled.volume_context["SUBDIR"], "x-y-z");
    plugin.send(request("c", &sent[..1])).await.unwrap();

    for bad in [
        ("colour", "red"),
        ("subDir", "../out"),
        ("onDelete", "keep"),
        ("server", ""),
    ] {
        assert_eq!(
            code(plugin.send(request("d", &[bad])).await),
            Code::InvalidArgument
        );
    }
    plugin.restart();
    assert_eq!(entries(&share), [template, "a", "x-y-z"]);
    let listed = plugin
        .controller()
        .list_volumes(ListVolumesRequest::default())
        .await;
    assert_eq!(code(listed), Code::Unimplemented);
}

#[tokio::test]
async fn a_delete_erases_the_directory_whoever_made_it() {
    let (plugin, share) = start("directories");
    plant(&share.join("team/old"), "older than any volume");
    let team = [("subDir", "team")];
    let first = plugin.send(request("a", &team)).await.unwrap();
    plugin.send(request("b", &team)).await.unwrap();
    assert_eq!(
        (entries(&share.join("team")), plugin.count()),
        (vec!["old".into()], 2)
    );
    assert_eq!(plugin.delete(&first.volume_id).await, Code::Ok);
    assert_eq!((entries(&share).len(), plugin.count()), (0, 0));

    for (id, erases) in [
        ("nas#export#a##", true),
        ("nas#export#a#", true),
        ("other#/export/#./a/", true),
        ("nas/export/a", true),
        ("nas##export/a", true),
        ("nas#export##name#", true),
        ("nas#export###", false),
        ("nas#export#a##RETAIN", false),
        ("nas#export#b/../a##", false),
        ("nas#export", false),
    ] {
        plant(&share.join("a/file"), "data");
        assert_eq!(plugin.delete(id).await, Code::Ok, "{id}");
        assert_eq!(share.join("a/file").exists(), !erases, "{id}");
    }
}

#[tokio::test]
async fn a_nested_directory_takes_its_empty_parents_along_and_cannot_be_deleted_twice() {
    let (plugin, share) = start("directories");
    let nested = plugin
        .send(request("a", &[("subDir", "x/y")]))
        .await
        .unwrap();
    assert_eq!(plugin.delete(&nested.volume_id).await, Code::Ok);
    assert!(entries(&share).is_empty());
    assert_eq!(plugin.delete(&nested.volume_id).await, Code::Internal);
}

#[tokio::test]
async fn a_second_archive_fails_or_replaces_the_first() {
    for (quirks, second, kept) in [
        ("directories", Code::Internal, true),
        ("directories,replace-archive", Code::Ok, false),
    ] {
        let (plugin, share) = start(quirks);
        let archived = request("a", &[("onDelete", "archive")]);
        let id = plugin.send(archived.clone()).await.unwrap().volume_id;
        plant(&share.join("a/file"), "data");
        assert_eq!(plugin.delete(&id).await, Code::Ok);
        assert_eq!(entries(&share), ["archived-a"]);
        plugin.send(archived).await.unwrap();
        assert_eq!(plugin.delete(&id).await, second);
        assert_eq!(share.join("archived-a/file").exists(), kept);
    }
}

#[tokio::test]
async fn a_copy_is_written_over_what_is_there() {
    let (plugin, share) = start("directories");
    let team = [("subDir", "team")];
    let source = plugin.send(request("a", &team)).await.unwrap();
    plant(&share.join("team/file"), "then");
    let snapshot = plugin.snapshot("s", &source.volume_id).await;
    plant(&share.join("team/file"), "now");
    plant(&share.join("team/later"), "");
    plugin
        .send(restoring(&snapshot, request("b", &team)))
        .await
        .unwrap();
    assert_eq!(fs::read_to_string(share.join("team/file")).unwrap(), "then");
    assert_eq!(entries(&share.join("team")), ["file", "later"]);
}

#[tokio::test]
async fn a_publish_shows_what_the_context_names() {
    let (plugin, share) = start("directories");
    let made = plugin.send(request("a", &[])).await.unwrap();
    plant(&share.join("a/file"), "data");
    assert_eq!(plugin.publish(&made, "own", "").await, Code::Ok);
    assert_eq!(entries(&plugin.path("own")), ["file"]);

    let with = |volume_context| Volume {
        volume_id: "anything".into(),
        volume_context,
        ..Default::default()
    };
    assert_eq!(
        plugin.publish(&with(map(&[])), "other", "").await,
        Code::InvalidArgument
    );
    let absent = with(request("", &[("subDir", "b")]).parameters);
    assert_eq!(plugin.publish(&absent, "other", "").await, Code::Internal);
    let whole = with(request("", &[]).parameters);
    assert_eq!(plugin.publish(&whole, "other", "").await, Code::Ok);
    assert_eq!(entries(&plugin.path("other")), ["a"]);

    let unpublish = NodeUnpublishVolumeRequest {
        volume_id: whole.volume_id.clone(),
        target_path: plugin.path("other").display().to_string(),
    };
    let mut node = NodeClient::new(plugin.channel("csi.sock"));
    node.node_unpublish_volume(unpublish).await.unwrap();
    assert!(!plugin.path("other").exists());
    assert_eq!(plugin.publish(&whole, "other", "").await, Code::Ok);
    plugin.control.reboot().unwrap();
    assert!(entries(&plugin.path("other")).is_empty());
}

#[tokio::test]
async fn a_look_up_goes_by_the_directory_unless_any_id_is_confirmed() {
    for (flags, absent) in [
        (["--quirk", "directories"], Code::NotFound),
        (["--imitate", "nfs"], Code::Ok),
    ] {
        let plugin = Plugin::start(&flags);
        plant(&plugin.control.share("export").unwrap().join("a/file"), "");
        assert_eq!(plugin.validate("nas#export#a##").await, Code::Ok);
        assert_eq!(plugin.validate("nas#export#b##").await, absent);
        assert_eq!(plugin.validate("no-such-thing").await, absent);
    }
}
