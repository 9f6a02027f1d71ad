//! A TCP link that a test can cut, or make long.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Condvar, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

/// While it is cut nothing passes and nothing is refused, as when packets are dropped.
pub struct Cable {
    port: u16,
    state: Arc<(Mutex<State>, Condvar)>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Whole,
    Cut,
    Dropped,
}

impl Cable {
    /// Leads to a loopback port.
    pub fn to(far: u16) -> Self {
        Self::long(far, Duration::ZERO)
    }

    /// Adds `delay` to each round trip, and takes nothing from the rate.
    pub fn long(far: u16, delay: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::new((Mutex::new(State::Whole), Condvar::new()));
        let shared = state.clone();
        thread::spawn(move || {
            for near in listener
                .incoming()
                .flatten()
                .take_while(|_| passes(&shared))
            {
                let Ok(far) = TcpStream::connect(("127.0.0.1", far)) else {
                    continue;
                };
                let copies = (far.try_clone().unwrap(), near.try_clone().unwrap());
                for ((from, to), delay) in [((near, far), delay), (copies, Duration::ZERO)] {
                    let shared = shared.clone();
                    thread::spawn(move || carry(from, to, delay, &shared));
                }
            }
        });
        Self { port, state }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn cut(&self) {
        self.set(State::Cut);
    }

    /// What was held up is delivered, however late.
    pub fn mend(&self) {
        self.set(State::Whole);
    }

    fn set(&self, state: State) {
        *self.state.0.lock().unwrap() = state;
        self.state.1.notify_all();
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        self.set(State::Dropped);
        // Wakes the listener.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

/// Waits out a cut.
fn passes((state, changed): &(Mutex<State>, Condvar)) -> bool {
    let state = changed.wait_while(state.lock().unwrap(), |state| *state == State::Cut);
    *state.unwrap() == State::Whole
}

fn carry(mut from: TcpStream, to: TcpStream, delay: Duration, state: &(Mutex<State>, Condvar)) {
    let _ = to.set_nodelay(true);
    let pass_on = |bytes: &[u8]| {
        let has_passed = passes(state) && !bytes.is_empty() && (&to).write_all(bytes).is_ok();
        if !has_passed {
            let _ = to.shutdown(Shutdown::Both);
        }
        has_passed
    };
    let (sent, under_way) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::scope(|scope| {
        let arrive = |(due, bytes): (Instant, Vec<u8>)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            pass_on(&bytes)
        };
        if !delay.is_zero() {
            scope.spawn(move || under_way.into_iter().all(arrive));
        }
        let mut buffer = [0; 16 << 10];
        loop {
            let read = from.read(&mut buffer).unwrap_or(0);
            let goes_on = match delay.is_zero() {
                true => pass_on(&buffer[..read]),
                false => sent
                    .send((Instant::now() + delay, buffer[..read].into()))
                    .is_ok(),
            };
            if !goes_on || read == 0 {
                return;
            }
        }
    });
}
