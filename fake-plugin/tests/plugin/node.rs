//! With the right to mount, these run with both mounts and symbolic links.

use std::{
    fs::{self, File},
    io::{Seek, SeekFrom},
    path::PathBuf,
};

use csi_proto::*;
use fake_plugin::{Access, Capability, Code, Fault, Quirk, Rpc};

use crate::{
    harness::{MIB, Plugin, at_least, code},
    host::{Host, MODES, assert_nothing_mounted},
};

#[tokio::test]
async fn data_survives_teardown_and_every_step_can_be_repeated() {
    for (mode, access) in MODES
        .iter()
        .flat_map(|it| [(it, Access::Mount), (it, Access::Block)])
    {
        let plugin = Plugin::start(mode);
        let mut host = Host::new(&plugin, access);
        host.up(false).await;
        host.up(false).await;
        host.write().unwrap();
        host.down().await;
        host.down().await;
        assert!(fs::symlink_metadata(&host.target).is_err());

        host.up(true).await;
        assert!(host.has_data(), "{mode:?} {access:?}");
        if !PathBuf::from(&host.target).is_symlink() {
            host.write().unwrap_err();
        }
        assert_eq!(host.publish(false).await, Code::AlreadyExists);
        host.down().await;
        assert_nothing_mounted(&plugin);
        assert!(plugin.control.calls().unwrap().out_of_order().is_empty());
    }
}

#[tokio::test]
async fn calls_out_of_order_are_refused_and_marked() {
    let plugin = Plugin::start(&["--disable", "ONLINE_EXPANSION"]);
    let mut host = Host::new(&plugin, Access::Mount);
    let mut refused = vec![host.stage().await];
    host.attach().await;
    refused.extend([host.publish(false).await, plugin.delete(&host.id).await]);
    host.up(false).await;
    refused.extend([host.unstage().await, host.detach().await]);
    refused.push(plugin.expand(&host.id, 2 * MIB).await);
    host.target.push('2');
    refused.push(host.publish(false).await);
    assert_eq!(refused, [Code::FailedPrecondition; 7]);
    assert_eq!(plugin.control.calls().unwrap().out_of_order().len(), 7);
}

#[tokio::test]
async fn a_volume_moves_between_nodes_only_by_detaching() {
    let plugin = Plugin::start(&["--extra-endpoint", "DIR/b.sock,node=b,services=node"]);
    let mut a = Host::new(&plugin, Access::Mount);
    let mut b = Host::on(&plugin, "b.sock", "b", &a.id, Access::Mount);
    a.up(false).await;
    a.write().unwrap();
    assert_eq!(b.attach().await, Code::FailedPrecondition);
    a.down().await;
    b.up(false).await;
    plugin.control.reboot_node(Some("fake-node"), true).unwrap();
    assert!(b.has_data());
    b.controller = controller_client::ControllerClient::new(plugin.channel("b.sock"));
    assert_eq!(b.attach().await, Code::Unimplemented);
}

#[tokio::test]
async fn a_host_that_skips_staging_after_a_reboot_gets_an_empty_directory() {
    for mode in MODES {
        let plugin = Plugin::start(mode);
        let mut host = Host::new(&plugin, Access::Mount);
        host.up(false).await;
        host.write().unwrap();
        plugin.control.reboot().unwrap();
        assert_nothing_mounted(&plugin);
        assert_eq!(fs::read_dir(&host.target).unwrap().count(), 0);

        assert_eq!(host.publish(false).await, Code::Ok);
        assert!(!host.has_data());
        assert!(plugin.control.state().unwrap().publications[0].hollow);
        assert_eq!(plugin.control.calls().unwrap().out_of_order().len(), 1);

        plugin.control.reboot().unwrap();
        host.up(false).await;
        assert!(host.has_data());
    }
}

#[tokio::test]
async fn a_dead_plugin_can_be_rebooted() {
    let mut plugin = Plugin::start(&[]);
    let mut host = Host::new(&plugin, Access::Block);
    host.up(false).await;
    host.write().unwrap();
    plugin.kill();
    assert!(host.has_data());
    plugin.control.reboot().unwrap();
    assert_nothing_mounted(&plugin);
    plugin.restart();
    let mut host = Host::on(&plugin, "csi.sock", "fake-node", &host.id, Access::Block);
    host.attach().await;
    assert_eq!(host.publish(false).await, Code::FailedPrecondition);
    host.up(false).await;
    assert!(host.has_data());
}

#[tokio::test]
async fn a_device_grows_with_node_expansion() {
    let plugin = Plugin::start(&[]);
    let mut host = Host::new(&plugin, Access::Block);
    host.up(false).await;
    let request = NodeExpandVolumeRequest {
        volume_id: host.id.clone(),
        volume_path: host.target.clone(),
        capacity_range: at_least(2 * MIB),
        ..Default::default()
    };
    let early = host.client.node_expand_volume(request.clone()).await;
    assert_eq!(code(early), Code::FailedPrecondition);
    assert_eq!(plugin.expand(&host.id, 2 * MIB).await, Code::Ok);
    assert_eq!(
        plugin.control.state().unwrap().volumes[0].node_capacity_bytes,
        MIB
    );
    host.client.node_expand_volume(request).await.unwrap();
    let size = File::open(&host.target).unwrap().seek(SeekFrom::End(0));
    assert_eq!(size.unwrap(), 2 << 20);
}

#[tokio::test]
async fn unpublish_can_leave_the_mount_or_files_behind() {
    let plugin = Plugin::start(&["--disable", "PUBLISH_UNPUBLISH_VOLUME"]);
    plugin
        .control
        .disable(Capability::StageUnstageVolume)
        .unwrap();
    let mut host = Host::new(&plugin, Access::Mount);
    assert_eq!(host.publish(false).await, Code::Ok);
    host.write().unwrap();
    for quirk in [Quirk::SkipWork, Quirk::LeaveFiles] {
        plugin.inject(Fault::on(Rpc::NodeUnpublishVolume).times(1).quirk(quirk));
    }
    assert_eq!(host.unpublish().await, Code::Ok);
    assert!(host.has_data());
    assert_eq!(host.unpublish().await, Code::Ok);
    assert_nothing_mounted(&plugin);
    assert!(PathBuf::from(&host.target).join("left-behind").exists());
}
