groups:
  - name: nullgate
    rules:
      - alert: NullgateUnprotected
        expr: nullgate_protected == 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.resource }} has no current filter on {{ $labels.instance }}, so absent keys reach MySQL."
      - alert: NullgateDegraded
        expr: nullgate_healthy == 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} is degraded. `nullgate status` names the cause."
      - alert: NullgateShedding
        expr: sum by (resource) (rate(nullgate_answers_total{layer="shed"}[1m])) > 1
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "Reads of {{ $labels.resource }} are getting 503."
      - alert: NullgateKeeperBehind
        expr: nullgate_keeper_lag_seconds > 5
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "Read barriers are failing on {{ $labels.instance }}. After 10 s it stops using the cache."
      - alert: NullgateRebuildingOften
        expr: max by (resource) (increase(nullgate_rebuilds_total[1h])) > 10
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.resource }} keeps being rebuilt. The leader's log gives the reason each time."
      - alert: NullgateAuditMismatch
        expr: max by (resource) (increase(nullgate_audit_mismatches_total{kind!="unconfirmed"}[15m])) > 0
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.resource }} was changed without the binlog, and served wrongly until the audit repaired it."
      - alert: NullgateFalsePositives
        expr: |
          sum by (resource) (rate(nullgate_false_positives_total[10m]))
            > 10 + 0.05 * sum by (resource) (rate(nullgate_answers_total{layer="filter"}[10m]))
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: "Many keys of {{ $labels.resource }} pass the filter and have no row."
      - alert: NullgateChecksIgnored
        expr: rate(nullgate_ignored_checks_total[5m]) > 1
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "Requests to the check route of {{ $labels.instance }} go on unchecked. Its log says why."
      - alert: NullgateReloadFailed
        expr: nullgate_reload_failed == 1
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} kept its old configuration after SIGHUP. Its log says why."
