//! Bringing data back and taking it along. These tests judge by the files in the plugins' volumes.

mod archives;
mod groups;
mod kills;
mod moving;
mod schedules;
mod undoing;

use std::{fs, path::Path};

use diskward_tests::harness::*;

use crate::drivers::{hosting, publish};

/// With the plugins `fake` and `other`.
fn two_plugins() -> (Plugin, Plugin, Sidecar) {
    let (plugin, mut sidecar) = prepared();
    let mut other = sidecar.world().plugin("other");
    other.start();
    sidecar.attach(&other).start();
    (plugin, other, sidecar)
}

#[track_caller]
fn using<T>(sidecar: &Sidecar, disk: &str, work: impl FnOnce(&Path) -> T) -> T {
    let done = work(&publish(sidecar, disk));
    sidecar
        .run(format!("disk unpublish {disk} --holder test"))
        .ok();
    done
}

#[track_caller]
fn write(sidecar: &Sidecar, disk: &str, text: &str) {
    using(sidecar, disk, |path| {
        fs::write(path.join("file"), text).unwrap()
    });
}

#[track_caller]
fn read(sidecar: &Sidecar, disk: &str) -> String {
    using(sidecar, disk, |path| {
        fs::read_to_string(path.join("file")).unwrap_or_default()
    })
}

/// Makes a disk whose file has this text, and returns its volume's id. Options may follow the name.
#[track_caller]
fn disk_with(sidecar: &Sidecar, disk: &str, text: &str) -> String {
    let id = sidecar.create(disk);
    write(sidecar, disk.split(' ').next().unwrap(), text);
    id
}

/// What each of the plugin's volumes has in its file, sorted.
fn contents(plugin: &Plugin) -> Vec<String> {
    let files = plugin
        .state()
        .volumes
        .into_iter()
        .map(|it| it.data_path.unwrap().join("file"));
    let mut texts = Vec::from_iter(files.map(|it| fs::read_to_string(it).unwrap_or_default()));
    texts.sort();
    texts
}

/// Waits for an operation to end, and returns its state.
#[track_caller]
fn ended(sidecar: &Sidecar, id: &str) -> String {
    sidecar
        .wait_for(format!("op show {id}"), |it| it["state"] != "pending")
        .text("state")
}

/// Runs a command that must fail, and returns all that it says.
#[track_caller]
fn failure(sidecar: &Sidecar, line: impl AsRef<str>) -> String {
    let output = sidecar.run_plain(line);
    assert_eq!(output.code(), Some(1), "{output}");
    output.stderr
}

/// Nothing is left of any operation: no volume, snapshot or mount that is not on record.
#[track_caller]
fn assert_tidy(sidecar: &Sidecar, plugin: &Plugin) {
    sidecar.wait_for("op list --state pending", |it| it.items().is_empty());
    sidecar.wait_for("trash list", |it| it.items().is_empty());
    sidecar.assert_settled(plugin);
    let state = plugin.state();
    assert_eq!(
        (
            state.publications.len(),
            state.stagings.len(),
            state.attachments.len()
        ),
        (0, 0, 0)
    );
    assert!(
        sidecar
            .run("disk list")
            .ok()
            .items()
            .iter()
            .all(|it| it["reserved_by"].is_null())
    );
}

/// Fills a directory with all that a copy could lose. `None` if the test was reported as not run.
fn plant_everything(world: &World, dir: &Path) -> Option<()> {
    (need_root().then_some(()))
        .and(Need::ACL.meet())
        .and(Need::ATTR.meet())?;
    let script = r#"cd "$1"
        mkdir -p deep/er 'a dir' empty; echo text > deep/er/file; ln deep/er/file hard; ln -s deep/er/file soft
        ln -s /etc/passwd absolute; mkfifo fifo; mknod null c 1 3; echo x > 'a dir/new
line'; echo x > "$(printf 'latin\351')"; echo x > "$(printf 'long%0200d' 1)"; echo x > ./-dash
        truncate -s 64M holes; echo end >> holes
        echo x > setuid; chown 4321:8765 setuid; chmod 4750 setuid; chown -h 77:78 soft
        setfattr -n user.note -v 0x00ff0a41 hard; setfattr -n trusted.note -v kept deep
        setfacl -m u:1234:r-x deep/er/file; setfacl -d -m g:99:rw- deep; chmod 500 empty
        chown 999:999 .; chmod 710 .
        find . -exec touch -h -d '2001-02-03 04:05:06' {} +"#;
    world.shell(script, &[dir]);
    Some(())
}

/// All that is known of a directory's files, in a form to compare.
fn everything_in(world: &World, dir: &Path) -> String {
    let script = r#"cd "$1"; export LC_ALL=C; {
        find . -name lost+found -prune -o -type d -printf '%p %m %U %G %T@\n' -o -printf '%p %y %m %U %G %T@ %s %n %l\n' | sort
        find . -type f -exec md5sum {} + | sort
        find . -name lost+found -prune -o -print0 | sort -z | xargs -0 getfattr -h -d -e hex -m '^(user|trusted.note|system.posix)'
        find holes -size +1M -printf '%k\n' | awk '{ print $1 < 1024 ? "sparse" : "full" }'
    } | cat -v"#;
    world.shell(script, &[dir])
}
