//! A staging that is lost under a publish, which then binds the host's own directory.

use super::*;

#[test]
fn a_path_that_shows_the_bare_staging_directory_takes_no_write() {
    let (stage, publish) = (Rpc::NodeStageVolume, Rpc::NodePublishVolume);
    // Before the sidecar has seen the staging mount, and after.
    for moment in [
        Fault::on(stage).after(Step::hold("staged")),
        Fault::on(publish)
            .before(Step::hold("staged"))
            .after(Step::hold("bound")),
    ] {
        let Some((plugin, sidecar)) = started_as_root("", "") else {
            return;
        };
        let (volume, path) = in_service(&sidecar, "");
        plugin.inject(moment.times(1));
        plugin.inject(Fault::on(publish).times(1).after(Step::hold("bound")));
        plugin.control().lose_mounts(&volume, None).unwrap();
        let asking = sidecar.spawn("disk publish data --holder web");
        plugin.wait_held("staged");
        plugin.control().lose_mounts(&volume, None).unwrap();
        plugin.release("staged");
        plugin.wait_held("bound");
        assert!(plugin.state().publications[0].hollow);
        assert!(fs::write(path.join("stray"), "lost").is_err());

        plugin.release("bound");
        asking.wait().ok();
        assert!(holds_data(&path));
        unpublish(&sidecar, "data", "web");
        assert!(!path.parent().unwrap().exists());
    }
}
