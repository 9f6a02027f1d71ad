//! Prometheus metrics. Every label value here is a configured plugin's name or a fixed word.

mod census;

use std::{
    collections::BTreeMap,
    fmt,
    sync::atomic::AtomicU64,
    time::{Duration, SystemTime},
};

use prometheus_client::{
    encoding::{EncodeLabelSet, EncodeLabelValue, LabelValueEncoder, text},
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use strum::{IntoEnumIterator, VariantArray, VariantNames};

pub use self::census::{Census, DiskGauge, ScheduleGauge};
use crate::model::{Code, Failure, Method, PluginName, Reason};

/// Leftovers have a metric of their own.
const FINDING_KINDS: [&str; 18] = [
    "untracked",
    "unsettled",
    "missing",
    "resized",
    "undeleted",
    "shared",
    "stranded",
    "scope_differs",
    "profile_differs",
    "stray_mount",
    "broken_mount",
    "stuck",
    "unrecovered",
    "abnormal",
    "at_cap",
    "cannot_grow",
    "schedule_failing",
    "unpurged",
];
const LISTINGS: [&str; 3] = ["complete", "incomplete", "unsupported"];
const OK: &str = "OK";
const NOT_SENT: &str = "NOT_SENT";

type Count = Gauge<u64, AtomicU64>;
type Seconds = Gauge<f64, AtomicU64>;

/// One plugin's unfinished work.
#[derive(Clone, Debug, Default)]
pub struct Backlog {
    pub pending: u64,
    pub oldest_pending: Duration,
    pub leftovers: u64,
    pub parked: u64,
    pub is_paused: bool,
    /// By kind. A kind that is absent counts as zero.
    pub findings: BTreeMap<&'static str, u64>,
}

macro_rules! labels {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {$(
        #[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
        struct $name { $($field: $type),* }
    )*};
}

labels! {
    ByOutcome { kind: &'static str, state: &'static str }
    ByReason { reason: &'static str }
    ByPlugin { plugin: PluginName }
    ByKind { plugin: PluginName, kind: &'static str }
    ByListing { plugin: PluginName, listing: &'static str }
    ByMethod { plugin: PluginName, method: &'static str }
    ByCode { plugin: PluginName, method: &'static str, code: &'static str }
}

impl EncodeLabelValue for PluginName {
    fn encode(&self, encoder: &mut LabelValueEncoder) -> fmt::Result {
        EncodeLabelValue::encode(&self.as_str(), encoder)
    }
}

fn by(plugin: &PluginName) -> ByPlugin {
    ByPlugin {
        plugin: plugin.clone(),
    }
}

/// Each row has a metric's name, its help and its field, and how to make it if it needs settings.
macro_rules! metrics {
    (@make) => { Default::default() };
    (@make $make:expr) => { $make };
    ($($name:literal, $help:literal, $field:ident: $type:ty $(= $make:expr)?;)*) => {
        pub struct Metrics { registry: Registry, $($field: $type),* }

        fn register() -> Metrics {
            let mut registry = Registry::with_prefix("diskward");
            $(let $field: $type = metrics!(@make $($make)?);)*
            $(registry.register($name, $help, $field.clone());)*
            Metrics { registry, $($field),* }
        }
    };
}

metrics! {
    "not_now", "Requests that were told to come back later", not_now: Family<ByReason, Counter>;
    "operations", "Operations that ended", operations: Family<ByOutcome, Counter>;
    "commit_duration_seconds", "Time to commit to the ledger",
        commit_seconds: Histogram = Histogram::new(exponential_buckets(0.000_125, 2.0, 16));
    "transactions", "Changes committed; one commit holds many", transactions: Counter;
    "retries", "Attempts that followed a failed one", retries: Family<ByPlugin, Counter>;
    "pending_operations", "Operations that have not ended", pending: Family<ByPlugin, Count>;
    "oldest_pending_seconds", "Age of the oldest pending operation",
        oldest_pending: Family<ByPlugin, Seconds>;
    "leftovers", "Unwanted creates that may have made something",
        leftovers: Family<ByPlugin, Count>;
    "parked_leftovers", "Leftovers that wait for an operator", parked: Family<ByPlugin, Count>;
    "findings", "Differences between a plugin and the records", findings: Family<ByKind, Count>;
    "reconciliations", "Rounds of reconciliation", reconciliations: Family<ByListing, Counter>;
    "last_reconciliation_timestamp_seconds", "When the last round ended",
        reconciled_at: Family<ByPlugin, Seconds>;
    "rpcs", "Calls to a plugin", rpcs: Family<ByCode, Counter>;
    "rpc_duration_seconds", "Time for a call to a plugin",
        rpc_seconds: Family<ByMethod, Histogram> = Family::new_with_constructor(rpc_histogram as _);
    "plugin_up", "Whether a plugin is connected and accepted", up: Family<ByPlugin, Count>;
    "plugin_paused", "Whether a plugin's work is held", paused: Family<ByPlugin, Count>;
    "reload_refused", "Whether the latest reload was refused", reload_refused: Count;
    "plugin_restarts", "Restarts of a supervised plugin", restarts: Family<ByPlugin, Counter>;
    "ring_changes", "Changes to this member's ring", ring_changes: Counter;
    "takeovers", "Work taken over from a member that had gone", takeovers: Counter;
    "fenced_writes", "Writes refused because this member had lost its lease",
        fenced_writes: Counter;
}

impl Default for Metrics {
    fn default() -> Self {
        let metrics = register();
        // A series must exist before its first increase, or no alert sees that.
        for reason in Reason::iter().filter(|reason| reason.retry_after().is_some()) {
            let labels = ByReason {
                reason: reason.into(),
            };
            metrics.not_now.get_or_create(&labels).inc_by(0);
        }
        metrics
    }
}

impl Metrics {
    /// In the OpenMetrics text format.
    pub fn encode(&self, census: &Census) -> String {
        let mut page = String::new();
        let ours = text::encode_registry(&mut page, &self.registry);
        if let Err(error) = ours.and_then(|()| text::encode(&mut page, &census.registry())) {
            tracing::error!(%error, "cannot encode the metrics");
        }
        page
    }

    pub fn operation(&self, kind: &'static str, state: &'static str) {
        self.operations
            .get_or_create(&ByOutcome { kind, state })
            .inc();
    }

    pub fn retry(&self, plugin: &PluginName) {
        self.retries.get_or_create(&by(plugin)).inc();
    }

    pub fn ring_changed(&self) {
        self.ring_changes.inc();
    }

    pub fn took_over(&self) {
        self.takeovers.inc();
    }

    pub fn reloaded(&self, was_refused: bool) {
        self.reload_refused.set(was_refused.into());
    }

    pub fn fenced(&self) {
        self.fenced_writes.inc();
    }

    pub fn commit(&self, took: Duration, transactions: usize) {
        self.commit_seconds.observe(took.as_secs_f64());
        self.transactions.inc_by(transactions as u64);
    }

    pub fn not_now(&self, reason: &'static str) {
        self.not_now.get_or_create(&ByReason { reason }).inc();
    }

    pub fn set_backlog(&self, plugin: &PluginName, backlog: Backlog) {
        let labels = by(plugin);
        self.pending.get_or_create(&labels).set(backlog.pending);
        self.oldest_pending
            .get_or_create(&labels)
            .set(backlog.oldest_pending.as_secs_f64());
        self.leftovers.get_or_create(&labels).set(backlog.leftovers);
        self.parked.get_or_create(&labels).set(backlog.parked);
        self.paused
            .get_or_create(&labels)
            .set(backlog.is_paused.into());
        for kind in FINDING_KINDS {
            let count = backlog.findings.get(kind).copied().unwrap_or(0);
            let plugin = plugin.clone();
            let labels = ByKind { plugin, kind };
            self.findings.get_or_create(&labels).set(count);
        }
    }

    pub fn reconciled(&self, plugin: &PluginName, listing: &'static str) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.reconciled_at
            .get_or_create(&by(plugin))
            .set(now.as_secs_f64());
        let plugin = plugin.clone();
        let labels = ByListing { plugin, listing };
        self.reconciliations.get_or_create(&labels).inc();
    }

    /// Drops the series of a plugin that is no longer configured, so that no alert hangs on it.
    pub fn forget_plugin(&self, name: &PluginName) {
        let labels = by(name);
        for counts in [
            &self.pending,
            &self.leftovers,
            &self.parked,
            &self.up,
            &self.paused,
        ] {
            counts.remove(&labels);
        }
        self.oldest_pending.remove(&labels);
        self.reconciled_at.remove(&labels);
        self.retries.remove(&labels);
        self.restarts.remove(&labels);
        for kind in FINDING_KINDS {
            let plugin = name.clone();
            self.findings.remove(&ByKind { plugin, kind });
        }
        for listing in LISTINGS {
            let plugin = name.clone();
            self.reconciliations.remove(&ByListing { plugin, listing });
        }
        for &method in Method::VARIANTS {
            let plugin = name.clone();
            self.rpc_seconds.remove(&ByMethod { plugin, method });
            for code in Code::VARIANTS.iter().map(Into::into).chain([OK, NOT_SENT]) {
                self.rpcs.remove(&ByCode {
                    plugin: name.clone(),
                    method,
                    code,
                });
            }
        }
    }

    pub(crate) fn rpc(
        &self,
        plugin: &PluginName,
        method: Method,
        failure: Option<&Failure>,
        took: Duration,
    ) {
        let code = match failure {
            None | Some(Failure::Unusable(_) | Failure::Unfit(_)) => OK,
            Some(Failure::NotSent(_)) => NOT_SENT,
            Some(Failure::Transport(code, _) | Failure::Plugin(code, _)) => code.into(),
        };
        let (plugin, method) = (plugin.clone(), method.name());
        self.rpcs
            .get_or_create(&ByCode {
                plugin: plugin.clone(),
                method,
                code,
            })
            .inc();
        self.rpc_seconds
            .get_or_create(&ByMethod { plugin, method })
            .observe(took.as_secs_f64());
    }

    pub(crate) fn set_up(&self, plugin: &PluginName, up: bool) {
        self.up.get_or_create(&by(plugin)).set(up.into());
    }

    /// Adding zero makes the series exist, so that its first increase can be seen.
    pub(crate) fn add_restarts(&self, plugin: &PluginName, restarts: u64) {
        self.restarts.get_or_create(&by(plugin)).inc_by(restarts);
    }
}

/// From a millisecond to seventeen minutes.
fn rpc_histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 4.0, 11))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Text;

    fn record_everything(metrics: &Metrics, plugin: &PluginName) {
        let backlog = Backlog {
            findings: [("missing", 2)].into(),
            ..Backlog::default()
        };
        let failure = Failure::Plugin(Code::NotFound, Text::new(""));
        metrics.set_backlog(plugin, backlog);
        metrics.retry(plugin);
        metrics.reconciled(plugin, "complete");
        metrics.rpc(plugin, Method::Probe, None, Duration::ZERO);
        metrics.rpc(plugin, Method::CreateVolume, Some(&failure), Duration::ZERO);
        metrics.set_up(plugin, true);
        metrics.add_restarts(plugin, 1);
    }

    #[test]
    fn a_finding_that_is_gone_reads_zero() {
        let (metrics, plugin) = (Metrics::default(), "lvm".parse().unwrap());
        let series = r#"diskward_findings{plugin="lvm",kind="missing"}"#;
        record_everything(&metrics, &plugin);
        assert!(
            metrics
                .encode(&Census::default())
                .contains(&format!("{series} 2\n"))
        );
        metrics.set_backlog(&plugin, Backlog::default());
        assert!(
            metrics
                .encode(&Census::default())
                .contains(&format!("{series} 0\n"))
        );
        assert!(
            !metrics
                .encode(&Census::default())
                .contains(r#"kind="leftover""#)
        );
    }

    #[test]
    fn a_forgotten_plugin_leaves_no_series_and_takes_no_other() {
        let (metrics, gone) = (Metrics::default(), "zfs".parse().unwrap());
        record_everything(&metrics, &"lvm".parse().unwrap());
        record_everything(&metrics, &gone);
        metrics.forget_plugin(&gone);
        let page = metrics.encode(&Census::default());
        let kept = r#"diskward_rpcs_total{plugin="lvm",method="CreateVolume",code="NOT_FOUND"} 1"#;
        assert!(page.contains(kept) && !page.contains("zfs"), "{page}");
    }
}
