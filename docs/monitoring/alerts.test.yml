# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: ToolcribDown, where a restart passes, and an outage does not
    interval: 1m
    input_series:
      - series: 'up{job="toolcrib",instance="a"}'
        values: 1 0 1 0x10
      - series: 'up{job="other",instance="b"}'
        values: 0x13
    alert_rule_test:
      - {alertname: ToolcribDown, eval_time: 2m, exp_alerts: []}
      - alertname: ToolcribDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: toolcrib, severity: critical, instance: a}
            exp_annotations:
              summary: "a cannot be scraped."
              runbook: docs/runbook.md#toolcribdown

  - name: ToolcribCallsTurnedAway, where one burst passes
    interval: 1m
    input_series:
      - series: 'toolcrib_calls_turned_away_total{job="toolcrib",status="503"}'
        values: 0 0 3x12 4+5x10
    alert_rule_test:
      - {alertname: ToolcribCallsTurnedAway, eval_time: 8m, exp_alerts: []}
      - alertname: ToolcribCallsTurnedAway
        eval_time: 22m
        exp_alerts:
          - exp_labels: {job: toolcrib, severity: critical, status: "503"}
            exp_annotations:
              summary: "Calls get 503, and do not run."
              runbook: docs/runbook.md#toolcribcallsturnedaway

  - name: ToolcribSweepStalled, where the last sweep stops moving
    interval: 1m
    input_series:
      - series: 'toolcrib_last_sweep_timestamp_seconds{job="toolcrib"}'
        values: 0+60x5 300x10
    alert_rule_test:
      - {alertname: ToolcribSweepStalled, eval_time: 5m, exp_alerts: []}
      - alertname: ToolcribSweepStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: toolcrib, severity: warning}
            exp_annotations:
              summary: "No task comes through the broker, so approved calls, polls and probes may be late."
              runbook: docs/runbook.md#toolcribsweepstalled

  - name: ToolcribDiskFilling, where little is free
    interval: 1m
    input_series:
      - series: 'toolcrib_free_bytes{job="toolcrib"}'
        values: 900000000x40
    alert_rule_test:
      - {alertname: ToolcribDiskFilling, eval_time: 20m, exp_alerts: []}
      - alertname: ToolcribDiskFilling
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: toolcrib, severity: critical}
            exp_annotations:
              summary: "The disk has under 1 GiB free, or will be full within a day."
              runbook: docs/runbook.md#toolcribdiskfilling

  - name: ToolcribDiskFilling, where much is free, and it goes fast
    interval: 1m
    input_series:
      - series: 'toolcrib_free_bytes{job="toolcrib"}'
        values: 50000000000x40 50000000000-200000000x80
    alert_rule_test:
      - {alertname: ToolcribDiskFilling, eval_time: 40m, exp_alerts: []}
      - alertname: ToolcribDiskFilling
        eval_time: 110m
        exp_alerts:
          - exp_labels: {job: toolcrib, severity: critical}
            exp_annotations:
              summary: "The disk has under 1 GiB free, or will be full within a day."
              runbook: docs/runbook.md#toolcribdiskfilling

  - name: ToolcribOutcomeUnknown, where two instances report the same two receipts
    interval: 1m
    input_series:
      - series: 'toolcrib_receipts_open{job="toolcrib",instance="a",state="unknown"}'
        values: 0 0 2x10
      - series: 'toolcrib_receipts_open{job="toolcrib",instance="b",state="unknown"}'
        values: 0 0 2x10
      - series: 'toolcrib_receipts_open{job="toolcrib",instance="a",state="held"}'
        values: 7x12
    alert_rule_test:
      - {alertname: ToolcribOutcomeUnknown, eval_time: 6m, exp_alerts: []}
      - alertname: ToolcribOutcomeUnknown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: toolcrib, severity: warning}
            exp_annotations:
              summary: "Writes that may or may not have happened, and wait for a person: 2."
              runbook: docs/runbook.md#toolcriboutcomeunknown

  - name: ToolcribApprovalWaiting, where only held calls count
    interval: 1m
    input_series:
      - series: 'toolcrib_receipts_oldest_age_seconds{job="toolcrib",state="held"}'
        values: 0+60x15
      - series: 'toolcrib_receipts_oldest_age_seconds{job="toolcrib",state="running"}'
        values: 5000x15
    alert_rule_test:
      - {alertname: ToolcribApprovalWaiting, eval_time: 9m, exp_alerts: []}
      - alertname: ToolcribApprovalWaiting
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: toolcrib, severity: warning}
            exp_annotations:
              summary: "A call has waited over 10 minutes for approval."
              runbook: docs/runbook.md#toolcribapprovalwaiting

  - name: ToolcribCallsFailing, where refusals and rare tools do not count
    interval: 1m
    input_series:
      - series: 'toolcrib_calls_total{job="toolcrib",instance="a",agent="support",tool="refund",state="failed"}'
        values: 0+10x30
      - series: 'toolcrib_calls_total{job="toolcrib",instance="b",agent="support",tool="refund",state="failed"}'
        values: 0+10x30
      - series: 'toolcrib_calls_total{job="toolcrib",instance="a",agent="support",tool="refund",state="succeeded"}'
        values: 0+10x30
      - series: 'toolcrib_calls_total{job="toolcrib",instance="a",agent="support",tool="search",state="succeeded"}'
        values: 0+100x30
      - series: 'toolcrib_calls_total{job="toolcrib",instance="a",agent="support",tool="search",state="failed"}'
        values: 0+1x30
      - series: 'toolcrib_calls_total{job="toolcrib",instance="a",agent="support",tool="search",state="refused"}'
        values: 0+500x30
      - series: 'toolcrib_calls_total{job="toolcrib",instance="a",agent="support",tool="rare",state="failed"}'
        values: 0+0.5x30
    alert_rule_test:
      - {alertname: ToolcribCallsFailing, eval_time: 8m, exp_alerts: []}
      - alertname: ToolcribCallsFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: toolcrib, severity: warning, tool: refund}
            exp_annotations:
              summary: "50% of the calls to refund fail."
              runbook: docs/runbook.md#toolcribcallsfailing

  - name: ToolcribUpstreamSlow, where half the calls turn slow
    interval: 1m
    input_series:
      - series: 'toolcrib_upstream_duration_seconds_bucket{job="toolcrib",upstream="billing",le="30.0"}'
        values: 0+100x10 1000+50x40
      - series: 'toolcrib_upstream_duration_seconds_bucket{job="toolcrib",upstream="billing",le="60.0"}'
        values: 0+100x51
      - series: 'toolcrib_upstream_duration_seconds_bucket{job="toolcrib",upstream="billing",le="+Inf"}'
        values: 0+100x51
    alert_rule_test:
      - {alertname: ToolcribUpstreamSlow, eval_time: 20m, exp_alerts: []}
      - alertname: ToolcribUpstreamSlow
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: toolcrib, severity: warning, upstream: billing}
            exp_annotations:
              summary: "One call in 20 to billing takes over 30 seconds."
              runbook: docs/runbook.md#toolcribupstreamslow

  - name: ToolcribGatewaySlow, where half the calls turn slow
    interval: 1m
    input_series:
      - series: 'toolcrib_gateway_overhead_seconds_bucket{job="toolcrib",le="0.2"}'
        values: 0+100x10 1000+50x40
      - series: 'toolcrib_gateway_overhead_seconds_bucket{job="toolcrib",le="0.5"}'
        values: 0+100x51
      - series: 'toolcrib_gateway_overhead_seconds_bucket{job="toolcrib",le="+Inf"}'
        values: 0+100x51
    alert_rule_test:
      - {alertname: ToolcribGatewaySlow, eval_time: 18m, exp_alerts: []}
      - alertname: ToolcribGatewaySlow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: toolcrib, severity: warning}
            exp_annotations:
              summary: "The gateway adds over 200 ms to one call in 20."
              runbook: docs/runbook.md#toolcribgatewayslow

  - name: ToolcribLedgerSlow, where half the commits turn slow
    interval: 1m
    input_series:
      - series: 'toolcrib_ledger_commit_seconds_bucket{job="toolcrib",le="0.1"}'
        values: 0+100x10 1000+50x40
      - series: 'toolcrib_ledger_commit_seconds_bucket{job="toolcrib",le="0.2"}'
        values: 0+100x51
      - series: 'toolcrib_ledger_commit_seconds_bucket{job="toolcrib",le="+Inf"}'
        values: 0+100x51
    alert_rule_test:
      - {alertname: ToolcribLedgerSlow, eval_time: 18m, exp_alerts: []}
      - alertname: ToolcribLedgerSlow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: toolcrib, severity: warning}
            exp_annotations:
              summary: "One commit in 20 takes over 100 ms."
              runbook: docs/runbook.md#toolcribledgerslow

  - name: ToolcribSealingBehind, where the lag grows
    interval: 1m
    input_series:
      - series: 'toolcrib_ledger_sealing_lag_seconds{job="toolcrib"}'
        values: 2x6 60+60x10
    alert_rule_test:
      - {alertname: ToolcribSealingBehind, eval_time: 7m, exp_alerts: []}
      - alertname: ToolcribSealingBehind
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: toolcrib, severity: warning}
            exp_annotations:
              summary: "Events have waited over a minute to be sealed."
              runbook: docs/runbook.md#toolcribsealingbehind

  - name: ToolcribQueueBacklog, where a spike passes
    interval: 1m
    input_series:
      - series: 'toolcrib_queue_depth{job="toolcrib"}'
        values: 0 400 3x6 80x10
    alert_rule_test:
      - {alertname: ToolcribQueueBacklog, eval_time: 7m, exp_alerts: []}
      - alertname: ToolcribQueueBacklog
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: toolcrib, severity: warning}
            exp_annotations:
              summary: "80 calls and polls wait for a worker."
              runbook: docs/runbook.md#toolcribqueuebacklog

  - name: ToolcribCheckFailing, where one of two checks fails
    interval: 1m
    input_series:
      - series: 'toolcrib_check_passing{job="toolcrib",check="vpn"}'
        values: 1 1 0x10
      - series: 'toolcrib_check_passing{job="toolcrib",check="upstream:files"}'
        values: 1x12
    alert_rule_test:
      - {alertname: ToolcribCheckFailing, eval_time: 5m, exp_alerts: []}
      - alertname: ToolcribCheckFailing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: toolcrib, severity: warning, check: vpn}
            exp_annotations:
              summary: "The check vpn fails, so its tools cannot be used."
              runbook: docs/runbook.md#toolcribcheckfailing

  - name: ToolcribCheckFlapping, where one outage is two flips, and passes
    interval: 1m
    input_series:
      - series: 'toolcrib_check_flips_total{job="toolcrib",check="vpn"}'
        values: 0 1 2x10 3 4 5 6
    alert_rule_test:
      - {alertname: ToolcribCheckFlapping, eval_time: 10m, exp_alerts: []}
      - alertname: ToolcribCheckFlapping
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: toolcrib, severity: warning, check: vpn}
            exp_annotations:
              summary: "The check vpn keeps flipping."
              runbook: docs/runbook.md#toolcribcheckflapping

  - name: ToolcribToolsQuarantined, where nobody accepts them
    interval: 1m
    input_series:
      - series: 'toolcrib_tools_quarantined{job="toolcrib"}'
        values: 0 3x20
    alert_rule_test:
      - {alertname: ToolcribToolsQuarantined, eval_time: 10m, exp_alerts: []}
      - alertname: ToolcribToolsQuarantined
        eval_time: 17m
        exp_alerts:
          - exp_labels: {job: toolcrib, severity: warning}
            exp_annotations:
              summary: "New or changed tools and instructions that wait for an admin: 3."
              runbook: docs/runbook.md#toolcribtoolsquarantined

  - name: ToolcribConfigFileRefused, until the file is corrected
    interval: 1m
    input_series:
      - series: 'toolcrib_config_file_refused{job="toolcrib"}'
        values: 0 0 1x4 0x3
    alert_rule_test:
      - {alertname: ToolcribConfigFileRefused, eval_time: 1m, exp_alerts: []}
      - alertname: ToolcribConfigFileRefused
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: toolcrib, severity: warning}
            exp_annotations:
              summary: "The configuration file could not be applied, so the server runs on its stored configuration."
              runbook: docs/runbook.md#toolcribconfigfilerefused
      - {alertname: ToolcribConfigFileRefused, eval_time: 8m, exp_alerts: []}

  - name: ToolcribEventExportBehind, where a short outage passes, and a long one does not
    interval: 1m
    input_series:
      - series: 'toolcrib_event_export_lag_seconds{job="toolcrib"}'
        values: 0+60x6 0+60x15
    alert_rule_test:
      - {alertname: ToolcribEventExportBehind, eval_time: 6m, exp_alerts: []}
      - alertname: ToolcribEventExportBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: toolcrib, severity: warning}
            exp_annotations:
              summary: "Events have waited over 5 minutes to be exported as logs."
              runbook: docs/runbook.md#toolcribeventexportbehind
