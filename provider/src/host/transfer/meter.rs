//! How far a copy has got. One thread counts, and another tells.

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use crate::{model::CopyProgress, support::sync::lock};

#[derive(Clone)]
pub struct Meter(Arc<Mutex<(CopyProgress, Instant)>>);

impl Meter {
    pub fn start() -> Self {
        Self(Arc::new(Mutex::new((
            CopyProgress::default(),
            Instant::now(),
        ))))
    }

    pub fn add(&self, bytes: u64) {
        lock(&self.0).0.bytes += bytes;
    }

    pub fn set_total(&self, bytes: u64) {
        let progress = &mut lock(&self.0).0;
        if !progress.is_verifying {
            progress.total_bytes = Some(bytes);
        }
    }

    /// Starts again, with as much to read back as was copied.
    pub fn begin_verifying(&self) {
        let mut state = lock(&self.0);
        let total_bytes = Some(state.0.bytes);
        *state = (
            CopyProgress {
                is_verifying: true,
                total_bytes,
                ..Default::default()
            },
            Instant::now(),
        );
    }

    pub fn read(&self) -> CopyProgress {
        let bytes = lock(&self.0).0.bytes;
        self.read_as(bytes)
    }

    /// For a caller that knows better how much has been done.
    pub fn read_as(&self, bytes: u64) -> CopyProgress {
        let (progress, began) = *lock(&self.0);
        let bytes_per_second = (bytes as f64 / began.elapsed().as_secs_f64().max(0.001)) as u64;
        let total_bytes = progress.total_bytes.map(|it| it.max(bytes));
        CopyProgress {
            bytes,
            bytes_per_second,
            total_bytes,
            ..progress
        }
    }
}
