//! What goes wrong in the plugin. Each is something that CSI allows, or that drivers do.

use std::time::Duration;

use fake_plugin::{Code, Fault, Quirk, Rpc, Step};
use fastrand::Rng;

use super::rig::RPC_TIMEOUT;
use crate::harness::Plugin;

const CREATES: [Rpc; 3] = [
    Rpc::CreateVolume,
    Rpc::CreateSnapshot,
    Rpc::CreateVolumeGroupSnapshot,
];
const OTHER_CHANGES: [Rpc; 11] = [
    Rpc::DeleteVolumeGroupSnapshot,
    Rpc::DeleteVolume,
    Rpc::DeleteSnapshot,
    Rpc::ControllerPublishVolume,
    Rpc::ControllerUnpublishVolume,
    Rpc::NodeStageVolume,
    Rpc::NodeUnstageVolume,
    Rpc::NodePublishVolume,
    Rpc::NodeUnpublishVolume,
    Rpc::ControllerExpandVolume,
    Rpc::NodeExpandVolume,
];

pub fn inject(plugin: &Plugin, rng: &mut Rng) {
    let create = || Fault::on_any(CREATES);
    let change = || Fault::on_any(CREATES.into_iter().chain(OTHER_CHANGES));
    let too_long = || Step::Delay(RPC_TIMEOUT.mul_f64(1.2));
    let faults = [
        // Refusals, which change nothing.
        (0.01, change().before(Step::Fail(Code::ResourceExhausted))),
        (0.01, change().before(Step::Fail(Code::FailedPrecondition))),
        (0.01, create().before(Step::Fail(Code::InvalidArgument))),
        // Errors that say nothing of whether the work was done.
        (0.02, change().before(Step::Fail(Code::Unavailable))),
        (0.02, change().after(Step::Fail(Code::Unavailable))),
        (0.01, change().after(Step::Fail(Code::DeadlineExceeded))),
        (0.02, change().after(Step::Fail(Code::Internal))),
        // Runs of these outlast `give_up_after`.
        (0.15, create().after(Step::Fail(Code::Unknown))),
        (0.001, change().after(Step::Disconnect)),
        (0.002, change().before(too_long())),
        (0.002, change().after(too_long())),
        // A create that can land after its own delete.
        (0.01, create().on_arrival(too_long())),
        // An attach that can land after its own detach.
        (
            0.02,
            Fault::on(Rpc::ControllerPublishVolume).on_arrival(too_long()),
        ),
        // A refusal that leaves a mount.
        (
            0.08,
            Fault::on(Rpc::NodeStageVolume).after(Step::Fail(Code::FailedPrecondition)),
        ),
        // Time for a kill or a cancel to fall inside a call.
        (0.1, change().after(Step::Delay(Duration::from_millis(20)))),
        (
            0.2,
            Fault::on(Rpc::ListVolumes).before(Step::Fail(Code::Internal)),
        ),
    ];
    for (probability, fault) in faults {
        plugin.inject(fault.probability(probability, rng.u64(..1 << 32)));
    }
    detach_blindly(plugin);
}

pub fn stop(plugin: &Plugin) {
    plugin.control().clear_faults().unwrap();
    detach_blindly(plugin);
}

/// A real controller cannot see what a node has mounted. The call log still marks it.
fn detach_blindly(plugin: &Plugin) {
    plugin.inject(Fault::on(Rpc::ControllerUnpublishVolume).quirk(Quirk::NoOrderChecks));
}
