//! When mounts were taken away on purpose. Nothing else excuses a path that fails.

use std::{sync::Mutex, time::SystemTime};

#[derive(Clone, PartialEq)]
pub enum Reach {
    Volume(String),
    Store(usize),
    Sidecar(usize),
}

#[derive(Default)]
pub struct Strikes(Mutex<Vec<Strike>>);

struct Strike {
    reach: Reach,
    from: SystemTime,
    /// `None` while it is under way.
    until: Option<SystemTime>,
}

impl Strikes {
    pub fn strike(&self, reach: Reach, act: impl FnOnce()) {
        let nth = {
            let (mut strikes, from, until) = (self.0.lock().unwrap(), SystemTime::now(), None);
            strikes.push(Strike { reach, from, until });
            strikes.len() - 1
        };
        act();
        self.0.lock().unwrap()[nth].until = Some(SystemTime::now());
    }

    /// The start of the first one that reached any of these, and was not over by `since`.
    pub fn first(&self, reaches: &[Reach], since: SystemTime) -> Option<SystemTime> {
        let strikes = self.0.lock().unwrap();
        // They are made one at a time.
        let recent = strikes.iter().rev();
        let recent = recent.take_while(|it| it.until.is_none_or(|until| until >= since));
        let ours = recent.filter(|it| reaches.contains(&it.reach));
        ours.map(|it| it.from).min()
    }
}
