# Every Toolcrib process reports the whole installation's figures, so each rule takes the max across instances.
# Each alert has an entry of its own name in docs/runbook.md.
groups:
  - name: toolcrib
    rules:
      - alert: ToolcribDown
        expr: up{job=~"toolcrib.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          runbook: docs/runbook.md#toolcribdown

      - alert: ToolcribCallsTurnedAway
        expr: max by (job, status) (rate(toolcrib_calls_turned_away_total[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Calls get {{ $labels.status }}, and do not run."
          runbook: docs/runbook.md#toolcribcallsturnedaway

      - alert: ToolcribSweepStalled
        expr: time() - max by (job) (toolcrib_last_sweep_timestamp_seconds) > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: No task comes through the broker, so approved calls, polls and probes may be late.
          runbook: docs/runbook.md#toolcribsweepstalled

      - alert: ToolcribDiskFilling
        expr: >-
          min by (job) (toolcrib_free_bytes) < 2^30
          or min by (job) (predict_linear(toolcrib_free_bytes[6h], 24 * 3600)) < 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: The disk has under 1 GiB free, or will be full within a day.
          runbook: docs/runbook.md#toolcribdiskfilling

      - alert: ToolcribOutcomeUnknown
        expr: max by (job) (toolcrib_receipts_open{state="unknown"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Writes that may or may not have happened, and wait for a person: {{ $value }}."
          runbook: docs/runbook.md#toolcriboutcomeunknown

      - alert: ToolcribApprovalWaiting
        expr: max by (job) (toolcrib_receipts_oldest_age_seconds{state="held"}) > 600
        labels: {severity: warning}
        annotations:
          summary: A call has waited over 10 minutes for approval.
          runbook: docs/runbook.md#toolcribapprovalwaiting

      - alert: ToolcribCallsFailing
        expr: >-
          sum by (job, tool) (max by (job, agent, tool, state) (rate(toolcrib_calls_total{state=~"failed|unknown"}[10m])))
          /
          (
            sum by (job, tool) (
              max by (job, agent, tool, state) (rate(toolcrib_calls_total{state=~"succeeded|failed|unknown"}[10m]))
            ) > 1 / 60
          )
          > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.tool }} fail."
          runbook: docs/runbook.md#toolcribcallsfailing

      - alert: ToolcribUpstreamSlow
        expr: >-
          histogram_quantile(0.95, max by (job, upstream, le) (rate(toolcrib_upstream_duration_seconds_bucket[10m]))) > 30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One call in 20 to {{ $labels.upstream }} takes over 30 seconds."
          runbook: docs/runbook.md#toolcribupstreamslow

      - alert: ToolcribGatewaySlow
        expr: histogram_quantile(0.95, max by (job, le) (rate(toolcrib_gateway_overhead_seconds_bucket[5m]))) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The gateway adds over 200 ms to one call in 20.
          runbook: docs/runbook.md#toolcribgatewayslow

      - alert: ToolcribLedgerSlow
        expr: histogram_quantile(0.95, max by (job, le) (rate(toolcrib_ledger_commit_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One commit in 20 takes over 100 ms.
          runbook: docs/runbook.md#toolcribledgerslow

      - alert: ToolcribSealingBehind
        expr: max by (job) (toolcrib_ledger_sealing_lag_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Events have waited over a minute to be sealed.
          runbook: docs/runbook.md#toolcribsealingbehind

      - alert: ToolcribQueueBacklog
        expr: max by (job) (toolcrib_queue_depth) > 50
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} calls and polls wait for a worker."
          runbook: docs/runbook.md#toolcribqueuebacklog

      - alert: ToolcribCheckFailing
        expr: max by (job, check) (toolcrib_check_passing) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The check {{ $labels.check }} fails, so its tools cannot be used."
          runbook: docs/runbook.md#toolcribcheckfailing

      - alert: ToolcribCheckFlapping
        expr: max by (job, check) (increase(toolcrib_check_flips_total[30m])) >= 4
        labels: {severity: warning}
        annotations:
          summary: "The check {{ $labels.check }} keeps flipping."
          runbook: docs/runbook.md#toolcribcheckflapping

      - alert: ToolcribToolsQuarantined
        expr: max by (job) (toolcrib_tools_quarantined) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "New or changed tools and instructions that wait for an admin: {{ $value }}."
          runbook: docs/runbook.md#toolcribtoolsquarantined

      - alert: ToolcribConfigFileRefused
        expr: max by (job) (toolcrib_config_file_refused) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The configuration file could not be applied, so the server runs on its stored configuration.
          runbook: docs/runbook.md#toolcribconfigfilerefused

      - alert: ToolcribEventExportBehind
        expr: max by (job) (toolcrib_event_export_lag_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Events have waited over 5 minutes to be exported as logs.
          runbook: docs/runbook.md#toolcribeventexportbehind
