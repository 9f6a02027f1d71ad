//! The disk under the ledger: full, read-only, failing to sync, or damaged.

mod lost;

use std::{fs, path::Path};

use diskward::{
    client::{Client, Error},
    proto::{CreateDisk, SubmitRequest, submit_request::Request},
};
use diskward_tests::harness::*;
use fake_plugin::{Fault, Rpc, Step};
use rustix::{
    mount::{MountFlags, mount, mount_remount},
    process::{Pid, Resource, Rlimit, getrlimit, prlimit},
};

const LOG: &str = "ledger.db-wal>";
const MAIN_FILE: &str = "ledger.db>";
const FAILING_SYNC: &str = "fsync,fdatasync:error=EIO";

/// Submits a create once, where the command line would keep trying, and expects a "not now".
#[track_caller]
fn assert_not_accepted(sidecar: &Sidecar, name: &str) {
    assert_contains(unavailable(sidecar, name), &[name, "same id"]);
}

/// The refusal of a create while the ledger cannot be used.
#[track_caller]
fn unavailable(sidecar: &Sidecar, name: &str) -> String {
    let create = CreateDisk {
        name: name.into(),
        size_bytes: 1 << 30,
        ..Default::default()
    };
    let request = SubmitRequest {
        id: name.into(),
        request: Some(Request::CreateDisk(create)),
        ..Default::default()
    };
    let answer = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = Client::unix(sidecar.socket())?.patience(Default::default());
        client.submit(request).await
    });
    let error: Error = answer.unwrap_err();
    assert_eq!(error.code(), "ledger_unavailable", "{error}");
    error.to_string()
}

/// One call is answered and one request arrives while the ledger cannot be written.
/// `mark_stale` returns what mends it.
fn outlives<Mend: FnOnce()>(mark_stale: impl FnOnce(&mut Sidecar) -> Option<Mend>) {
    let (plugin, mut sidecar) = started();
    let held = Fault::on(Rpc::CreateVolume).times(1);
    plugin.inject(held.after(Step::hold("made")));
    sidecar.begin("disk create early --size 1GiB --id early");
    plugin.wait_held("made");

    let Some(mend) = mark_stale(&mut sidecar) else {
        return;
    };
    plugin.release("made");
    let status = sidecar.wait_for("status", |status| status["healthy"] == false);
    assert_contains(status.text("not_ready"), &["cannot be written"]);
    assert_not_accepted(&sidecar, "late");
    assert_eq!(sidecar.run("op show early").json()["state"], "pending");
    assert_eq!(plugin.calls(Rpc::CreateVolume).len(), 1);

    mend();
    sidecar.run("op wait early").ok();
    sidecar.wait_healthy();
    sidecar.create("late --id late");
    // The answer that could not be recorded was kept, and not asked for again.
    assert_eq!(plugin.calls(Rpc::CreateVolume).len(), 2);
    sidecar.restart();
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.volumes().len(), 2);
}

fn injecting(inject: &str) -> impl FnOnce(&mut Sidecar) -> Option<Box<dyn FnOnce()>> {
    move |sidecar| {
        let strace = Strace::attach(sidecar, inject)?;
        Some(Box::new(|| drop(strace.detach())))
    }
}

#[test]
fn nothing_is_acknowledged_or_sent_while_files_cannot_grow() {
    outlives(|sidecar| {
        let pid = Pid::from_raw(sidecar.process().pid().try_into().unwrap());
        let usual = getrlimit(Resource::Fsize);
        let none = Rlimit {
            current: Some(0),
            ..usual
        };
        prlimit(pid, Resource::Fsize, none).unwrap();
        Some(move || assert_eq!(prlimit(pid, Resource::Fsize, usual), Ok(none)))
    });
}

/// A file system with open files turns read-only only by its own decision, so this is imitated.
#[test]
fn nothing_is_acknowledged_or_sent_while_the_file_system_is_read_only() {
    outlives(injecting("pwrite64,ftruncate:error=EROFS"));
}

#[test]
fn nothing_is_acknowledged_or_sent_while_syncs_fail() {
    outlives(injecting(FAILING_SYNC));
}

/// Gives the sidecar a state directory of 4 MiB.
#[track_caller]
fn on_small_disk(sidecar: &Sidecar) -> bool {
    let dir = sidecar.state_dir();
    fs::create_dir(&dir).unwrap();
    let mounted = mount(
        "tmpfs",
        dir,
        "tmpfs",
        MountFlags::empty(),
        c"size=4m,mode=700",
    );
    mounted
        .inspect_err(|error| not_run(&format!("it needs the right to mount: {error}")))
        .is_ok()
}

fn fill(file: &Path) {
    let error = fs::write(file, vec![1; 5 << 20]).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
}

#[test]
fn a_full_disk_is_waited_out_while_running_and_at_every_start() {
    let (plugin, mut sidecar) = prepared();
    if !on_small_disk(&sidecar) {
        return;
    }
    let ballast = sidecar.state_dir().join("ballast");
    for name in ["first", "second"] {
        fill(&ballast);
        sidecar.launch();
        sidecar.wait_for("status", |status| {
            let why = status["not_ready"].as_str();
            why.is_some_and(|why| why.contains("waits for its database"))
        });
        fs::remove_file(&ballast).unwrap();
        sidecar.wait_healthy();

        let calls = plugin.calls(Rpc::CreateVolume).len();
        fill(&ballast);
        assert_not_accepted(&sidecar, name);
        assert_eq!(plugin.calls(Rpc::CreateVolume).len(), calls);
        fs::remove_file(&ballast).unwrap();
        sidecar.create(format!("{name} --id {name}"));
        sidecar.assert_settled(&plugin);
        sidecar.stop();
    }
    assert_eq!(plugin.volumes().len(), 2);
}

