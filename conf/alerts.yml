# Alerting rules for Prometheus. They expect the admin port to be scraped as the job millrace.

groups:
  - name: millrace
    rules:
      - alert: MillraceDown
        expr: up{job="millrace"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer."}
      - alert: MillraceLogFailed
        expr: millrace_logs_failed > 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} has failed a write or a sync. Check the disk, and restart it."}
      - alert: MillraceDiskFull
        expr: millrace_logs_full > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} refuses publishes until its disk has room."}
      - alert: MillraceDamagedLog
        expr: increase(millrace_damaged_reads_total[10m]) > 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot read stored events. Stop it, and run millrace wal verify."}
      - alert: MillraceBackendAway
        expr: millrace_backend_up == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot reach Kafka or RocketMQ."}
      - alert: MillraceMirrorStale
        expr: millrace_backend_stale_topics > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} is behind its backend, so feeds are stale and snapshots are refused."}
      - alert: MillraceEtcdAway
        expr: millrace_meta_up == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot reach etcd, so its subscriptions have stopped."}
      - alert: MillraceGroupsWithoutOwner
        expr: millrace_cluster_groups_unowned > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} knows of subscriptions that no instance serves."}
      - alert: MillracePublishesRefused
        expr: millrace_topics_refusing{reason!="disk_full"} > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} refuses publishes to {{ or $labels.topic `a topic` }} for the backlog of {{ or $labels.subscription `a subscription` }}."}
      - alert: MillraceBacklogFull
        expr: increase(millrace_backlog_refusals_total[5m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has refused publishes for a slow consumer. See /admin/subscriptions."}
      - alert: MillraceDeadLettersEvicted
        expr: increase(millrace_dead_letters_evicted_total[10m]) > 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} has removed dead letters before their age, for lack of room."}
      - alert: MillraceLimitReached
        expr: increase(millrace_resource_refusals_total[5m]) > 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} refuses its heaviest users for lack of millrace.{{ $labels.resource }}.max."}
      - alert: MillraceLimitNear
        expr: millrace_resource_used / millrace_resource_limit > 0.7
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has given clients 70% of what millrace.{{ $labels.resource }}.max allows them."}
      - alert: MillraceRecordsLost
        expr: increase(millrace_backend_records_gone_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} found that its backend had dropped records before they were read."}
      - alert: MillraceDeadLetters
        expr: increase(eventmesh_dlq_count[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has new dead letters."}
      - alert: MillraceSnapshotsIncomplete
        expr: increase(millrace_snapshots_evicted_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has dropped snapshots for lack of millrace.snapshot.size."}
      - alert: MillraceSubscriptionsExpired
        expr: increase(millrace_subscriptions_expired_total[1h]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has removed idle subscriptions, with their backlogs."}
      - alert: MillraceShardBusy
        expr: rate(millrace_shard_busy_seconds_total[5m]) > 0.85
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has a shard near its limit."}
      - alert: MillraceSlowDisk
        expr: histogram_quantile(0.99, rate(millrace_sync_duration_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} takes over 100 ms for one sync in a hundred."}
      - alert: MillraceConnectionsRefused
        expr: increase(millrace_connections_refused_total[5m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has all the connections that it may."}
      - alert: MillraceReloadFailed
        expr: increase(millrace_reloads_failed_total[1h]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} kept its old settings, policies, access rules or certificates. Its log says why."}
