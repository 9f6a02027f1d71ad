//! Snapshots on a schedule.

use fake_plugin::{Code, Fault, Rpc, Step};

use super::*;
use crate::observing::scrape;

fn schedule(sidecar: &mut Sidecar, keys: &str) {
    sidecar
        .configure(format!("[schedules.s]\n{keys}"))
        .run("reload")
        .ok();
}

fn pruned(plugin: &Plugin) -> usize {
    plugin.state().deleted_snapshots.len()
}

fn lines(world: &World, file: &str) -> Vec<String> {
    fs::read_to_string(world.path(file))
        .unwrap_or_default()
        .lines()
        .map(Into::into)
        .collect()
}

#[test]
fn it_prunes_only_its_own_and_only_once_a_newer_one_is_ready() {
    let (plugin, mut sidecar) = started();
    let chosen = sidecar.create("a --label backup=yes");
    sidecar.create("b");
    let manual = sidecar
        .run("snapshot create a-s-20010101-000000 --disk a")
        .ok()
        .text("snapshot_id");
    schedule(
        &mut sidecar,
        "every = '200ms'\nkeep = 2\nlabels = { backup = 'yes' }",
    );
    eventually("two to be pruned", || pruned(&plugin) >= 2);

    plugin
        .control()
        .configure(|it| it.snapshot_polls = u32::MAX)
        .unwrap();
    let unready = eventually_some("one that is not ready", || {
        plugin
            .state()
            .snapshots
            .into_iter()
            .find(|it| it.polls_until_ready > 0)
    });
    eventually("some rounds to pass", || {
        plugin
            .state()
            .snapshot(&unready.id)
            .unwrap()
            .polls_until_ready
            < u32::MAX - 8
    });
    sidecar.wait_for("trash list", |it| it.items().is_empty());
    let snapshots = plugin.state().snapshots;
    assert_eq!(snapshots.len(), 4, "{snapshots:?}");
    assert!(snapshots.iter().all(|it| it.source_volume_id == chosen));
    assert!(plugin.snapshots().contains(&manual));
}

#[test]
fn one_that_keeps_failing_prunes_nothing_and_is_a_finding_and_a_metric() {
    let (plugin, mut sidecar) = prepared();
    let port = free_port();
    sidecar
        .configure(format!("metrics_listen = '127.0.0.1:{port}'"))
        .start();
    sidecar.create("a");
    plugin.inject(
        Fault::on(Rpc::CreateSnapshot)
            .skip(1)
            .before(Step::Fail(Code::ResourceExhausted)),
    );
    schedule(&mut sidecar, "every = '100ms'\nkeep = 1\ndisks = ['a']");
    sidecar.wait_for("reconcile", |it| {
        it.to_string().contains("schedule_failing")
    });
    let has_metric = |value| {
        scrape(port).contains(&format!(
            "diskward_schedule_failing_disks{{schedule=\"s\"}} {value}"
        ))
    };
    eventually("the metric", || has_metric(1));
    assert_eq!((plugin.snapshots().len(), pruned(&plugin)), (1, 0));
    plugin.heal();
    eventually("it to recover", || has_metric(0) && pruned(&plugin) > 0);
}

#[test]
fn a_cluster_takes_each_once() {
    let Some(mut cluster) = Cluster::started("10s") else {
        return;
    };
    for disk in ["a", "b", "c", "d"] {
        cluster.members[0].create(format!("{disk} --label backup=yes"));
    }
    for member in &mut cluster.members {
        member.configure("schedules.s = { every = '1h', keep = 3, labels = { backup = 'yes' } }");
    }
    let reloads = Vec::from_iter(cluster.members.iter().map(|it| it.spawn("reload")));
    reloads.into_iter().for_each(|it| drop(it.wait().ok()));
    for member in &cluster.members {
        member.wait_for("snapshot list", |it| it.column("state") == ["ready"; 4]);
    }
    cluster.members[1].restart();
    cluster.members[1].assert_settled(&cluster.plugin);
    assert_eq!(cluster.plugin.calls(Rpc::CreateSnapshot).len(), 4);
}

fn hooks(sidecar: &Sidecar, before: &str) -> String {
    let log = sidecar.world().path("hooks");
    format!(
        "[schedules.s]\nevery = '1h'\nkeep = 3\ndisks = ['a']
        before = 'echo before $DISKWARD_SCHEDULE $DISKWARD_DISKS >> {log:?}; {before}'
        after = ['sh', '-c', 'echo after >> \"$0\"', {log:?}]"
    )
}

#[test]
fn the_snapshot_is_cut_between_before_and_after() {
    let (plugin, mut sidecar) = started();
    sidecar.create("a");
    let (file, world) = (publish(&sidecar, "a").join("file"), sidecar.world().clone());
    plugin.inject(Fault::on(Rpc::CreateSnapshot).before(Step::hold("cut")));
    let toml = hooks(&sidecar, &format!("echo flushed > {file:?}"));
    sidecar.configure(toml).run("reload").ok();
    plugin.wait_held("cut");
    assert_eq!(lines(&world, "hooks"), ["before s a"]);
    plugin.release("cut");
    sidecar.wait_for("schedule list", |it| !it[0]["last_success_at"].is_null());
    assert_eq!(lines(&world, "hooks"), ["before s a", "after"]);
    let cut = plugin.state().snapshots.remove(0).data_path.unwrap();
    assert_eq!(fs::read_to_string(cut.join("file")).unwrap(), "flushed\n");
}

