//! The units and the manual's PostgreSQL page, under a real systemd in namespaces of its own.

use super::*;
use crate::install::make;

const PAGE: &str = include_str!("../../../../docs/postgresql.md");

/// Leaves systemd no unit but the targets and ours, so that it starts nothing of this machine's.
const MACHINE: &str = r#"
cp -a root/usr/. /usr
mkdir units; cp /usr/lib/systemd/system/*.target /usr/lib/systemd/system/diskward* units
mount --bind units /usr/lib/systemd/system
for dir in /etc/systemd /usr/lib/systemd/system-generators; do mount -t tmpfs none $dir; done
mkdir /etc/systemd/system
printf '[Manager]\nDefaultStandardOutput=append:%s\n' "$PWD/logs/services.log" > /etc/systemd/system.conf
install -D /usr/share/diskward/diskward.example.toml /etc/diskward/diskward.toml
systemctl --root / enable diskward
chmod 755 . lib

group=$(findmnt -nt cgroup2 -o TARGET | head -1)$(sed -n 's/^0:://p' /proc/self/cgroup)/$(basename $PWD)
boot() {
    mkdir $group
    sh -c 'echo $$ > $0/cgroup.procs; exec "$@"' $group \
        unshare --pid --fork --kill-child --mount-proc --cgroup --net --uts --ipc sh -ec '
        mount -t tmpfs none /run; mount -t tmpfs none /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup
        mount -o bind,ro /proc/sys /proc/sys; mount --bind /dev/null /dev/console; mount --make-rshared /
        container=other exec /lib/systemd/systemd --unit=multi-user.target --log-target=null' &
    machine=$!
    until init=$(pgrep -x -P $machine systemd) && inside systemctl is-active -q multi-user.target; do
        kill -0 $machine; sleep 0.1
    done
}
inside() { nsenter --target $init --all --wd=$PWD "$@"; }
power_off() {
    kill -9 $init || true; wait $machine || true
    find $group -depth -type d -exec rmdir {} +
    for image in /var/lib/diskward/pools/*/*/*.img; do losetup -nO NAME -j $image | xargs -r losetup -d; done
}
trap power_off EXIT
"#;

fn commands() -> String {
    PAGE.split("```")
        .filter_map(|it| it.strip_prefix("sh\n"))
        .collect()
}

#[test]
fn the_manuals_postgresql_grows_its_disk_and_outlives_a_lost_mount_and_a_power_cut() {
    let needs = [
        Need::POSTGRESQL,
        Need::new("systemd-analyze", "systemd"),
        Need::new("pgrep", "procps"),
    ];
    if !Pool::is_possible() || needs.iter().any(|it| it.meet().is_none()) {
        return;
    }
    let world = World::new();
    make(&world, "stage", "DESTDIR", &world.path("root"));
    let checks = r#"
        echo "size $(df -BM --output=size /srv/appdb | tail -1 | xargs)"
        echo "owner $(stat -c '%U:%G %a' /srv/appdb)"
        sql checkpoint; sql "create table kept as select 4711"
        systemd-analyze verify --man=no diskward.service diskward-disk@appdb.service appdb.service 2>&1 | sed 's/^/complaint /'
        before=$(systemctl show -P MainPID appdb); systemctl restart diskward
        test "$before" = "$(systemctl show -P MainPID appdb)"
        systemctl stop diskward-disk@appdb
        echo "stopped $(systemctl is-active appdb) $(grep -c /srv/appdb /proc/self/mountinfo)"
        echo "waits $(diskward op show $(diskward op list --limit 1 | awk 'NR == 2 { print $1 }') | grep -c 'waits for')"
        systemctl start appdb"#;
    world.write("page", format!("apt() {{ :; }}\n{}{checks}", commands()));
    world.write("after", r#"runuser -u postgres -- psql -h /run/appdb -XAtc "select 'kept ' || kept::text from kept""#);
    let script = format!("{MACHINE} boot; inside sh -e page; power_off; boot; inside sh -e after");

    let mut machine = world.start_on_a_new_machine(&script);
    for milestone in ["CREATE TABLE", "auto_expand asked", "waits "] {
        eventually(milestone, || {
            machine.stdout().contains(milestone) || machine.status().is_some()
        });
    }
    let output = machine.wait();
    assert!(
        output.status.success() && !output.stdout.contains("complaint"),
        "{output}"
    );
    assert_contains(
        &output.stdout,
        &[
            "auto_expand asked to expand disk appdb to 600MiB, and it finished",
            "nothing can be written in its place",
            "owner postgres:postgres 750",
            "stopped inactive 0",
            "waits 0",
            "kept (4711)",
        ],
    );
    let size = output
        .stdout
        .split("\nsize ")
        .nth(1)
        .unwrap()
        .split('M')
        .next()
        .unwrap();
    assert!(size.parse::<u32>().unwrap() > 400, "{output}");
}
