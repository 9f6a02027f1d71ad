# Prometheus alert rules for diskward. docs/troubleshooting.md says what to do about each.
# DiskwardDown expects the scrape job to be called diskward, and DiskwardOperationStuck
# must be set above your slowest restore.
groups:
  - name: diskward
    rules:
      - alert: DiskwardDown
        expr: up{job="diskward"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "diskward on {{ $labels.instance }} does not answer"
      - alert: DiskwardLedgerUnavailable
        expr: diskward_ledger_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "diskward on {{ $labels.instance }} cannot use its ledger"
      - alert: DiskwardLedgerSlow
        expr: histogram_quantile(0.99, rate(diskward_commit_duration_seconds_bucket[10m])) > 0.5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Commits to the ledger on {{ $labels.instance }} take over half a second"
      - alert: DiskwardMemberUnreachable
        expr: diskward_members{state="unreachable"} > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} sees an unreachable member"
      - alert: DiskwardReloadRefused
        expr: diskward_reload_refused == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "diskward on {{ $labels.instance }} refused its configuration file, and runs with the old one"
      - alert: DiskwardPluginDown
        expr: diskward_plugin_up == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Plugin {{ $labels.plugin }} is down"
      - alert: DiskwardPluginCrashing
        expr: increase(diskward_plugin_restarts_total[15m]) > 3
        labels: { severity: warning }
        annotations:
          summary: "Plugin {{ $labels.plugin }} keeps being restarted"
      - alert: DiskwardPluginPaused
        expr: diskward_plugin_paused == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Plugin {{ $labels.plugin }} is still paused"
      - alert: DiskwardDiskNearlyFull
        expr: diskward_disk_used_bytes / (diskward_disk_used_bytes + diskward_disk_available_bytes) > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Disk {{ $labels.disk }} is {{ $value | humanizePercentage }} full"
      - alert: DiskwardDiskFillingUp
        expr: predict_linear(diskward_disk_available_bytes[1h], 4 * 3600) < 0 and diskward_disk_available_bytes / diskward_disk_capacity_bytes < 0.15
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: "Disk {{ $labels.disk }} will be full within four hours"
      - alert: DiskwardDiskLowOnInodes
        expr: diskward_disk_used_inodes / diskward_disk_capacity_inodes > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Disk {{ $labels.disk }} has used {{ $value | humanizePercentage }} of its inodes"
      - alert: DiskwardDiskUnhealthy
        expr: diskward_disk_healthy == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Disk {{ $labels.disk }} has a broken mount, or its driver calls it abnormal"
      - alert: DiskwardDiskCannotGrow
        expr: diskward_findings{kind=~"at_cap|cannot_grow"} > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A disk of plugin {{ $labels.plugin }} no longer grows by itself ({{ $labels.kind }})"
      - alert: DiskwardDisksWithoutMetrics
        expr: diskward_disks_without_metrics > 0 and on (instance) diskward_disk_healthy
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance }} has more mounted disks than limits.disk_metrics"
      - alert: DiskwardVolumeMissing
        expr: diskward_findings{kind="missing"} > 0
        labels: { severity: critical }
        annotations:
          summary: "Plugin {{ $labels.plugin }} has lost a volume or a snapshot"
      - alert: DiskwardFindings
        expr: diskward_findings{kind!~"missing|at_cap|cannot_grow|schedule_failing"} > 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "Plugin {{ $labels.plugin }} has findings of the kind {{ $labels.kind }}"
      - alert: DiskwardScheduleFailing
        expr: diskward_schedule_failing_disks > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Schedule {{ $labels.schedule }} is not taking its snapshots"
      - alert: DiskwardOperationStuck
        expr: diskward_oldest_pending_seconds > 1800
        labels: { severity: warning }
        annotations:
          summary: "Work of plugin {{ $labels.plugin }} has been pending for over half an hour"
      - alert: DiskwardLeftoverParked
        expr: diskward_parked_leftovers > 0
        labels: { severity: warning }
        annotations:
          summary: "A leftover of plugin {{ $labels.plugin }} waits for an operator"
      - alert: DiskwardListingIncomplete
        expr: increase(diskward_reconciliations_total{listing="incomplete"}[15m]) > 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "Plugin {{ $labels.plugin }} cannot be reconciled in full"
