//! A small `make chaos`, and proof that its audit can fail.

use std::{fs, path::Path};

use csi_proto::{ControllerUnpublishVolumeRequest, controller_client::ControllerClient};
use diskward_tests::{
    chaos::{Breach, Plan, Rig},
    harness::*,
};
use fake_plugin::Access;
use tonic::transport::Endpoint;

#[test]
fn a_short_run_of_chaos_breaks_no_promise_and_each_counter_fires_on_its_breach() {
    let plan = Plan {
        seed: 1,
        operations: 400,
        kills: 8,
    };
    let mut run = plan.run(Rig::standalone());
    let breaches = run.audit();
    assert!(breaches.is_empty(), "{}\n{breaches}", run.summary());

    let (plugin, sidecar) = (&run.rig.stores[0].plugin, &run.rig.sidecars[0]);
    let disks = sidecar.run("disk list --plugin fake").ok();
    let mut idle = disks.items().iter();
    let mut idle = || {
        idle.find(|disk| disk["holders"].items().is_empty())
            .unwrap()
    };
    let fires = |kind, sabotage: &mut dyn FnMut()| {
        assert!(run.audit().of(kind).is_empty(), "{kind}");
        sabotage();
        assert!(!run.audit().of(kind).is_empty(), "{kind} did not fire");
    };
    fires(Breach::Orphan, &mut || {
        let control = plugin.control();
        control
            .create_volume("stray", 1 << 20, Access::Mount)
            .unwrap();
    });
    fires(Breach::WrongDeletion, &mut || {
        plugin.control().remove(&idle().text("volume_id")).unwrap();
    });
    fires(Breach::StrayMount, &mut || {
        let name = idle().text("name");
        sidecar
            .run(format!("disk publish {name} --holder other"))
            .ok();
    });
    fires(Breach::DamagedFile, &mut || {
        let volumes = run.rig.state().volumes.into_iter();
        let data = volumes.filter_map(|it| it.data_path);
        let mut files = data.flat_map(|dir| fs::read_dir(dir).into_iter().flatten());
        let file = files.next().unwrap().unwrap().path();
        let mut bytes = fs::read(&file).unwrap();
        bytes.push(0);
        fs::write(file, bytes).unwrap();
    });
    fires(Breach::LostResult, &mut || {
        let ledger = rusqlite::Connection::open(sidecar.ledger()).unwrap();
        let lose = "DELETE FROM operations WHERE key = (SELECT max(key) FROM operations)";
        assert_eq!(ledger.execute(lose, []), Ok(1));
    });

    // It would repair what follows.
    run.rig.sidecars[0].kill();
    let mut fire = |kinds: &[Breach], sabotage: fn(&Plugin, &str, &Path)| {
        let before = run.audit_node();
        run.with_occupant(sabotage);
        let after = run.audit_node();
        for kind in kinds {
            assert!(before.of(*kind).is_empty(), "{before}");
            assert!(!after.of(*kind).is_empty(), "{kind} did not fire");
        }
    };
    fire(&[Breach::PulledDisk, Breach::EarlyDetach], detach);
    fire(
        &[Breach::BadPath, Breach::StrayWrite],
        |plugin, volume, path| {
            plugin.control().lose_mounts(volume, None).unwrap();
            unseal(path);
        },
    );
    for what in run.left_out() {
        not_run_even_under_ci(&format!("it left out {what}"));
    }
}

#[test]
fn a_short_run_on_the_built_in_driver_breaks_no_promise_and_its_audit_reads_the_images() {
    let Some(rig) = Rig::local() else { return };
    let plan = Plan {
        seed: 1,
        operations: 250,
        kills: 8,
    };
    let run = plan.run(rig);
    let breaches = run.audit();
    assert!(breaches.is_empty(), "{}\n{breaches}", run.summary());

    let (pool, sidecar) = (&run.rig.pools[0].pool, &run.rig.sidecars[0]);
    let disks = sidecar.run("disk list --plugin copying").ok();
    let idle = disks
        .items()
        .iter()
        .filter(|it| it["holders"].items().is_empty());
    let images = Vec::from_iter(idle.map(|it| pool.image(&it.text("volume_id"))));
    let sabotage = "mv $1 ${1%-*}-00000000.img; losetup --find $2
        debugfs -w -R 'write /etc/passwd unasked' $3";
    sidecar.world().shell(sabotage, &images);
    let breaches = run.audit();
    for kind in [
        Breach::WrongDeletion,
        Breach::Orphan,
        Breach::StrayMount,
        Breach::DamagedFile,
    ] {
        assert_eq!(breaches.of(kind).len(), 1, "{breaches}");
    }
}

/// Detaches under the mount, as a careless host would.
fn detach(plugin: &Plugin, volume: &str, _: &Path) {
    let mut attachments = plugin.state().attachments.into_iter();
    let request = ControllerUnpublishVolumeRequest {
        volume_id: volume.into(),
        node_id: attachments.find(|it| it.volume_id == volume).unwrap().node,
        ..Default::default()
    };
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let endpoint = Endpoint::from_shared(plugin.endpoint()).unwrap();
        let mut client = ControllerClient::new(endpoint.connect().await.unwrap());
        client.controller_unpublish_volume(request).await.unwrap();
    });
}
