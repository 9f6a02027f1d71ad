//! Work that blocks, off the async threads.

use std::io;

use tokio::sync::oneshot;

/// Starts `work`, which runs to its end even if the answer is dropped.
pub fn start<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = io::Result<T>> {
    let (answer, answered) = oneshot::channel();
    detach(Box::new(move || drop(answer.send(work()))));
    async { (answered.await).map_err(|_| io::Error::other("its thread failed; see the log")) }
}

/// Boxed, since tokio compiles a task's whole life again for each type of closure.
pub fn detach(work: Box<dyn FnOnce() + Send>) {
    tokio::task::spawn_blocking(work);
}
