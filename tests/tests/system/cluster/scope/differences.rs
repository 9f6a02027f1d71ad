//! Members whose profiles differ.

use super::*;

#[test]
fn profiles_of_one_name_that_differ_are_a_finding_that_names_keys_and_no_values() {
    let Some(mut cluster) = Cluster::prepared(2, NEVER) else {
        return;
    };
    let world = cluster.members[0].world().clone();
    let configure = |member: &mut Sidecar, n: usize, version: usize| {
        let secrets = format!("TOKEN=hunter{version}");
        world.write(&format!("node-{n}/fast.env"), secrets);
        member.configure(format!(
            "profiles.same.fs_type = 'xfs'
             profiles.only-{n}.block = true
             [profiles.fast]
             secrets_file = 'fast.env'
             mount_flags = ['password=hunter{version}']
             parameters = {{ pool = 'pool-{version}', tier = 'ssd' }}"
        ));
    };
    (0..2).for_each(|n| configure(&mut cluster.members[n], n, n));
    cluster.members[1].configure("profiles.fast.fs_type = 'xfs'");
    cluster.start();
    for (member, other) in cluster.members.iter().zip(["node-1", "node-0"]) {
        let detail = wait_finding(member, "profile_differs").text("detail");
        let keys = "in: fs_type, mount_flags, parameters.pool, secrets;";
        assert_contains(&detail, &["profile fast", other, keys]);
        assert!(!detail.contains("hunter"));
        assert_eq!(member.run("status").ok()["plugins"][0]["findings"], 1);
    }
    assert!(!cluster.database.dump().contains("hunter"));

    configure(&mut cluster.members[1], 1, 0);
    let second = cluster.members[1].unset("profiles.fast.fs_type");
    second.signal(Signal::HUP);
    cluster.members.iter().for_each(wait_no_findings);

    world.write("node-1/moved.env", "TOKEN=hunter0");
    let second = cluster.members[1].configure("profiles.fast.secrets_file = 'moved.env'");
    second.signal(Signal::HUP);
    let finding = wait_finding(&cluster.members[0], "profile_differs");
    assert_contains(finding.text("detail"), &["in: secrets_file;"]);
    cluster.members[1].stop();
    cluster.members[0].run("reconcile").ok();
}

#[test]
fn a_plugin_that_only_another_member_has_is_not_taken_for_a_renamed_one() {
    let Some(mut cluster) = Cluster::prepared(2, NEVER) else {
        return;
    };
    let san = cluster.members[1].world().plugin("san");
    let second = cluster.members[1].supervise(&san);
    second.configure("plugins.san.scope = 'shared'");
    cluster.start();
    wait_scope(&cluster, 1, "shared");
    cluster.members[1].create("data --plugin san");
    cluster.members[1].stop();
    cluster.members[0].run("reconcile").ok();
    cluster.members[0].run("cluster remove node-1").ok();
    let finding = wait_finding(&cluster.members[0], "stranded");
    assert_contains(finding.text("detail"), &["plugin san", "put it back"]);
}
