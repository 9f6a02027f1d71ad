//! `make demo` and `make demo-cluster`: the real programs, through the failures that orphan
//! volumes elsewhere.

use std::{
    error::Error,
    fs,
    io::{self, IsTerminal, Write},
    path::PathBuf,
    time::Instant,
};

use diskward_tests::harness::{
    Cluster, Fields, Output, Plugin, Pool, Sidecar, World, eventually, started_with,
};
use fake_plugin::{Fault, Rpc, Step};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const TIMINGS: &str = "
    rpc_timeouts = { CreateVolume = '1s' }
    retry_initial = '400ms'
    retry_max = '1s'
";
const GATE: &str = "made";
const GREETING: &str = "written before the restart";

struct Demo {
    sidecar: Sidecar,
    plugin: Plugin,
}

fn main() -> Outcome {
    if std::env::args()
        .nth(1)
        .is_some_and(|word| word == "cluster")
    {
        return takeover();
    }
    heading("A sidecar, and a fake CSI plugin that we can make misbehave");
    let (plugin, sidecar) = started_with(TIMINGS);
    let mut demo = Demo { sidecar, plugin };
    demo.run("status")?;
    demo.timeout()?;
    demo.kill()?;
    demo.cancel()?;
    demo.restore()?;
    demo.compare()?;
    real_disk()
}

fn real_disk() -> Outcome {
    if !Pool::is_at_hand() {
        say("As root, with loop devices and mkfs.ext4, this demo goes on to a real disk.");
        return Ok(());
    }
    heading("6. A real disk, from the built-in driver");
    let mut sidecar = World::new().sidecar("sidecar");
    let pool = Pool::configure(&mut sidecar, "local");
    sidecar.start();
    let run = |line: &str| {
        prompt(&format!("diskward {line}"));
        show(sidecar.run_plain(line))
    };
    let shell = |script: &str, dir: &str| {
        prompt(script);
        show(
            sidecar
                .world()
                .try_shell(&format!("dir=$1; {script}"), &[dir.trim_end()]),
        )
    };
    run("disk create real --size 64MiB")?;
    let dir = run("disk publish real --holder demo")?;
    shell("echo 'never synced' > $dir/hello; df -hT $dir", &dir)?;
    run("snapshot create first --disk real")?;
    say("Its size is a real bound.");
    shell("! head -c 100M /dev/zero > $dir/big", &dir)?;
    run("disk create restored --from-snapshot first")?;
    let dir = run("disk publish restored --holder demo")?;
    if shell("cat $dir/*", &dir)? != "never synced\n" {
        return Err("the copy does not hold what was written".into());
    }
    for disk in ["real", "restored"] {
        run(&format!("disk unpublish {disk} --holder demo"))?;
        run(&format!("disk destroy {disk}"))?;
    }
    run("snapshot destroy first")?;
    let (files, loops) = (pool.files().len(), pool.loops().len());
    heading(&format!("{files} files and {loops} loop devices are left."));
    match files + loops {
        0 => Ok(()),
        _ => Err("something was left behind".into()),
    }
}

fn takeover() -> Outcome {
    heading("Three sidecars, with one PostgreSQL and one fake storage array");
    let mut cluster = Cluster::started("5s").ok_or("this demo needs PostgreSQL")?;
    let run = |cluster: &Cluster, member: usize, line: &str| {
        prompt(&format!(
            "diskward {line}    # on {}",
            Cluster::name(member)
        ));
        show(cluster.members[member].run_plain(line))
    };
    run(&cluster, 0, "cluster members")?;

    heading("1. A member is killed during a create");
    cluster.plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(1)
            .after(Step::hold(GATE)),
    );
    run(
        &cluster,
        0,
        "disk create data --size 10GiB --id create-data --no-wait",
    )?;
    cluster.plugin.wait_held(GATE);
    let owner = cluster.caller(&cluster.plugin.calls(Rpc::CreateVolume)[0]);
    let (name, survivor) = (Cluster::name(owner), (owner + 1) % 3);
    say(&format!(
        "The ring gave it to {name}. The plugin has made the volume, and has not answered."
    ));
    prompt(&format!(
        "kill -9 {}    # {name}",
        cluster.members[owner].process().pid()
    ));
    let killed = Instant::now();
    cluster.members[owner].kill();
    cluster.plugin.release(GATE);

    heading("2. Its lease of 5s runs out, and another member takes over");
    run(&cluster, survivor, "op wait create-data")?;
    say(&format!(
        "That was {:.1?} after the kill.",
        killed.elapsed()
    ));
    run(&cluster, survivor, "op show create-data")?;
    run(&cluster, survivor, "cluster members")?;

    heading(&format!("3. {name} starts again, and gets its share back"));
    cluster.members[owner].start();
    cluster.wait_whole();
    run(&cluster, owner, "cluster members")?;
    cluster.assert_settled(owner, 1);
    run(&cluster, owner, "disk list")?;
    say(&format!(
        "In the plugin: {}",
        cluster.plugin.volumes().join(" ")
    ));
    heading("1 disk, 1 volume, no orphan.");
    Ok(())
}

