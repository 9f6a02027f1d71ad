//! Deliberately broken rules, which show that the checks can fail. Each is the real
//! rule given a false input, so the product carries no switch for them.

/// The first three groups break promises 1, 2 and 3.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Mutant {
    /// A timeout reaches the rules as the plugin's refusal.
    TimeoutIsFinal,
    /// The rules believe that no create can land late.
    NoSettleWindow,

    /// Clean-up does not see who holds the id that a replay returns.
    CleanUpIgnoresClaims,
    /// A request does not see a disk's holders.
    DestroyIgnoresHolders,

    /// The caller hears "accepted" although the commit failed.
    AcceptsBeforeCommit,
    /// A call's result is committed without its status update.
    ResultWithoutUpdate,

    /// An acknowledgement counts whatever its epoch.
    AnyLeaderAcknowledges,
    /// Mounts are taken to have survived a reboot.
    RebootUnnoticed,
    /// Any mount is taken for a good one, even if it is dead.
    DeadMountsPass,
    /// The directory under a mount can be written to.
    PathsUnguarded,
    /// Nobody is ever seen to use a disk.
    UsersUnseen,
    /// A stage that was refused is taken to have mounted nothing.
    RefusedStageIsDown,
    /// A listing is taken to be a snapshot of the moment when it is applied.
    ListingIsAtomic,
    /// Signals wake nobody.
    NoWakeUps,
    /// A sequence takes what its steps made to be gone already.
    UndoSkipped,

    /// A copy that broke off is reported as whole.
    CopyErrorDropped,
    /// The date is believed, whatever happened to the clock.
    ClockTrusted,
    /// Every driver's snapshots are taken to outlive their volumes.
    SnapshotsAlwaysOutlive,
    /// A member takes itself for the owner of whatever it is woken for.
    OwnerUnchecked,
    /// A member goes on calling the plugin after its lease has run out.
    LeaseNeverLapses,
    /// A fenced member keeps quiet about a create that it sent.
    FencedDoubtDropped,
    /// Members never see each other arrive or leave.
    RingBuiltOnce,
    /// A member judges the others' leases as soon as the database is back.
    OutageUnnoticed,
}
