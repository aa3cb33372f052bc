# Alert rules for a scrape job called `lakefeed`.
groups:
  - name: lakefeed
    rules:
      - alert: LakefeedDown
        expr: up{job="lakefeed"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
      - alert: LakefeedSourceDown
        expr: lakefeed_source_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The source {{ $labels.source }} is not running; `lakefeed status` says why"
      - alert: LakefeedTableHeld
        expr: lakefeed_table_state{state=~"held|stopped"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.table }} is {{ $labels.state }}; `lakefeed status` says why"
      - alert: LakefeedSinkFailing
        expr: lakefeed_sink_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The sink {{ $labels.sink }} fails with {{ $labels.table }}; system.sinks says why"
      - alert: LakefeedSourceLagging
        expr: lakefeed_source_lag_seconds > 300
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The source {{ $labels.source }} is {{ $value | humanizeDuration }} behind"
      - alert: LakefeedModelBehind
        expr: lakefeed_table_state{state="behind"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} does not keep up; see `lakefeed explain {{ $labels.table }}`"
      - alert: LakefeedCheckFailing
        expr: lakefeed_check_failing == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} fails {{ $labels.check }}; system.checks has sample rows"
      - alert: LakefeedRecordsRejected
        expr: rate(lakefeed_dead_letters_total[10m]) > 0.01 * rate(lakefeed_records_total[10m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the records for {{ $labels.table }} are rejected; see `lakefeed dead-letters list`"
      - alert: LakefeedDatabaseLogGrowing
        expr: lakefeed_source_retained_bytes > 10e9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The database keeps {{ $value | humanize }}B of log for the source {{ $labels.source }}"
