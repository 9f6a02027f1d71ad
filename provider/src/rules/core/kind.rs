//! What a kind of work must decide. The loop in `rules::run` does the rest: ids, checkpoints,
//! back-off, recovery after a crash, status updates and waiting.

use super::{cx::Cx, env::Env, job::Then, lookup, operations::Ending, verdict::Verdict};
use crate::model::{
    Call, Capabilities, Capability, Class, Code, Description, Driver, Facts, Flight, Intent,
    KeyPart, MountQuery, MountReport, NextAttempt, NodeFacts, Quirks, Reason, Reply, Result, Site,
    Step, Text, Time, Write, refuse,
};

/// The methods are in the order that the loop asks them. `self` is a copy of the job's work.
pub trait Kind<T: Write> {
    /// Refuses work that the plugin cannot do. Asked when it is accepted, and before its first call.
    fn check_plugin(&self, _tx: &T, _intent: &Intent, _plugin: &Abilities<'_>) -> Result<()> {
        Ok(())
    }

    /// Refuses a call that could lose data with this driver. Asked when the work is accepted, and
    /// before each call, since work can be older than the check.
    fn check_safety(
        &self,
        _tx: &T,
        _env: &Env<'_>,
        _intent: &Intent,
        _quirks: &Quirks,
    ) -> Result<()> {
        Ok(())
    }

    /// Ends or changes work that turns out to need no further call.
    fn without_call(&self, _cx: &mut Cx<'_, T>) -> Result<Option<Then>> {
        Ok(None)
    }

    /// Runs when an attempt is due, even if the plugin is down. `None` goes on towards the call.
    fn prepare(&self, _cx: &mut Cx<'_, T>, _seen: &mut Seen<'_>) -> Result<Option<Decision>> {
        Ok(None)
    }

    /// Runs just before a call, so that nothing is taken from under a user. `None` lets it go.
    fn check_users(&self, _cx: &mut Cx<'_, T>, _seen: &mut Seen<'_>) -> Result<Option<Decision>> {
        Ok(None)
    }

