//! Mounts under `mount_root` that no record explains.

use super::{Engine, Notice};
use crate::model::Result;

impl Engine {
    pub(super) async fn stray_mounts(&self) -> Result<Vec<Notice>> {
        Ok(Vec::new())
    }
}
