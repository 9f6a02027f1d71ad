//! Files within 16 MiB that are written to take the most memory.

use std::process::Command;

use super::*;

const ADDRESS_SPACE: u64 = 2_000_000_000;

fn filled(start: &str, piece: &str, end: &str) -> String {
    let count = ((16 << 20) - start.len() - end.len()) / piece.len();
    [start, &piece.repeat(count), end].concat()
}

fn numbered(start: &str, count: usize, line: impl Fn(usize) -> String) -> String {
    start.to_owned() + &(0..count).map(line).collect::<String>()
}

fn run_capped(sidecar: &Sidecar, line: &str) -> Output {
    let mut command: Command = sidecar.world().command("sh");
    let script = format!(
        "ulimit -v {} && exec \"$0\" {line} --json",
        ADDRESS_SPACE >> 10
    );
    command.args(["-c", &script]).arg(binary("diskward"));
    command.env("DISKWARD_SOCKET", sidecar.socket());
    sidecar.world().spawn(&mut command).wait()
}

#[test]
fn no_toml_file_aborts_a_command_or_a_reload() {
    let (_plugin, mut sidecar) = started();
    let pid = Pid::from_raw(sidecar.process().pid().try_into().unwrap());
    let cap = Rlimit {
        current: Some(ADDRESS_SPACE),
        ..getrlimit(Resource::As)
    };
    prlimit(pid, Resource::As, cap).unwrap();
    let long_key = format!("[plugins.{}]\n", "k".repeat(4 << 20));
    let nested = format!("{{{} = ", ["a"; 70].join("."));
    for (text, cause) in [
        (filled("a = [", "1,", "]"), "too much memory"),
        (filled("a = [", "{a.a.a.a.a.a=1},", "]"), "too much memory"),
        (
            numbered(&long_key, 10_000, |n| format!("k{n} = 1\n")),
            "plugins",
        ),
        (
            format!("a = {}1{}", nested.repeat(70), "}".repeat(70)),
            "unknown key",
        ),
    ] {
        fs::write(sidecar.config_file(), text).unwrap();
        let file = sidecar.config_file().display().to_string();
        for line in [
            &format!("config check {file}"),
            &format!("apply {file}"),
            "config reload",
        ] {
            let message = run_capped(&sidecar, line).error(2, "invalid_argument");
            assert_contains(message, &[cause]);
        }
    }
    sidecar.create("data");
}

#[test]
fn a_file_is_not_refused_for_its_comments_or_its_strings() {
    let (_plugin, sidecar) = started();
    let text = filled("disks.a.size = '1GiB'\n# ", "[a.b], ", "\n");
    sidecar.world().write("disks.toml", text);
    run_capped(&sidecar, "apply disks.toml").ok();
}

#[test]
fn a_long_chain_of_clones_is_read_and_a_mistake_in_every_entry_is_told_briefly() {
    let (_plugin, sidecar) = started();
    let entry = |n| format!("d{n} = {{ from_disk = 'd{}', profile = 'none' }}\n", n + 1);
    (sidecar.world()).write("disks.toml", numbered("[disks]\n", 100_000, entry));
    let message = run_capped(&sidecar, "apply disks.toml").error(2, "invalid_argument");
    assert_contains(&message, &["no profile none", "were not checked"]);
    assert!(message.lines().count() < 200);
}

#[test]
fn no_secrets_or_profile_mapping_aborts_a_check() {
    let (_plugin, mut sidecar) = prepared();
    let world = sidecar.world().clone();
    let (secrets, mapping) = (world.write("s.env", ""), world.write("m.json", "{}"));
    sidecar.configure(format!(
        "plugins.fake.secrets_file = {secrets:?}\n\
         [mesos]\nagent = '127.0.0.1:1'\nprofile_mapping = {mapping:?}"
    ));
    let check = format!("config check {}", sidecar.config_file().display());
    let mode = "{profile_matrix: {a: {volume_capabilities: {access_mode: {mode: [";
    let digits = format!("{{create_parameters: {{a: {}}}}}", "1-".repeat(100_000));
    for (file, text, cause) in [
        (&secrets, filled("k=", "v", ""), "1 MiB"),
        (
            &secrets,
            numbered("", 6000, |n| format!("k{n}=\n")),
            "5000 lines",
        ),
        (
            &mapping,
            filled(mode, "{\"\":0},", "]}}}}}"),
            "too much memory",
        ),
        (&mapping, digits, "not JSON"),
    ] {
        fs::write(file, text).unwrap();
        let message = run_capped(&sidecar, &check).error(2, "invalid_argument");
        assert_contains(message, &[cause]);
    }
}
