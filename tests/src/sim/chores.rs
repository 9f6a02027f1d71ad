//! What a sidecar does unasked: it purges the trash, and keeps a schedule.

use std::time::Duration;

use diskward::{
    model::{Asset, Error, Schedule, Selection, Text, Timing},
    rules::{schedule, trash},
};

use super::{World, name};

pub const KEEP: usize = 2;

impl World {
    /// What the engine does on a timer, since nothing signals it.
    pub(super) fn poll_chores(&mut self, node: usize) {
        self.wake_sequences(node, None);
        self.purge_soon(node);
    }

    pub(super) fn purge_soon(&mut self, node: usize) {
        if self.store.rows().any(|it: &Asset| it.trash.is_some()) {
            let delay = self.any_pause();
            self.in_process(node, delay, move |world| world.purge(node));
        }
    }

    fn purge(&mut self, node: usize) {
        let Ok((due, _)) = self.transact(node, |tx, env| trash::due(tx, env, None)) else {
            return;
        };
        for (id, purge) in due.items {
            // It may be taken out, and even put back, meanwhile.
            let delay = self.any_pause() / 8;
            self.in_process(node, delay, move |world| {
                if let Err(Error::Refused(why)) = world.submit(node, &purge)
                    && why.reason.retry_after().is_none()
                {
                    drop(
                        world.transact(node, |tx, env| trash::refused(tx, env, &id, &why.message)),
                    );
                }
            });
        }
    }

    pub(super) fn keep_schedule(&mut self, node: usize) {
        let Some(period) = self.scenario.snapshot_every else {
            return;
        };
        let selection = Selection::Disks([name("a"), name("b")].into());
        let how = Schedule {
            timing: Timing::Every(period),
            keep: KEEP,
            selection,
            hooks: None,
        };
        let planned = self.transact(node, |tx, env| {
            let selected = schedule::select(tx, &how)?;
            schedule::plan(tx, env, &name("often"), &how, &selected)
        });
        let delay = self.any_pause() / 8;
        self.in_process(node, delay, move |world| {
            let mut reports = Vec::new();
            for shot in planned.into_iter().flat_map(|it| it.shots) {
                let error = world.submit(node, &shot.submission).err();
                reports.push(schedule::Report::on(
                    &shot,
                    error.map(|it| Text::new(it.to_string())),
                ));
            }
            world.report_shots(node, reports);
        });
    }

    fn report_shots(&mut self, node: usize, reports: Vec<schedule::Report>) {
        let recorded = self.transact(node, |tx, env| {
            reports
                .iter()
                .try_for_each(|it| schedule::report(tx, env, &name("often"), it))
        });
        let delay = self.up_to(Duration::from_secs(2));
        self.in_process(node, delay, move |world| match recorded {
            Ok(()) => world.keep_schedule(node),
            Err(_) => world.report_shots(node, reports),
        });
    }
}
