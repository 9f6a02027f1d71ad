//! One answer for everybody who waits for it.

use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use super::sync::lock;

/// Makes one answer at a time. Callers that arrive meanwhile share the next, so that nobody
/// is told of a moment before they asked.
pub struct Shared<T>(Arc<Rounds<T>>);

struct Rounds<T> {
    /// The answer that has been asked for, and is not begun.
    next: Mutex<Option<watch::Receiver<Option<T>>>>,
    making: tokio::sync::Mutex<()>,
}

impl<T> Default for Shared<T> {
    fn default() -> Self {
        Self(Arc::new(Rounds {
            next: Mutex::default(),
            making: tokio::sync::Mutex::default(),
        }))
    }
}

impl<T: Clone + Send + Sync + 'static> Shared<T> {
    /// The first caller's `make` serves all, in a task of its own, since that caller may leave.
    /// `None` if it panicked.
    pub async fn get<F>(&self, make: impl FnOnce() -> F + Send + 'static) -> Option<T>
    where
        F: Future<Output = T> + Send,
    {
        let queue = || {
            let (rounds, (made, answer)) = (self.0.clone(), watch::channel(None));
            tokio::spawn(async move {
                let _alone = rounds.making.lock().await;
                *lock(&rounds.next) = None;
                made.send_replace(Some(make().await));
            });
            answer
        };
        let mut answer = lock(&self.0.next).get_or_insert_with(queue).clone();
        answer.wait_for(Option::is_some).await.ok()?.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::atomic::{AtomicU32, Ordering::Relaxed},
        task::{Context, Waker},
    };

    use tokio::{sync::Semaphore, task::yield_now};

    use super::*;

    #[tokio::test]
    async fn late_callers_share_the_next_answer_even_if_the_first_of_them_leaves() {
        static BEGUN: AtomicU32 = AtomicU32::new(0);
        static MAY_END: Semaphore = Semaphore::const_new(0);
        let shared = Shared::default();
        let ask = || {
            let mut asked = Box::pin(shared.get(|| async {
                let nth = BEGUN.fetch_add(1, Relaxed);
                drop(MAY_END.acquire().await);
                nth
            }));
            let polled = asked.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            assert!(polled.is_pending());
            asked
        };
        let early = ask();
        while BEGUN.load(Relaxed) == 0 {
            yield_now().await;
        }
        let [leaves, late, later] = [ask(), ask(), ask()];
        drop(leaves);
        MAY_END.add_permits(1);
        assert_eq!([early.await, late.await, later.await], [0, 1, 1].map(Some));
        assert_eq!(BEGUN.load(Relaxed), 2);
    }
}