#[test]
fn a_before_that_fails_takes_no_snapshot_and_after_still_runs() {
    let (plugin, mut sidecar) = started();
    sidecar.create("a");
    let toml = hooks(&sidecar, "echo the database is busy; exit 3");
    sidecar.configure(toml).run("reload").ok();
    sidecar.wait_for("schedule list", |it| {
        it[0]["problems"]
            .to_string()
            .contains("the database is busy")
    });
    assert_eq!(
        lines(sidecar.world(), "hooks")[..4],
        ["before s a", "after", "before s a", "after"]
    );
    assert_eq!(plugin.calls(Rpc::CreateSnapshot).len(), 0);
}

#[test]
fn after_runs_when_the_sidecar_is_killed_and_even_if_its_helper_is_too() {
    for kills_helper in [false, true] {
        let (plugin, mut sidecar) = started();
        let world = sidecar.world().clone();
        sidecar.create("a");
        plugin.inject(
            Fault::on(Rpc::CreateSnapshot)
                .times(1)
                .before(Step::hold("cut")),
        );
        let toml = hooks(&sidecar, "true");
        sidecar.configure(toml).run("reload").ok();
        plugin.wait_held("cut");
        if kills_helper {
            sidecar.signal(Signal::STOP);
            let helpers = world.pids_with(sidecar.state_dir().join("quiesced/s.json"));
            world.shell("kill -9 $1", &[helpers[0].to_string()]);
        }
        sidecar.kill();
        if !kills_helper {
            eventually("after to run unasked", || lines(&world, "hooks").len() == 2);
        }

        // What is cut now was not quiesced, so it must not count.
        plugin.release("cut");
        let late = eventually_some("the cut", || plugin.snapshots().pop());
        sidecar.start();
        sidecar.wait_for("schedule list", |it| !it[0]["last_success_at"].is_null());
        assert_tidy(&sidecar, &plugin);
        assert_eq!(
            lines(&world, "hooks"),
            ["before s a", "after", "before s a", "after"]
        );
        eventually(
            "only the later snapshot to be left",
            || matches!(&plugin.snapshots()[..], [only] if *only != late),
        );
    }
}

#[test]
fn a_before_whose_helper_is_killed_cannot_take_effect_after_after() {
    let (_plugin, mut sidecar) = started();
    let world = sidecar.world().clone();
    sidecar.create("a");
    let gate = world.write("gate", "");
    let toml = hooks(
        &sidecar,
        &format!(r#"sh -c "while test -e \$0; do sleep 0.05; done" {gate:?}; true"#),
    );
    sidecar.configure(toml).run("reload").ok();
    let first = eventually_some("it to run", || world.pids_with(&gate).pop());
    let helpers = world.pids_with(sidecar.state_dir().join("quiesced/s.json"));
    world.shell("kill -9 $1", &[helpers[0].to_string()]);
    eventually("after", || lines(&world, "hooks").len() >= 2);
    assert!(!world.pids_with(&gate).contains(&first));
    fs::remove_file(gate).unwrap();
}

#[test]
fn members_that_give_one_schedule_different_disks_and_times_each_keep_to_their_own() {
    let Some(mut cluster) = Cluster::started("10s") else {
        return;
    };
    let [slow, _] = ["a", "b"].map(|it| cluster.members[0].create(it));
    schedule(
        &mut cluster.members[0],
        "every = '1h'\nkeep = 1\ndisks = ['a']",
    );
    schedule(
        &mut cluster.members[1],
        "every = '100ms'\nkeep = 1\ndisks = ['b']",
    );
    for rounds in [2, 4, 6] {
        eventually("more rounds", || pruned(&cluster.plugin) >= rounds);
        cluster.members[0].run("reload").ok();
    }
    let listed =
        cluster.members[0].wait_for("schedule list", |it| !it[0]["last_success_at"].is_null());
    assert!(listed[0]["problems"].items().is_empty(), "{listed}");
    let state = cluster.plugin.state();
    assert_eq!(
        state
            .snapshots
            .iter()
            .filter(|it| it.source_volume_id == slow)
            .count(),
        1
    );
    assert!(
        state
            .deleted_snapshots
            .iter()
            .all(|it| it.record.source_volume_id != slow)
    );
}

#[test]
fn a_schedule_that_cannot_be_kept_as_written_is_refused_by_its_key() {
    let (_plugin, mut sidecar) = started();
    for (keys, words) in [
        ("every = '1h', disks = ['a']", "keep"),
        ("every = '1h', keep = 0, disks = ['a']", "keep"),
        ("every = '1h', keep = 1", "which disks"),
        (
            "every = '1h', cron = '* * * * *', keep = 1, disks = ['a']",
            "not both",
        ),
        (
            "cron = '0 30 2 * * *', keep = 1, disks = ['a']",
            "minute, hour",
        ),
        (
            "cron = '0 0 30 2 *', keep = 1, disks = ['a']",
            "no such day",
        ),
        (
            "cron = '30 2 * * *', time_zone = 'Mars/Base', keep = 1, disks = ['a']",
            "Mars/Base",
        ),
    ] {
        let output = sidecar
            .configure(format!("schedules.s = {{ {keys} }}"))
            .run_plain("reload");
        assert_ne!(output.code(), Some(0));
        assert_contains(output.stderr, &["schedules.s", words]);
        sidecar.unset("schedules");
    }
}