#[test]
fn a_read_only_state_directory_is_refused_before_any_call() {
    let (plugin, mut sidecar) = prepared();
    if !on_small_disk(&sidecar) {
        return;
    }
    sidecar.start();
    sidecar.create("data");
    sidecar.stop();
    let calls = plugin.control().calls().unwrap().calls.len();
    // Until a child that another test is starting has let go of the mount, it is busy.
    eventually("the remount", || {
        mount_remount(sidecar.state_dir(), MountFlags::RDONLY, "").is_ok()
    });
    sidecar.launch();
    let output = sidecar.wait();
    assert_eq!(output.code(), Some(1), "{output}");
    assert_contains(output.stderr, &["Read-only file system", "state_dir"]);
    assert_eq!(plugin.control().calls().unwrap().calls.len(), calls);
}

/// Asserts that before `word` first went out on a socket, it was written to `file`,
/// and a sync of that file then began and succeeded.
#[track_caller]
fn assert_durable_before_sent(trace: &[String], file: &str, word: &str) {
    let is_sent = |line: &String| line.contains("<socket:") && line.contains(word);
    let sent = trace.iter().position(is_sent);
    let mut before = trace[..sent.unwrap_or_else(|| panic!("{word} was never sent"))].iter();
    assert!(
        before.any(|line| line.contains("pwrite64(") && line.contains(file) && line.contains(word)),
        "{word} was sent before it was written to {file}"
    );
    let sync = before.find(|line| line.contains("sync(") && line.contains(file));
    let ended = match sync {
        Some(begun) if begun.ends_with("<unfinished ...>") => {
            before.find(|line| line.contains("sync resumed>"))
        }
        whole => whole,
    };
    assert!(
        ended.is_some_and(|line| line.contains(" = 0")),
        "{word} was sent before {file} was synced: {sync:?}, {ended:?}"
    );
}

#[test]
fn the_sync_precedes_the_call_and_both_answers() {
    let (plugin, mut sidecar) = started();
    // A slow sync gives anything that does not wait for it the time to overtake.
    let Some(strace) = Strace::attach(&mut sidecar, "fsync,fdatasync:delay_enter=300ms") else {
        return;
    };
    let id = sidecar.begin("disk create data --size 1GiB");
    let volume = sidecar.run(format!("op wait {id}")).ok().text("volume_id");
    let trace = strace.detach();
    let csi_name = plugin.calls(Rpc::CreateVolume).remove(0).name.unwrap();
    for word in [&id, &csi_name, &volume] {
        assert_durable_before_sent(&trace, LOG, word);
    }
}

#[test]
fn a_sync_that_failed_once_is_followed_by_new_writes_and_not_by_another_sync() {
    let (plugin, mut sidecar) = started();
    let Some(strace) = Strace::attach(&mut sidecar, &format!("{FAILING_SYNC}:when=1")) else {
        return;
    };
    assert_not_accepted(&sidecar, "data");
    sidecar.create("data --id data");
    let trace = strace.detach();
    let failed = trace.iter().position(|line| line.contains("(INJECTED)"));
    let [call] = &plugin.calls(Rpc::CreateVolume)[..] else {
        panic!("the refused create was sent too");
    };
    assert_durable_before_sent(&trace[failed.unwrap()..], LOG, call.name.as_ref().unwrap());
}

/// The kernel keeps such pages readable, but may never write them.
#[test]
fn what_a_failed_sync_left_in_the_log_is_written_again_after_a_restart() {
    let (plugin, mut sidecar) = started();
    let Some(_failing) = Strace::attach(&mut sidecar, FAILING_SYNC) else {
        return;
    };
    assert_not_accepted(&sidecar, "data");
    sidecar.kill();

    let Some(strace) = Strace::launch(&sidecar) else {
        return;
    };
    sidecar.wait_healthy();
    let csi_name = sidecar.run("op wait data").ok().text("csi_name");
    assert_durable_before_sent(&strace.lines(), MAIN_FILE, &csi_name);
    sidecar.assert_settled(&plugin);
}

#[test]
fn a_damaged_record_is_named_and_holds_up_no_other_work() {
    let (plugin, mut sidecar) = started();
    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(2)
            .after(Step::hold("made")),
    );
    for name in ["damaged", "intact"] {
        sidecar.begin(format!("disk create {name} --size 1GiB --id {name}"));
    }
    plugin.control().wait_held("made", 2).unwrap();
    sidecar.kill();
    plugin.release("made");
    let damage = "UPDATE intents SET body = '{' WHERE body LIKE '%damaged%' RETURNING key";
    let key: String = rusqlite::Connection::open(sidecar.ledger())
        .and_then(|ledger| ledger.query_row(damage, [], |row| row.get(0)))
        .unwrap();

    sidecar.launch();
    sidecar.wait_for("op show intact", |intact| intact["state"] == "finished");
    sidecar.create("new");
    assert_contains(
        sidecar.run("status").exits(3).text("not_ready"),
        &[&key, "damaged"],
    );
}
