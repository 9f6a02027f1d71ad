//! The metrics about what comes and goes: disks, schedules and members. They are made anew for each scrape,
//! so none outlives its subject.

use std::cmp::Reverse;

use prometheus_client::{encoding::EncodeLabelSet, metrics::family::Family, registry::Registry};

use super::Count;
use crate::model::{AssetName, Member, MemberState, PluginName, ScheduleName, Space, Time};

#[derive(Default)]
pub struct Census {
    pub is_ledger_usable: bool,
    /// Empty while the ledger cannot be read.
    pub members: Vec<Member>,
    pub disks: Vec<DiskGauge>,
    pub most_disks: usize,
    pub schedules: Vec<ScheduleGauge>,
}

pub struct ScheduleGauge {
    pub name: ScheduleName,
    /// The disks for which it keeps failing.
    pub failing: u64,
    pub taken_at: Option<Time>,
}

/// A disk that is mounted on this member.
#[derive(Clone, Debug)]
pub struct DiskGauge {
    pub name: AssetName,
    pub plugin: PluginName,
    pub space: Option<Space>,
    pub is_healthy: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct ByDisk {
    disk: String,
    plugin: PluginName,
}

type Figure = fn(&DiskGauge) -> Option<u64>;

const OF_EACH_DISK: [(&str, &str, Figure); 6] = [
    ("disk_used_bytes", "Space that a disk's files take", |it| {
        Some(it.space?.used)
    }),
    ("disk_available_bytes", "Space that a disk has left", |it| {
        Some(it.space?.available)
    }),
    (
        "disk_capacity_bytes",
        "The size of a disk's file system",
        |it| Some(it.space?.total),
    ),
    (
        "disk_used_inodes",
        "Inodes that a disk's files take",
        |it| Some(it.space?.inodes?.used),
    ),
    (
        "disk_capacity_inodes",
        "Inodes that a disk has in all",
        |it| Some(it.space?.inodes?.total),
    ),
    (
        "disk_healthy",
        "Whether a disk's mounts work and its driver has no complaint",
        |it| Some(it.is_healthy.into()),
    ),
];

impl Census {
    pub(super) fn registry(&self) -> Registry {
        let mut registry = Registry::with_prefix("diskward");
        let mut disks = Vec::from_iter(&self.disks);
        // Those that an alert would be about are the last to be left out.
        disks.sort_by_key(|it| {
            (
                it.is_healthy,
                Reverse(it.space.map(|it| it.percent_used())),
                &it.name,
            )
        });
        disks.truncate(self.most_disks);
        for (name, help, figure) in OF_EACH_DISK {
            let family = Family::<ByDisk, Count>::default();
            for (it, value) in disks.iter().filter_map(|it| Some((it, figure(it)?))) {
                let (disk, plugin) = (it.name.to_string(), it.plugin.clone());
                family.get_or_create(&ByDisk { disk, plugin }).set(value);
            }
            registry.register(name, help, family);
        }

        let [failing, taken_at] = [(); 2].map(|()| Family::<[(&str, String); 1], Count>::default());
        for it in &self.schedules {
            let labels = [("schedule", it.name.to_string())];
            failing.get_or_create(&labels).set(it.failing);
            if let Some(at) = it.taken_at {
                taken_at
                    .get_or_create(&labels)
                    .set(at.since(Time::default()).as_secs());
            }
        }
        registry.register(
            "schedule_failing_disks",
            "Disks for which a schedule keeps failing",
            failing,
        );
        registry.register(
            "schedule_last_success_timestamp_seconds",
            "The oldest of the latest snapshots of a schedule's disks",
            taken_at,
        );

        let members = Family::<[(&str, String); 1], Count>::default();
        let states = [
            MemberState::Active,
            MemberState::Unreachable,
            MemberState::Left,
        ];
        for state in states.into_iter().filter(|_| !self.members.is_empty()) {
            let count = self.members.iter().filter(|it| it.state == state).count();
            members
                .get_or_create(&[("state", state.to_string())])
                .set(count as u64);
        }
        registry.register("members", "Members of the cluster", members);

        let omitted = (self.disks.len() - disks.len()) as u64;
        let singles = [
            (
                "disks_without_metrics",
                "Mounted disks beyond limits.disk_metrics",
                omitted,
            ),
            (
                "ledger_up",
                "Whether the ledger can be read and written",
                self.is_ledger_usable.into(),
            ),
        ];
        for (name, help, value) in singles {
            let gauge = Count::default();
            gauge.set(value);
            registry.register(name, help, gauge);
        }
        registry
    }
}
