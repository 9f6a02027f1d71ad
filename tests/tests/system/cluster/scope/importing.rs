//! What `cluster import` says before it acts.

use super::*;

fn import(sidecar: &Sidecar) -> String {
    let file = sidecar.config_file();
    format!("cluster import --config {}", file.display())
}

#[test]
fn an_import_says_which_scope_each_plugin_gets_and_a_dry_run_changes_nothing() {
    let (_plugin, mut sidecar) = prepared();
    let Some(database) = Database::new(sidecar.world()) else {
        return;
    };
    let [san, gone] = ["san", "gone"].map(|name| sidecar.world().plugin(name));
    sidecar.supervise(&san).supervise(&gone).start();
    for line in ["a --plugin fake", "b --plugin fake", "c --plugin san"] {
        sidecar.create(line);
    }
    sidecar.create("d --plugin gone");
    sidecar.run("snapshot create s --disk a").ok();
    sidecar
        .unset("plugins.gone")
        .configure("plugins.san.scope = 'shared'")
        .configure(database.table("node-a", NEVER, database.port()));
    let (import, dry_run) = (import(&sidecar), import(&sidecar) + " --dry-run");

    // The sidecar is still serving.
    let plan = sidecar.run(&dry_run).ok();
    let row = |it: &Value| {
        let is_written = it["scope_is_written"] == true;
        (it.text("name"), amounts(it), it.text("scope"), is_written)
    };
    assert_eq!(
        plan["plugins"].items().iter().map(row).collect::<Vec<_>>(),
        [
            ("fake".into(), [2, 1, 0], "node".into(), false),
            ("gone".into(), [1, 0, 0], "node".into(), false),
            ("san".into(), [1, 0, 0], "shared".into(), true),
        ]
    );
    sidecar.stop();
    let before = std::fs::read(sidecar.ledger()).unwrap();
    let said = [
        "plugin fake: 2 disks, 1 snapshot",
        "node by default, since none is written",
        "Only node-a can",
        "diskward plugin move-records fake",
        "since it is not in the configuration",
    ];
    assert_contains(sidecar.run_plain(&dry_run).stdout, &said);
    assert!(std::fs::read(sidecar.ledger()).unwrap() == before);
    let tables = "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'";
    assert_eq!(database.sql(tables), "0");

    let done = sidecar.run(&import);
    assert_contains(&done.stderr, &said);
    assert_eq!(done.ok()["records"], plan["records"]);
    assert_eq!(database.sql("SELECT count(*) FROM assets"), "5");
    assert!(sidecar.run(&dry_run).ok().field("records").is_null());
}

#[test]
fn a_dry_run_meets_the_refusals_of_a_real_import_and_writes_nothing_to_a_cluster() {
    let Some(mut cluster) = Cluster::prepared(1, NEVER) else {
        return;
    };
    cluster.start();
    cluster.members[0].create("data");
    let (_plugin, mut sidecar) = started();
    sidecar.create("data");
    let database = &cluster.database;
    sidecar.configure(database.table("node-a", NEVER, database.port()));
    let dry_run = import(&sidecar) + " --dry-run";
    assert_contains(sidecar.run(&dry_run).refused("failed"), &["disk/data"]);

    cluster.members[0].run("disk destroy data --yes").ok();
    assert_eq!(amounts(&sidecar.run(&dry_run).ok()["plugins"][0])[0], 1);
    assert_eq!(database.sql("SELECT count(*) FROM assets"), "0");
    assert_eq!(database.sql("SELECT count(*) FROM members"), "1");
}
