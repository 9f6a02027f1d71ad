//! Records and members that disagree with this member's configuration.

use super::{Engine, Notice};
use crate::model::{PluginName, Reason, Result, refuse};

pub struct Moved {
    pub disks: u64,
    pub snapshots: u64,
    pub unfinished: u64,
    pub scope: &'static str,
}

impl Engine {
    pub async fn move_records(
        &self,
        _plugin: PluginName,
        _from: Option<PluginName>,
        _dry_run: bool,
    ) -> Result<Moved> {
        refuse!(Reason::Unsupported, "records cannot be moved")
    }

    pub(super) async fn configuration_differences(&self) -> Result<Vec<Notice>> {
        Ok(Vec::new())
    }
}