    /// The next call. `None` waits for the plugin to change.
    fn call(&self, cx: &mut Cx<'_, T>, facts: &Facts) -> Result<Option<(Step, Call)>>;

    /// The call may be one that the job made before it became this kind of work.
    fn succeeded(&self, cx: &mut Cx<'_, T>, success: Success) -> Result<Then>;

    fn failed(&self, cx: &mut Cx<'_, T>, failure: &FailedCall) -> Result<Then> {
        self.retry_or_withdraw(cx, failure)
    }

    /// Ends the operation without success, and leaves the intent to undo what its attempts may
    /// have done. It stays until a call under way has ended, so that calls never overlap.
    fn withdraw(&self, cx: &mut Cx<'_, T>, ending: Ending) -> Result<Then> {
        cx.give_up(ending)
    }

    /// A caller has cancelled the operation. This may refuse.
    fn cancel(&self, cx: &mut Cx<'_, T>, ending: Ending) -> Result<Then> {
        self.withdraw(cx, ending)
    }

    /// One of our own checks has refused the next call.
    fn refused(&self, cx: &mut Cx<'_, T>, why: Text) -> Result<Then> {
        self.withdraw(cx, Ending::failed(why.as_str()))
    }

    /// The process that had the work has gone, and this one takes it over.
    fn inherit(&self, _cx: &mut Cx<'_, T>) {}

    /// The usual answer to a failed call.
    fn retry_or_withdraw(&self, cx: &mut Cx<'_, T>, failure: &FailedCall) -> Result<Then> {
        match failure.verdict {
            Verdict::Retry => return Ok(cx.back_off()),
            Verdict::Park => cx.job.intent.progress.next_attempt = NextAttempt::Parked,
            Verdict::Fail | Verdict::GiveUp => {}
        }
        let mut ending = Ending::failed(failure.error.as_str());
        if failure.is_for_want_of_space()
            && let Some(held) = lookup::trash_holds(cx.tx, &cx.job.intent.site)?
        {
            ending = ending.and(held);
        }
        self.withdraw(cx, ending)
    }
}

pub enum Decision {
    /// The job changed without a call; decide again.
    Moved(Then),
    /// It waits for its turn, its plugin or an operator, and will be signalled.
    Rest,
    Plan(Plan),
}

#[derive(Debug)]
pub enum Plan {
    /// Make this call once the transaction is durable, then conclude it.
    Call(Flight, Box<Call>),
    /// Ask the kernel, which needs no record.
    Inspect(MountQuery),
    /// Decide again at this time.
    Sleep(Time),
    /// Decide again when the plugin can take another call.
    AwaitPermit,
}

pub struct Success {
    pub step: Step,
    pub sent_at: Time,
    pub reply: Reply,
}

impl Success {
    /// What a create made, or a look-up found.
    pub fn description(self, intent: &Intent) -> Result<Description> {
        match self.reply {
            Reply::Exists(description) => Ok(description),
            _ => Err(lookup::lacks(intent, "volume in its reply")),
        }
    }
}

/// A failed attempt, judged.
pub struct FailedCall {
    pub step: Step,
    pub class: Class,
    pub verdict: Verdict,
    pub error: Text,
    /// If the plugin itself gave one.
    pub code: Option<Code>,
}

impl FailedCall {
    /// Drivers that lower their largest size as the pool fills answer OUT_OF_RANGE, and many
    /// pass on the words of the system behind them under any code.
    fn is_for_want_of_space(&self) -> bool {
        let says = |words| self.error.as_str().to_lowercase().contains(words);
        matches!(self.step, Step::Create(_) | Step::Expand)
            && (matches!(self.code, Some(Code::ResourceExhausted | Code::OutOfRange))
                || ["space", "quota", "capacity"].into_iter().any(says))
    }
}

/// Checks new work against what the plugin says now or, if it is down, what it last said.
pub fn check_new<T: Write>(
    kind: &dyn Kind<T>,
    tx: &T,
    env: &Env<'_>,
    intent: &Intent,
) -> Result<()> {
    let site = &intent.site;
    let is_here = (intent.pinned_to.as_ref()).is_none_or(|it| *it == env.me.member);
    if let Some(facts) = env.host.facts(&site.plugin).filter(|_| is_here) {
        kind.check_plugin(tx, intent, &Abilities::of(site, &facts))?;
    } else if let Some(Driver { capabilities, .. }) = &tx.get(&site.key())? {
        let plugin = Abilities {
            site,
            capabilities,
            node: None,
        };
        kind.check_plugin(tx, intent, &plugin)?;
    }
    match lookup::quirks(tx, env, site)? {
        Some(quirks) => kind.check_safety(tx, env, intent, quirks),
        None => Ok(()),
    }
}

/// What a plugin says that it can do.
pub struct Abilities<'a> {
    pub site: &'a Site,
    pub capabilities: &'a Capabilities,
    /// Known only while the plugin is up on this member.
    pub node: Option<&'a NodeFacts>,
}

impl<'a> Abilities<'a> {
    pub fn of(site: &'a Site, facts: &'a Facts) -> Self {
        Self {
            site,
            capabilities: &facts.capabilities,
            node: facts.node.as_ref(),
        }
    }

    pub fn has(&self, capability: Capability) -> bool {
        self.capabilities.contains(&capability)
    }

    pub fn need(&self, capability: Capability) -> Result<()> {
        if !self.has(capability) {
            let advice = match capability {
                Capability::CreateDeleteGetVolumeGroupSnapshot => {
                    "; it cannot snapshot several disks at one instant, so stop their writers and take one snapshot of each"
                }
                Capability::CreateDeleteVolume => {
                    "; make and delete its volumes elsewhere, and use `diskward disk adopt` and `disk forget`"
                }
                _ => "",
            };
            refuse!(
                Reason::Unsupported,
                "plugin {} does not advertise {capability}, which this request needs{advice}",
                self.site
            );
        }
        Ok(())
    }
}

/// What this transaction knows of the plugin and the kernel.
pub struct Seen<'a> {
    /// `None` while the plugin is down or paused.
    pub facts: Option<&'a Facts>,
    pub report: Option<&'a MountReport>,
}

impl Seen<'_> {
    /// Decides by the kernel's answer to `query`, or has it asked first. An answer is used once.
    pub fn inspect(
        &mut self,
        query: MountQuery,
        decide: impl FnOnce(&MountReport) -> Result<Option<Then>>,
    ) -> Result<Option<Decision>> {
        match self.report.take_if(|report| report.of == query) {
            Some(report) => Ok(decide(report)?.map(Decision::Moved)),
            None => Ok(Some(Decision::Plan(Plan::Inspect(query)))),
        }
    }
}
