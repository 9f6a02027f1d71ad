//! The part of the audit that judges "no wrong data". It asks no sidecar.

use std::{collections::HashMap, fs, path::Path, time::SystemTime};

use fake_plugin::{Call, Rpc};

use super::{
    Breach, Breaches, Run,
    occupant::{Occupant, Stay},
};
use crate::harness::{Plugin, arrival};

impl Run {
    /// What the users noticed on the way, and what shows without a sidecar.
    pub fn audit_node(&self) -> Breaches {
        let mut breaches = self.notes.breaches.clone();
        self.audit_paths(&mut breaches);
        let calls = self.rig.calls();
        audit_detaches(&calls, &mut breaches);
        self.audit_stays(&calls, &mut breaches);
        breaches
    }

    /// Every held path has come back unasked, and leads to its volume.
    fn audit_paths(&self, breaches: &mut Breaches) {
        for disk in &self.notes.disks {
            let Some(mount) = &disk.mount else { continue };
            let (name, path) = (&disk.name, mount.path.display());
            let (written, stored) = disk.data.write(&mount.path, "probe", name.as_bytes());
            let _ = fs::remove_file(mount.path.join("probe"));
            if written.is_ok() && stored.is_none() {
                let what = format!("a write to {path} is not in the volume of {name}");
                breaches.add(Breach::StrayWrite, what);
            }
            if let Err(error) = written.and(disk.read_back(&mount.path, breaches)) {
                let what = format!("{path}, of {name}, at the end: {error}");
                breaches.add(Breach::BadPath, what);
            }
        }
    }

    fn audit_stays(&self, calls: &[Call], breaches: &mut Breaches) {
        let mut by_volume = HashMap::<_, Vec<_>>::new();
        for call in calls {
            let Some(id) = &call.id else { continue };
            by_volume.entry(id).or_default().push(call);
        }
        for stay in &self.notes.stays {
            // A fault takes the disk from its occupant before the sidecar can.
            let struck = self.shared.strikes.first(&stay.reaches, stay.asked);
            let span = stay.from..struck.map_or(stay.until, |at| at.min(stay.until));
            let Some(calls) = by_volume.get(&stay.volume) else {
                continue;
            };
            let attach = calls
                .iter()
                .rfind(|it| it.rpc == Rpc::ControllerPublishVolume && arrival(it) < stay.from);
            let pulls = |call: &Call| match call.rpc {
                Rpc::NodeUnstageVolume | Rpc::DeleteVolume => true,
                // Other nodes, and this one's former ids, may have attachments to be undone.
                Rpc::ControllerUnpublishVolume => attach.is_some_and(|it| it.node == call.node),
                _ => false,
            };
            let mut during = calls.iter().filter(|it| span.contains(&arrival(it)));
            if let Some(call) = during.find(|it| pulls(it)) {
                let what = format!("{:?} of {}, at {}", call.rpc, stay.volume, call.at);
                breaches.add(Breach::PulledDisk, what);
            }
        }
    }

    /// Occupies a held disk while `act` has its plugin, its volume's id and its path.
    pub fn with_occupant(&mut self, act: impl FnOnce(&Plugin, &str, &Path)) {
        let mut disks = self.notes.disks.iter();
        // The plugin can do nothing to a holder's own directory.
        let held = disks.find_map(|it| {
            Some((
                it,
                it.mount.as_ref().filter(|it| it.path.ends_with("target"))?,
            ))
        });
        let (disk, mount) = held.unwrap();
        let (_occupant, from) = (Occupant::open(&mount.path).unwrap(), SystemTime::now());
        act(&self.rig.stores[disk.store].plugin, &disk.id, &mount.path);
        self.notes.stays.push(Stay {
            volume: disk.id.clone(),
            reaches: disk.reaches(mount.sidecar),
            asked: from,
            from,
            until: SystemTime::now(),
        });
    }
}

pub(super) fn audit_detaches(calls: &[Call], breaches: &mut Breaches) {
    for call in calls {
        let is_early = call.outcome.as_ref().is_some_and(|it| it.out_of_order);
        if let (Rpc::ControllerUnpublishVolume, Some(id), true) = (call.rpc, &call.id, is_early) {
            let what = format!("{id}, from {}, at {}", call.node, call.at);
            breaches.add(Breach::EarlyDetach, what);
        }
    }
}
