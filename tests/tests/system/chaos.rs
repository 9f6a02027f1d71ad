//! A small `make chaos`, and proof that its audit can fail.

use std::fs;

use diskward_tests::{
    chaos::{Breach, Plan, Rig},
    harness::*,
};
use fake_plugin::Access;

#[test]
fn a_short_run_of_chaos_breaks_no_promise_and_each_counter_fires_on_its_breach() {
    let plan = Plan {
        seed: 1,
        operations: 400,
        kills: 8,
    };
    let run = plan.run(Rig::standalone());
    let breaches = run.audit();
    assert!(breaches.is_empty(), "{}\n{breaches}", run.summary());

    let (plugin, sidecar) = (&run.rig.plugin, &run.rig.sidecars[0]);
    let disks = sidecar.run("disk list").ok();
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
        let data = plugin
            .state()
            .volumes
            .into_iter()
            .filter_map(|it| it.data_path);
        let mut files = data.flat_map(|dir| fs::read_dir(dir).into_iter().flatten());
        let file = files.next().unwrap().unwrap().path();
        let mut bytes = fs::read(&file).unwrap();
        bytes[0] ^= 1;
        fs::write(file, bytes).unwrap();
    });
    fires(Breach::LostResult, &mut || {
        let ledger = rusqlite::Connection::open(sidecar.ledger()).unwrap();
        let lose = "DELETE FROM operations WHERE key = (SELECT max(key) FROM operations)";
        assert_eq!(ledger.execute(lose, []), Ok(1));
    });
}
