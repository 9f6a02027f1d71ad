//! The quick sample, and proof that its checks can fail.

use diskward_tests::sim::{self, Guarantee, Mutant, Options, Reached};

const SEEDS: u64 = 3000;

/// Each subject, with the events that the sample must really have come to.
const SITUATIONS: &[(&str, &str)] = &[
    ("CREATE_DISK", "finished, failed, cancelled"),
    ("DESTROY_DISK", "finished, failed, cancelled"),
    ("CREATE_SNAPSHOT", "finished, failed, cancelled"),
    ("DESTROY_SNAPSHOT", "finished, failed"),
    ("PUBLISH_DISK", "finished, failed, cancelled"),
    ("UNPUBLISH_DISK", "finished, cancelled"),
    ("EXPAND_DISK", "finished, failed, cancelled"),
    ("MODIFY_DISK", "finished, failed, cancelled"),
    ("ADOPT_DISK", "finished, failed"),
    ("ADOPT_SNAPSHOT", "finished"),
    ("FORGET_DISK", "finished"),
    ("FORGET_SNAPSHOT", "finished"),
    ("PROTECT_DISK", "finished"),
    ("PROTECT_SNAPSHOT", "finished"),
    ("UNPROTECT_SNAPSHOT", "finished"),
    ("LABEL_DISK", "finished"),
    ("disk", "grew by itself"),
    ("UNPROTECT_DISK", "finished"),
    ("DELETE_UNTRACKED", "finished, failed"),
    ("IGNORE_UNTRACKED", "finished"),
    ("RETRY_LEFTOVER", "finished"),
    ("SETTLE_LEFTOVER", "finished"),
    ("DISMISS_LEFTOVER", "finished"),
    ("PAUSE_PLUGIN", "finished"),
    ("RESUME_PLUGIN", "finished"),
    ("RETIRE_FRAMEWORK", "finished"),
    ("DRAIN_MEMBER", "finished"),
    ("UNDRAIN_MEMBER", "finished"),
    ("REMOVE_MEMBER", "finished"),
    ("DETACH_DISK", "finished"),
    ("CREATE_SCRATCH_DISK", "finished"),
    ("RENAME_DISK", "finished"),
    ("RENAME_SNAPSHOT", "finished"),
    ("RESTORE_DISK", "finished, failed, cancelled"),
    ("MOVE_DISK", "finished, failed, cancelled"),
    ("EXPORT_DISK", "finished, failed, cancelled"),
    ("IMPORT_DISK", "finished, failed, cancelled"),
    ("CREATE_GROUP_SNAPSHOT", "finished, failed, cancelled"),
    ("RESTORE_TRASH", "finished"),
    ("PURGE_TRASH", "finished, failed"),
    ("trash", "destroyed, replaced, unfinished, pruned"),
    ("copy", "broke off"),
    ("UNKNOWN", "dropped"),
    ("call", "stopped by the lease"),
    ("create", "sent after its lease"),
    ("database", "away"),
    ("mark", "overtaken"),
    ("member", "marked unreachable, joined again"),
    ("write", "fenced"),
    ("acknowledgement", "from a deposed leader"),
    (
        "call",
        "not sent, met one still under way, NodeExpandVolume",
    ),
    ("clock", "set back, set forward"),
    ("commit", "failed, followed by a crash, succeeded unseen"),
    ("crash", "during a call"),
    ("create", "landed after its delete, answered with a held id"),
    (
        "finding",
        "untracked, unsettled, missing, resized, undeleted",
    ),
    (
        "intent",
        "became a leftover, became a final leftover, parked",
    ),
    (
        "intent",
        "taken over, waited for a permit, replayed without its size",
    ),
    ("listing", "overtaken by a change"),
    (
        "mount",
        "lose_one, lose_all, lose_bind, kill, hang, detach, rename, use",
    ),
    ("attach", "landed late"),
    ("teardown", "met a user"),
    ("operation", "pruned"),
    ("request", "joined another"),
    ("sequence", "finished, undone, undo_failed"),
    ("reboot", "with a volume in use"),
    (
        "refusal",
        "busy, dropped, held, in_use, stale_epoch, too_late",
    ),
];

fn traced(seed: u64, options: Options) -> sim::Report {
    let trace = true;
    sim::run(seed, Options { trace, ..options })
}

#[test]
fn the_promises_hold_and_all_work_ends() {
    let mut reached = Reached::default();
    for seed in 0..SEEDS {
        let options = Options {
            through_json: seed % 4 == 0,
            ..Options::default()
        };
        let report = sim::run(seed, options);
        if let Some(violation) = report.violation {
            let trace = traced(seed, options).trace;
            panic!("{trace}\nseed {seed} violates {violation}");
        }
        reached.merge(&report.reached);
    }
    for (subject, events) in SITUATIONS {
        for event in events.split(", ") {
            assert!(
                reached.includes(subject, event),
                "no seed reached `{subject} {event}`:\n{reached}"
            );
        }
    }
}