impl Demo {
    fn timeout(&self) -> Outcome {
        heading("1. A create outlives its deadline");
        say("The plugin makes the volume, but does not answer within our deadline of 1s.");
        self.withhold_next_answer();
        let line = "disk create slow --size 10GiB --id create-slow";
        prompt(&format!("diskward {line}"));
        let create = self.sidecar.world().spawn(&mut self.sidecar.command(line));
        eventually("a replay", || create.stderr().contains("ABORTED"));
        self.plugin.release(GATE);
        show(create.wait())?;
        say("The same request was replayed until the plugin could answer it.");
        self.run("op show create-slow").map(drop)
    }

    fn kill(&mut self) -> Outcome {
        heading("2. The sidecar is killed during a create");
        self.begin_unanswered("data")?;
        self.kill_and_start();
        self.plugin.release(GATE);
        say("The intent was on disk before the call, so the new process takes it up.");
        self.run("op wait create-data").map(drop)
    }

    fn cancel(&self) -> Outcome {
        heading("3. A create is cancelled in flight");
        self.begin_unanswered("unwanted")?;
        self.run("op cancel create-unwanted")?;
        self.run("leftover list")?;
        self.plugin.release(GATE);
        say("The plugin answers at last. Now that its id is known, the volume is deleted.");
        self.sidecar.assert_settled(&self.plugin);
        self.run("leftover list").map(drop)
    }

    fn restore(&mut self) -> Outcome {
        heading("4. Data goes through a restart, a snapshot and a restore");
        let file = self.publish("data")?.join("hello");
        prompt(&format!("echo '{GREETING}' > {}", file.display()));
        fs::write(file, format!("{GREETING}\n"))?;
        self.kill_and_start();
        self.run("snapshot create nightly --disk data")?;
        self.run("disk create copy --from-snapshot nightly")?;

        let file = self.publish("copy")?.join("hello");
        prompt(&format!("cat {}", file.display()));
        let read = fs::read_to_string(file)?;
        indent(&read);
        if read.trim_end() != GREETING {
            return Err("the copy does not hold what was written".into());
        }
        for disk in ["copy", "data"] {
            self.run(&format!("disk unpublish {disk} --holder demo"))?;
        }
        Ok(())
    }

    fn compare(&self) -> Outcome {
        heading("5. The records against the plugin's own state");
        self.sidecar.assert_settled(&self.plugin);
        self.run("disk list")?;
        self.run("reconcile")?;
        let recorded = self.sidecar.run("disk list").ok().column("volume_id");
        let real = self.plugin.volumes();
        say(&format!("On record:     {}", recorded.join(" ")));
        indent(&format!("In the plugin: {}", real.join(" ")));
        if real != recorded {
            return Err("the plugin's volumes differ from the records".into());
        }
        heading(&format!(
            "{} disks, {} volumes, no orphan.",
            recorded.len(),
            real.len()
        ));
        Ok(())
    }

    fn withhold_next_answer(&self) {
        self.plugin.inject(
            Fault::on(Rpc::CreateVolume)
                .times(1)
                .after(Step::hold(GATE)),
        );
    }

    fn begin_unanswered(&self, disk: &str) -> Outcome {
        self.withhold_next_answer();
        self.run(&format!(
            "disk create {disk} --size 10GiB --id create-{disk} --no-wait"
        ))?;
        self.plugin.wait_held(GATE);
        say("The plugin has made the volume and has not answered: only it knows the id.");
        Ok(())
    }

    fn kill_and_start(&mut self) {
        prompt(&format!("kill -9 {}", self.sidecar.process().pid()));
        prompt(&format!(
            "diskward serve --config {} &",
            self.sidecar.config_file().display()
        ));
        self.sidecar.restart();
    }

    fn publish(&self, disk: &str) -> Outcome<PathBuf> {
        let path = self.run(&format!("disk publish {disk} --holder demo"))?;
        Ok(path.trim_end().into())
    }

    /// Shows a command and what it prints, and returns its standard output.
    fn run(&self, line: &str) -> Outcome<String> {
        prompt(&format!("diskward {line}"));
        show(self.sidecar.run_plain(line))
    }
}

fn show(output: Output) -> Outcome<String> {
    indent(&output.stderr);
    indent(&output.stdout);
    match output.code() {
        Some(0) => Ok(output.stdout),
        _ => Err(format!("`{}` ended with {}", output.command, output.status).into()),
    }
}

fn heading(text: &str) {
    print(&format!("\n{}", styled("1", &format!("== {text}"))));
}

fn prompt(command: &str) {
    print(&format!("\n  {}", styled("36", &format!("$ {command}"))));
}

fn say(text: &str) {
    print(&format!("\n  {text}"));
}

fn indent(text: &str) {
    text.lines().for_each(|line| print(&format!("  {line}")));
}

/// With nobody reading, the demo still runs to its end, where it stops what it started.
fn print(line: &str) {
    let _ = writeln!(io::stdout(), "{line}");
}

fn styled(style: &str, text: &str) -> String {
    let plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    if plain || !io::stdout().is_terminal() {
        return text.to_owned();
    }
    format!("\x1b[{style}m{text}\x1b[0m")
}
