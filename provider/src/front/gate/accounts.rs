//! What each of a listener's connections holds, and which must be closed for it.

use std::time::{Duration, Instant};

use bytesize::ByteSize;
use foldhash::{HashMap, HashMapExt};
use tokio_util::sync::CancellationToken;

/// For a caller to send a request whole, or to read an answer.
const DEADLINE: Duration = Duration::from_secs(30);
/// The same for an answer, while another listing waits for memory.
const DEADLINE_UNDER_PRESSURE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Limits {
    pub(super) name: &'static str,
    pub(super) connections: usize,
    /// How many of those are reserved for calls that end quickly.
    pub(super) reserved: usize,
    bytes: usize,
    /// How long a connection may go without a call.
    idle: Option<Duration>,
}

impl Limits {
    pub const API: Self = Self {
        name: "the API socket",
        connections: 4096,
        reserved: 8,
        bytes: 128 << 20,
        idle: None,
    };
    pub const REMOTE: Self = Self {
        name: "the remote port",
        connections: 2048,
        ..Self::API
    };
    pub const DOCKER: Self = Self {
        name: "the Docker socket",
        connections: 1024,
        // Each call has a connection to itself.
        reserved: 32,
        bytes: 128 << 20,
        idle: Some(Duration::from_mins(5)),
    };
    pub const METRICS: Self = Self {
        name: "the metrics port",
        connections: 64,
        reserved: 0,
        bytes: 16 << 20,
        idle: Some(DEADLINE),
    };

    /// One answer is sent however large it is, and so must not cost anybody the connection.
    fn counted(&self, bytes: usize) -> usize {
        bytes.min(self.bytes / 8)
    }
}

/// What must happen before some memory is freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaiting {
    /// The caller sends the rest of its request.
    Request,
    /// The call ends, which may rightly take any time.
    Work,
    /// The caller reads its answer.
    Reader,
    /// The caller reads on in a stream, which it may do at its own pace.
    Subscriber,
}

pub type Id = u64;

#[derive(Clone, Default)]
pub struct CloseSignals {
    /// The connection is to be closed.
    pub closing: CancellationToken,
    /// Its descriptor is free.
    pub gone: CancellationToken,
}

/// Why a connection was closed, for the log.
pub struct Closed {
    pub code: &'static str,
    pub why: String,
}

struct Account {
    signals: CloseSignals,
    held: usize,
    calls: usize,
    idle_since: Instant,
}

struct Entry {
    peer: Id,
    awaiting: Awaiting,
    bytes: usize,
    since: Instant,
}

impl Entry {
    fn is_unread(&self) -> bool {
        matches!(self.awaiting, Awaiting::Reader | Awaiting::Subscriber)
    }
}

/// A connection that is closed leaves at once, with its charges. What it does later is ignored.
pub struct Accounts {
    limits: Limits,
    peers: HashMap<Id, Account>,
    charges: HashMap<Id, Entry>,
    last_id: Id,
    held: usize,
    /// How many connections have a call under way.
    busy: usize,
    pub max_busy: usize,
    pub is_swept: bool,
}