#[test]
fn a_seed_repeats_its_run_exactly_whether_or_not_records_pass_through_json() {
    let through_json = Options {
        through_json: true,
        ..Options::default()
    };
    for seed in 0..50 {
        let report = traced(seed, Options::default());
        assert!(report.trace.lines().count() > 5);
        assert_eq!(report, traced(seed, through_json), "seed {seed}");
    }
}

#[track_caller]
fn assert_caught(mutant: Mutant, guarantee: Guarantee) {
    let options = Options {
        mutant: Some(mutant),
        ..Options::default()
    };
    let mut violations = (0..SEEDS).filter_map(|seed| sim::run(seed, options).violation);
    assert!(
        violations.any(|violation| violation.guarantee == guarantee),
        "no seed shows that {mutant:?} breaks {guarantee:?}"
    );
}

#[test]
fn a_timeout_treated_as_final_is_caught_making_an_orphan() {
    assert_caught(Mutant::TimeoutIsFinal, Guarantee::NoOrphan);
}

#[test]
fn a_missing_settle_window_is_caught_making_an_orphan() {
    assert_caught(Mutant::NoSettleWindow, Guarantee::NoOrphan);
}

#[test]
fn clean_up_that_ignores_claims_is_caught_losing_data() {
    assert_caught(Mutant::CleanUpIgnoresClaims, Guarantee::NoLoss);
}

#[test]
fn a_destroy_that_ignores_holders_is_caught_losing_data() {
    assert_caught(Mutant::DestroyIgnoresHolders, Guarantee::NoLoss);
}

#[test]
fn acceptance_before_the_commit_is_caught_losing_an_answer() {
    assert_caught(Mutant::AcceptsBeforeCommit, Guarantee::NoLostAnswer);
}

#[test]
fn a_result_without_its_update_is_caught_losing_an_answer() {
    assert_caught(Mutant::ResultWithoutUpdate, Guarantee::NoLostAnswer);
}

#[test]
fn obeying_a_deposed_leader_is_caught() {
    assert_caught(Mutant::AnyLeaderAcknowledges, Guarantee::OneLeader);
}

#[test]
fn an_unnoticed_reboot_is_caught_handing_out_an_empty_path() {
    assert_caught(Mutant::RebootUnnoticed, Guarantee::PathsAreMounted);
}

#[test]
fn taking_a_dead_mount_for_a_good_one_is_caught() {
    assert_caught(Mutant::DeadMountsPass, Guarantee::PathsAreMounted);
}

#[test]
fn a_writable_directory_under_a_lost_mount_is_caught() {
    assert_caught(Mutant::PathsUnguarded, Guarantee::PathsAreMounted);
}

#[test]
fn a_teardown_that_ignores_users_is_caught() {
    assert_caught(Mutant::UsersUnseen, Guarantee::UsersKeepTheirDisks);
}

#[test]
fn believing_a_refused_stage_is_caught_detaching_under_its_mount() {
    assert_caught(Mutant::RefusedStageIsDown, Guarantee::UsersKeepTheirDisks);
}

#[test]
fn trusting_a_listing_as_a_snapshot_is_caught_making_a_false_finding() {
    assert_caught(Mutant::ListingIsAtomic, Guarantee::NoFalseFinding);
}

#[test]
fn a_lost_wake_up_is_caught_as_work_that_never_ends() {
    assert_caught(Mutant::NoWakeUps, Guarantee::WorkEnds);
}

#[test]
fn a_skipped_undo_is_caught_leaving_a_sequence_half_done() {
    assert_caught(Mutant::UndoSkipped, Guarantee::AllOrNothing);
}

#[test]
fn a_half_copy_that_passes_for_whole_is_caught() {
    assert_caught(Mutant::CopyErrorDropped, Guarantee::RightData);
}

#[test]
fn a_believed_clock_is_caught_emptying_the_trash_early() {
    assert_caught(Mutant::ClockTrusted, Guarantee::NoLoss);
}

#[test]
fn a_purge_from_under_a_tied_snapshot_is_caught() {
    assert_caught(Mutant::SnapshotsAlwaysOutlive, Guarantee::NoLoss);
}

#[test]
fn a_second_owner_that_commits_is_caught() {
    assert_caught(Mutant::OwnerUnchecked, Guarantee::OneOwner);
}

#[test]
fn calls_after_the_lease_are_caught() {
    assert_caught(Mutant::LeaseNeverLapses, Guarantee::CallDiscipline);
}

#[test]
fn a_fenced_member_that_hides_its_create_is_caught_making_an_orphan() {
    assert_caught(Mutant::FencedDoubtDropped, Guarantee::NoOrphan);
}

#[test]
fn a_ring_that_is_built_once_is_caught_leaving_work_without_an_owner() {
    assert_caught(Mutant::RingBuiltOnce, Guarantee::FindsOwner);
}

#[test]
fn taking_an_outage_for_a_death_is_caught() {
    assert_caught(Mutant::OutageUnnoticed, Guarantee::OneOwner);
}
