//! Somebody sets the date. libfaketime shows the jump to the sidecar alone.

mod keeping;
mod leases;
mod pruning;

use std::{
    fs, thread,
    time::{Duration, SystemTime},
};

use diskward_tests::harness::*;
use fake_plugin::{Code, Fault, Rpc, Step};

const OFFSET: &str = "offset";

struct Jump {
    by: &'static str,
    restart: bool,
}

impl Jump {
    fn make(&self, sidecar: &mut Sidecar) {
        set_offset(sidecar, self.by);
        if self.restart {
            sidecar.restart();
        }
    }
}

fn set_offset(sidecar: &Sidecar, offset: &str) {
    let draft = sidecar.world().write("draft", offset);
    fs::rename(draft, sidecar.world().path(OFFSET)).unwrap();
}

/// Has the sidecar's date follow [`set_offset`]. On `None` the test has been reported as not run.
fn fake_date(sidecar: &mut Sidecar) -> Option<()> {
    let faketime = Need::new("faketime", "faketime").meet()?;
    let world = sidecar.world().clone();
    let ask = ["-m", "-f", "+0", "printenv", "LD_PRELOAD"];
    // It fails if a process that once had its id has left libfaketime's shared memory behind.
    let library = eventually_some("faketime to name its library", || {
        let asked = world.spawn(world.command(&faketime).args(ask)).wait();
        Some(asked.stdout).filter(|it| !it.is_empty())
    });
    let offset = world.write(OFFSET, "+0");
    sidecar
        .env("LD_PRELOAD", library.trim())
        .env("FAKETIME_TIMESTAMP_FILE", offset.to_str().unwrap())
        .env("FAKETIME_NO_CACHE", "1")
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    Some(())
}

/// Runs a test with a jump forward and one back, while running and across a restart.
fn with_each_jump(settings: &str, test: impl Fn(&Plugin, &mut Sidecar, Jump) + Sync) {
    let run = |jump| {
        let (plugin, mut sidecar) = prepared();
        if fake_date(&mut sidecar).is_none() {
            return;
        }
        sidecar
            .configure(format!("[plugins.fake]\n{settings}"))
            .start();
        test(&plugin, &mut sidecar, jump);
        sidecar.stop();
        let log = sidecar.log();
        let year = |line: Option<&str>| line.unwrap()[..4].parse::<u32>().unwrap();
        let (first, last) = (year(log.lines().next()), year(log.lines().last()));
        assert_ne!(first, last, "the sidecar never saw the jump");
    };
    thread::scope(|scope| {
        for by in ["+400d", "-400d"] {
            for restart in [false, true] {
                scope.spawn(move || run(Jump { by, restart }));
            }
        }
    });
}

#[test]
fn a_jump_of_the_date_neither_stalls_retries_nor_gives_them_up() {
    let settings = "retry_initial = '1s'\nretry_max = '1s'";
    with_each_jump(settings, |plugin, sidecar, jump| {
        plugin.inject(Fault::on(Rpc::CreateVolume).before(Step::Fail(Code::Internal)));
        let abandoned = sidecar.begin("disk create abandoned --size 1GiB");
        plugin.wait_answered(Rpc::CreateVolume, 1);
        sidecar.run(format!("op cancel {abandoned}")).ok();
        let id = sidecar.begin("disk create data --size 1GiB");
        sidecar.wait_for(format!("op show {id}"), |create| {
            !create["next_attempt_at"].is_null()
        });
        jump.make(sidecar);
        plugin.wait_answered(Rpc::CreateVolume, plugin.calls(Rpc::CreateVolume).len() + 6);
        assert_eq!(
            sidecar.run("leftover list").ok().column("state"),
            ["replaying"]
        );
        plugin.heal();
        sidecar.run(format!("op wait {id}")).ok();
    });
}

#[test]
fn a_jump_of_the_date_neither_cuts_a_settle_window_short_nor_keeps_it_open() {
    const WINDOW: Duration = Duration::from_secs(8);
    with_each_jump(
        &format!("settle_window = '{WINDOW:?}'"),
        |plugin, sidecar, jump| {
            let stall = Fault::on(Rpc::CreateVolume)
                .times(1)
                .after(Step::hold("made"));
            plugin.inject(stall.after(Step::Fail(Code::Unavailable)));
            let id = sidecar.begin("disk create data --size 1GiB");
            plugin.wait_held("made");
            sidecar.run(format!("op cancel {id}")).ok();
            let stalled = SystemTime::now();
            plugin.release("made");
            plugin.wait_answered(Rpc::DeleteVolume, 1);
            jump.make(sidecar);
            // A reload makes the sidecar look at every due time again.
            sidecar.signal(Signal::HUP);

            // The create, its replay, and the final check.
            let check = plugin.wait_answered(Rpc::CreateVolume, 3).remove(2);
            let waited = arrival(&check).duration_since(stalled).unwrap();
            assert!(waited >= WINDOW, "the final check came after {waited:?}");
            sidecar.assert_settled(plugin);
        },
    );
}