impl Accounts {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            peers: HashMap::new(),
            charges: HashMap::new(),
            last_id: 0,
            held: 0,
            busy: 0,
            max_busy: limits.connections,
            is_swept: false,
        }
    }

    pub fn connections(&self) -> usize {
        self.peers.len()
    }

    pub fn open(&mut self, signals: CloseSignals, now: Instant) -> Id {
        let account = Account {
            signals,
            held: 0,
            calls: 0,
            idle_since: now,
        };
        self.last_id += 1;
        self.peers.insert(self.last_id, account);
        self.last_id
    }

    pub fn close(&mut self, peer: Id) -> Option<CloseSignals> {
        let account = self.peers.remove(&peer)?;
        if account.held > 0 {
            self.charges.retain(|_, entry| entry.peer != peer);
        }
        self.held -= account.held;
        self.busy -= usize::from(account.calls > 0);
        account.signals.closing.cancel();
        Some(account.signals)
    }

    pub fn has_idle_for(&self, time: Duration) -> bool {
        let now = Instant::now();
        (self.peers.values()).any(|it| it.calls == 0 && now.duration_since(it.idle_since) >= time)
    }

    pub fn close_longest_idle(&mut self) -> Option<CloseSignals> {
        let idle = self.peers.iter().filter(|(_, it)| it.calls == 0);
        let (peer, _) = idle.min_by_key(|(_, it)| it.idle_since)?;
        self.close(*peer)
    }

    pub fn may_be_busy(&self, peer: Id) -> bool {
        self.busy < self.max_busy || self.peers.get(&peer).is_some_and(|it| it.calls > 0)
    }

    pub fn begin_call(&mut self, peer: Id) {
        if let Some(account) = self.peers.get_mut(&peer) {
            self.busy += usize::from(account.calls == 0);
            account.calls += 1;
        }
    }

    pub fn end_call(&mut self, peer: Id) {
        if let Some(account) = self.peers.get_mut(&peer) {
            account.calls -= 1;
            account.idle_since = Instant::now();
            self.busy -= usize::from(account.calls == 0);
        }
    }

    pub fn charge(&mut self, peer: Id, awaiting: Awaiting, bytes: usize) -> (Id, Vec<Closed>) {
        self.last_id += 1;
        let (id, since) = (self.last_id, Instant::now());
        if self.peers.contains_key(&peer) {
            let entry = Entry {
                peer,
                awaiting,
                bytes: 0,
                since,
            };
            self.charges.insert(id, entry);
        }
        (id, self.change(id, awaiting, bytes))
    }

    /// Past the limit, the connections that hold the most are closed.
    pub fn change(&mut self, charge: Id, awaiting: Awaiting, bytes: usize) -> Vec<Closed> {
        if let Some(entry) = self.charges.get_mut(&charge)
            && let Some(account) = self.peers.get_mut(&entry.peer)
        {
            let [old, new] = [entry.bytes, bytes].map(|it| self.limits.counted(it));
            (entry.awaiting, entry.bytes) = (awaiting, bytes);
            account.held = account.held - old + new;
            self.held = self.held - old + new;
        }
        let mut closed = Vec::new();
        while self.held > self.limits.bytes
            && let Some((&peer, account)) = self.peers.iter().max_by_key(|(_, it)| it.held)
        {
            let [held, limit] = [account.held, self.limits.bytes].map(|it| ByteSize(it as u64));
            closed.push(Closed {
                code: "holds_too_much",
                why: format!(
                    "its unfinished requests and unread answers held {held}, the largest part of the {limit} that all may hold"
                ),
            });
            self.close(peer);
        }
        closed
    }

    pub fn release(&mut self, charge: Id) {
        if let Some(entry) = self.charges.remove(&charge)
            && let Some(account) = self.peers.get_mut(&entry.peer)
        {
            let counted = self.limits.counted(entry.bytes);
            account.held -= counted;
            self.held -= counted;
        }
    }

    /// Closes connections that have left answers unread for a while, the largest first, until
    /// half of the bytes are free. Says whether that was reached.
    pub fn make_room(&mut self, now: Instant) -> (bool, Vec<Closed>) {
        let mut closed = Vec::new();
        loop {
            let unread = || self.charges.values().filter(|it| it.is_unread());
            if unread().map(|it| it.bytes).sum::<usize>() < self.limits.bytes / 2 {
                return (true, closed);
            }
            let stale =
                unread().filter(|it| now.duration_since(it.since) >= DEADLINE_UNDER_PRESSURE);
            let Some(peer) = stale.max_by_key(|it| it.bytes).map(|it| it.peer) else {
                return (false, closed);
            };
            self.charges.retain(|_, entry| entry.peer != peer);
            self.close(peer);
            closed.push(Closed {
                code: "answer_unread",
                why: format!(
                    "it left an answer unread for {DEADLINE_UNDER_PRESSURE:?}, and other calls need the memory"
                ),
            });
        }
    }

    pub fn close_late(&mut self, now: Instant) -> Vec<Closed> {
        let is_past = |since, limit| now.duration_since(since) >= limit;
        let overdue = (self.charges.values()).filter(|it| is_past(it.since, DEADLINE));
        let late: HashMap<_, _> = overdue
            .filter_map(|entry| match entry.awaiting {
                Awaiting::Request => Some((entry.peer, ("request_stalled", "send its request"))),
                Awaiting::Reader => Some((entry.peer, ("answer_unread", "read its answer"))),
                Awaiting::Work | Awaiting::Subscriber => None,
            })
            .collect();
        let mut closed = Vec::new();
        for (peer, (code, what)) in late {
            let why = format!("it did not {what} within {DEADLINE:?}");
            closed.extend(self.close(peer).map(|_| Closed { code, why }));
        }
        if let Some(limit) = self.limits.idle {
            let idle = (self.peers.iter())
                .filter(|(_, it)| it.calls == 0 && it.held == 0 && is_past(it.idle_since, limit));
            for peer in idle.map(|(peer, _)| *peer).collect::<Vec<_>>() {
                self.close(peer);
            }
        }
        closed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn holding(accounts: &mut Accounts, awaiting: Awaiting, bytes: usize) -> (Id, CloseSignals) {
        let signals = CloseSignals::default();
        let peer = accounts.open(signals.clone(), Instant::now());
        accounts.charge(peer, awaiting, bytes);
        (peer, signals)
    }

    fn is_closed((_, signals): &(Id, CloseSignals)) -> bool {
        signals.closing.is_cancelled()
    }

    #[test]
    fn only_a_caller_that_owes_a_request_or_leaves_an_answer_has_a_deadline() {
        use Awaiting::*;
        let mut accounts = Accounts::new(Limits::API);
        let peers = [Request, Reader, Work, Subscriber].map(|it| holding(&mut accounts, it, 1));
        assert!(accounts.close_late(Instant::now()).is_empty());
        accounts.close_late(Instant::now() + 100 * DEADLINE);
        assert_eq!(peers.each_ref().map(is_closed), [true, true, false, false]);
    }

    #[test]
    fn a_connection_with_a_call_is_never_idle() {
        let mut accounts = Accounts::new(Limits::DOCKER);
        let peers = [(); 3].map(|()| holding(&mut accounts, Awaiting::Work, 0));
        accounts.begin_call(peers[0].0);
        accounts.close_longest_idle().unwrap();
        assert_eq!(peers.each_ref().map(is_closed), [false, true, false]);
        accounts.close_late(Instant::now() + Duration::from_hours(1));
        assert_eq!(peers.each_ref().map(is_closed), [false, true, true]);
        assert!(accounts.close_longest_idle().is_none());
    }

    #[test]
    fn past_the_limit_the_largest_holder_goes_and_not_the_latest() {
        let mut accounts = Accounts::new(Limits::METRICS);
        let large = holding(&mut accounts, Awaiting::Request, 2 * MIB);
        let small = [(); 15].map(|()| holding(&mut accounts, Awaiting::Request, MIB));
        assert!(is_closed(&large) && !small.iter().any(is_closed));
        assert_eq!(accounts.held, 15 * MIB);
    }

    #[test]
    fn an_answer_larger_than_the_limit_is_sent_and_the_next_waits_for_it() {
        let mut accounts = Accounts::new(Limits::METRICS);
        let small = holding(&mut accounts, Awaiting::Subscriber, 1);
        let huge = holding(&mut accounts, Awaiting::Reader, 100 * MIB);
        assert!(!accounts.make_room(Instant::now()).0 && !is_closed(&huge));
        assert!(
            accounts
                .make_room(Instant::now() + DEADLINE_UNDER_PRESSURE)
                .0
        );
        assert!(is_closed(&huge) && !is_closed(&small));
    }
}
