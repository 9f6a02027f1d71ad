//! Export and import.

use fake_plugin::{Capability, Fault, Rpc, Step};

use super::*;

/// Runs a script in the world's directory, with `diskward` pointed at the sidecar.
fn script(sidecar: &Sidecar, text: &str) -> Output {
    let args = [
        sidecar.world().path(""),
        sidecar.socket(),
        binary("diskward"),
    ];
    let start = r#"cd "$1"; export DISKWARD_SOCKET="$2" PATH="${3%/*}:$PATH""#;
    sidecar
        .world()
        .try_shell(&format!("{start}\n{text}"), &args)
}

#[track_caller]
fn succeeds(sidecar: &Sidecar, text: &str) {
    let output = script(sidecar, text);
    assert_eq!(output.code(), Some(0), "{output}");
}

#[test]
fn all_that_a_file_has_survives_every_way_out_and_in() {
    let (plugin, sidecar) = started();
    let world = sidecar.world();
    sidecar.create("a");
    let Some(wanted) = using(&sidecar, "a", |it| {
        plant_everything(world, it).map(|()| everything_in(world, it))
    }) else {
        return;
    };
    assert_contains(
        &wanted,
        &[
            "sparse",
            "user.note=0x00ff0a41",
            "posix_acl_default",
            "4750 4321 8765",
        ],
    );
    succeeds(&sidecar, "for to in a.tar a.tar.zst a.tgz; do diskward disk export a --output $to; done
        for from in a.tar a.tar.zst a.tgz; do diskward disk import $from --input $from --size 1GiB; done
        diskward disk export a --output - | diskward disk import piped --input - --size 1GiB
        mkdir gnu; tar -xf a.tar -C gnu --xattrs --xattrs-include='*' --acls --numeric-owner
        diskward disk import directory --input gnu/ --size 1GiB");
    assert_eq!(everything_in(world, &world.path("gnu")), wanted);
    assert_eq!(
        fs::read(world.path("a.tar.zst")).unwrap()[..4],
        [0x28, 0xb5, 0x2f, 0xfd]
    );
    assert_eq!(fs::metadata(world.path("a.tar")).unwrap().len() >> 20, 0);
    assert_eq!(plugin.volumes().len(), 6);
    for volume in plugin.state().volumes {
        assert_eq!(everything_in(world, &volume.data_path.unwrap()), wanted);
    }
    assert_tidy(&sidecar, &plugin);
}

#[test]
fn it_imports_what_other_programs_wrote() {
    let (plugin, sidecar) = started();
    let (world, from) = (sidecar.world(), sidecar.world().path("from"));
    fs::create_dir(&from).unwrap();
    let Some(_) = plant_everything(world, &from).and(Need::BSDTAR.meet()) else {
        return;
    };
    for (name, packs) in [
        (
            "gnu",
            "tar --format=posix --sparse --xattrs --xattrs-include='*' --acls",
        ),
        ("bsd", "bsdtar --format=pax"),
    ] {
        succeeds(
            &sidecar,
            &format!(
                "{packs} -cf {name}.tar -C from .; diskward disk import {name} --input {name}.tar --size 1GiB"
            ),
        );
        assert_eq!(
            using(&sidecar, name, |it| everything_in(world, it)),
            everything_in(world, &from),
            "{name}"
        );
    }
    succeeds(
        &sidecar,
        "bsdtar -czf - -C from deep | cat > padded.tgz; diskward disk import padded --input padded.tgz --size 1GiB",
    );
    // The last is as `docker export` writes: no root, no `./`, and no padding after the end.
    for (name, packs) in [
        ("old", "tar --format=gnu -C from ."),
        ("ustar", "bsdtar --format=ustar -C from deep soft"),
        ("bare", "tar --format=pax -b 1 -C from deep hard soft"),
    ] {
        let packs = packs.replacen(" ", &format!(" -cf {name}.tar "), 1);
        succeeds(
            &sidecar,
            &format!("{packs}; diskward disk import {name} --input {name}.tar --size 1GiB"),
        );
        assert_eq!(
            using(&sidecar, name, |it| fs::read_to_string(it.join("soft"))
                .unwrap()),
            "text\n"
        );
    }
    assert_tidy(&sidecar, &plugin);
}

#[test]
fn an_acl_means_the_same_on_a_machine_with_other_users() {
    let (plugin, sidecar) = started();
    if !need_root() || Need::ACL.meet().is_none() {
        return;
    }
    succeeds(&sidecar, "mkdir from; touch from/file; setfacl -m u:daemon:r from/file
        diskward disk import a --input from --size 1GiB
        diskward disk export a --output - | LC_ALL=C sed s/user:daemon:/user:nosuch:/ | diskward disk import b --input - --size 1GiB");
    for volume in plugin.state().volumes {
        assert_contains(
            sidecar
                .world()
                .shell("getfacl $1/file", &[volume.data_path.unwrap()]),
            &["user:daemon:r--"],
        );
    }
}

#[test]
fn an_archive_that_is_cut_short_or_reaches_outside_leaves_no_disk() {
    if !need_root() {
        return;
    }
    let (plugin, sidecar) = started();
    succeeds(
        &sidecar,
        r#"mkdir from outside link; head -c 2048 /dev/urandom | tee from/a > from/b; echo kept > outside/file
        tar -cf whole.tar -C from a b; gzip -k whole.tar; cp whole.tar.gz disguised.tar; : > empty.tar
        head -c 1000 whole.tar > within.tar; head -c 2560 whole.tar > between.tar; head -c -4 whole.tar.gz > short.tar.gz
        tar -Pcf up.tar -C from --transform 's,^,../,' a
        tar -Pcf absolute.tar -C from --transform "s,^a,$PWD/outside/file," a
        ln -s "$PWD/outside" link/out; tar -cf through.tar -C link out; tar -rf through.tar -C from --transform 's,^a,out/file,' a"#,
    );
    for (file, words) in [
        ("within.tar", "truncated"),
        ("between.tar", "truncated"),
        ("short.tar.gz", "truncated"),
        ("empty.tar", "empty"),
        ("from/a", "not a tar"),
        ("disguised.tar", "compressed"),
        ("up.tar", "outside the disk"),
        ("absolute.tar", "outside the disk"),
        ("through.tar", "out/file"),
    ] {
        let line = format!(
            "disk import b --size 1GiB --input {}",
            sidecar.world().path(file).display()
        );
        assert_contains(failure(&sidecar, line), &[words]);
        assert_eq!(plugin.volumes().len(), 0, "{file}");
    }
    assert_eq!(
        sidecar
            .world()
            .shell("cat $1/*", &[sidecar.world().path("outside")])
            .trim(),
        "kept"
    );
    assert_tidy(&sidecar, &plugin);
}

#[test]
fn a_held_disk_is_exported_from_a_snapshot_or_live_if_the_user_accepts_that() {
    if !need_root() {
        return;
    }
    let (plugin, mut sidecar) = started();
    disk_with(&sidecar, "a", "before");
    let (path, world) = (publish(&sidecar, "a"), sidecar.world().clone());
    let line = |file| format!("disk export a --output {}", world.path(file).display());
    let archived = |file| world.shell("tar -xOf $1 ./file", &[world.path(file)]);
    plugin.inject(Fault::on(Rpc::CreateVolume).before(Step::hold("clone")));
    let export = sidecar.spawn(line("1.tar"));
    plugin.wait_held("clone");
    fs::write(path.join("file"), "after").unwrap();
    plugin.release("clone");
    export.wait().ok();
    assert_eq!(
        (
            archived("1.tar"),
            plugin.volumes().len(),
            plugin.snapshots().len()
        ),
        ("before".into(), 1, 0)
    );

    plugin
        .control()
        .configure(|it| it.disabled.extend([Capability::CreateDeleteSnapshot]))
        .unwrap();
    sidecar.restart();
    assert_contains(
        sidecar.run(line("2.tar")).refused("unsupported"),
        &["--live"],
    );
    assert!(!world.path("2.tar").exists());
    sidecar.run(line("2.tar") + " --live").ok();
    assert_eq!(archived("2.tar"), "after");
    assert_eq!(sidecar.run(line("1.tar") + " --live").code(), Some(2));
    assert_eq!(
        (archived("1.tar"), read(&sidecar, "a")),
        ("before".into(), "after".into())
    );
    assert_tidy(&sidecar, &plugin);
}

#[test]
fn a_block_disk_travels_as_a_raw_image() {
    if !Pool::is_possible() {
        return;
    }
    let mut sidecar = World::new().sidecar("sidecar");
    let _pool = Pool::configure(&mut sidecar, "local");
    sidecar.start();
    succeeds(&sidecar, "truncate -s 32M raw; head -c 1M /dev/urandom | dd of=raw bs=1M seek=7 conv=notrunc iflag=fullblock
        diskward disk import a --block --input raw --size 32MiB
        diskward disk export a --output a.img; cmp raw a.img; test $(du -k a.img | cut -f1) -lt 2048
        diskward disk export a --output a.img.zst; diskward disk import b --block --input a.img.zst --size 32MiB
        diskward disk move b --plugin local --size 64MiB
        diskward disk export b --output - | cat > b.img; cmp -n 32M raw b.img
        head -c 100000 raw > short");
    for (line, words) in [
        ("--input raw --size 16MiB", "does not fit"),
        ("--input short --size 32MiB", "truncated"),
    ] {
        assert_contains(
            script(&sidecar, &format!("diskward disk import c --block {line}")).stderr,
            &[words],
        );
    }
    let cut = script(
        &sidecar,
        "head -c 8M raw | diskward disk import c --block --input - --size 32MiB",
    );
    assert_contains(cut.stderr, &["truncated"]);
    assert_eq!(sidecar.run("disk list").ok().column("name"), ["a", "b"]);
}

#[test]
fn a_long_copy_shows_its_progress_and_ends_cleanly_however_it_is_stopped() {
    if !need_root() {
        return;
    }
    let (plugin, sidecar) = started();
    disk_with(&sidecar, "a", &"x".repeat(8 << 20));
    let fifo = sidecar.world().path("fifo");
    sidecar.world().shell("mkfifo $1", &[&fifo]);
    for how in ["cancel", "interrupt", "kill"] {
        let mut export = sidecar.spawn(format!("disk export a --output {}", fifo.display()));
        let mut pipe = fs::File::open(&fifo).unwrap();
        std::io::Read::read_exact(&mut pipe, &mut vec![0; 4 << 20]).unwrap();
        let id = sidecar.run("disk show a").ok().text("reserved_by");
        let shown = sidecar.wait_for(format!("op show {id}"), |it| {
            it["progress"]["seconds_left"].is_number()
        });
        assert!(
            (3 << 20..6 << 20).contains(&shown["progress"].number("bytes")),
            "{shown}"
        );
        assert_contains(
            sidecar.run_plain(format!("op show {id}")).stdout,
            &["MiB", "/s", "left"],
        );
        match how {
            "cancel" => drop(sidecar.run(format!("op cancel {id}")).ok()),
            "interrupt" => export.signal(Signal::INT),
            _ => export.signal(Signal::KILL),
        }
        assert_ne!(export.wait().code(), Some(0));
        assert_eq!(
            ended(&sidecar, &id),
            if how == "kill" { "failed" } else { "cancelled" }
        );
        assert_tidy(&sidecar, &plugin);
    }
}
