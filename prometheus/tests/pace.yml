rule_files: [../rules.yml]
evaluation_interval: 1m

tests:
  - name: A6, steps six minutes apart and then nothing, until the run retires
    interval: 1m
    input_series:
      - &run
        series: rollout_run_info{job="j",instance="a",run="r",path="/d",url="http://a"}
        values: 1x250
      - &train
        series: rollout_current_step{job="j",instance="a",run="r",split="train"}
        values: 9x250
      - &last_dump
        series: rollout_last_dump_timestamp_seconds{job="j",instance="a",run="r",split="train"}
        values: 0x250
      - &usual
        series: rollout_usual_step_duration_seconds{job="j",instance="a",run="r",split="train"}
        values: 360x250
      - &retired
        series: rollout_run_retired{job="j",instance="a",run="r"}
        values: 0x39 1x20
    alert_rule_test:
      - {eval_time: 29m, alertname: RolloutRunStalled}
      - eval_time: 30m
        alertname: RolloutRunStalled
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: a, url: "http://a", run: r, split: train}
            exp_annotations:
              summary: "r: no train dump for 30m 0s; a step usually takes 6m 0s"
              runbook_url: http://a/runbook#rolloutrunstalled
              samples_url: http://a/step?run=r&split=train&step=9
              dashboard_url: http://localhost:3000/d/rollout-step?var-run=r&var-split=train&var-step=9
      - {eval_time: 43m, alertname: RolloutRunStalled}

  - name: A6, a run that is finished or long dead never pages
    interval: 1m
    input_series: [*run, *train, *last_dump, *usual, {<<: *retired, values: 1x60}]
    alert_rule_test:
      - {eval_time: 40m, alertname: RolloutRunStalled}

  - name: A6, steps of an hour are given four hours
    interval: 1m
    input_series: [*run, *train, *last_dump, {<<: *usual, values: 3600x250}]
    promql_expr_test:
      - eval_time: 4h
        expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
      - eval_time: 4h6m
        expr: *firing
        exp_samples: &stalled [{labels: '{alertname="RolloutRunStalled"}', value: 1}]

  - name: A6, steps of 2 s are given time to save a checkpoint
    interval: 1m
    input_series: [*run, *train, *last_dump, {<<: *usual, values: 2x60}]
    promql_expr_test:
      - {eval_time: 15m, expr: *firing}
      - {eval_time: 16m, expr: *firing, exp_samples: *stalled}

  - name: eval steps neither stall nor slow down
    interval: 1m
    input_series:
      - *run
      - series: rollout_current_step{job="j",instance="a",run="r",split="eval"}
        values: 9x60
      - series: rollout_last_dump_timestamp_seconds{job="j",instance="a",run="r",split="eval"}
        values: 0x60
      - series: rollout_usual_step_duration_seconds{job="j",instance="a",run="r",split="eval"}
        values: 360x60
      - series: rollout_recent_step_duration_seconds{job="j",instance="a",run="r",split="eval"}
        values: 1080x60
    promql_expr_test:
      - {eval_time: 10m, expr: *firing}
      - {eval_time: 40m, expr: *firing}

  - name: F6, blocked storage is blamed on storage, with time to catch up afterwards
    interval: 1m
    input_series:
      - *run
      - *train
      - *last_dump
      - *usual
      - series: rollout_exporter_last_scan_timestamp_seconds{job="j",instance="a",path="/d"}
        values: 0x44 2700+60x20
      - &up
        series: up{job="j",instance="a"}
        values: 1x60
    promql_expr_test:
      - eval_time: 40m
        expr: *firing
        exp_samples: [{labels: '{alertname="RolloutStorageUnreachable"}', value: 1}]
      - {eval_time: 49m, expr: *firing}
      - {eval_time: 50m, expr: *firing, exp_samples: *stalled}

  - name: F6, a path that is blocked from the start hides no stall on another
    interval: 1m
    input_series:
      - *run
      - *train
      - *last_dump
      - *usual
      - *up
      - &not_ready
        series: rollout_exporter_ready{job="j",instance="a"}
        values: 0x60
      - series: rollout_exporter_last_scan_timestamp_seconds{job="j",instance="a",path="/other"}
        values: 0x60
      - series: rollout_exporter_pending_files{job="j",instance="a",path="/other"}
        values: 3x60
    promql_expr_test:
      - eval_time: 40m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="RolloutStorageUnreachable"}', value: 1}
          - {labels: '{alertname="RolloutRunStalled"}', value: 1}

  - name: an unread backlog is no stall, but a dump that is never finished hides none
    interval: 1m
    input_series:
      - *run
      - *train
      - *last_dump
      - *usual
      - {<<: *not_ready, values: 0x44 1x20}
      - series: rollout_exporter_pending_files{job="j",instance="a",path="/d"}
        values: 800x44 1x20
    promql_expr_test:
      - {eval_time: 40m, expr: *firing}
      - {eval_time: 50m, expr: *firing, exp_samples: *stalled}

  - name: an index that cannot be written is no stall
    interval: 1m
    input_series:
      - *run
      - *train
      - *last_dump
      - *usual
      - series: rollout_exporter_index_writable{job="j",instance="a"}
        values: 0x60
    alert_rule_test:
      - {eval_time: 40m, alertname: RolloutRunStalled}

  - name: A7, steps that take three times as long are a slowdown and no stall
    interval: 1m
    input_series:
      - *run
      - *train
      - *usual
      - {<<: *last_dump, values: 0x17 1080x17 2160x17}
      - &recent
        series: rollout_recent_step_duration_seconds{job="j",instance="a",run="r",split="train"}
        values: 360x35 1080x17
    alert_rule_test:
      - {eval_time: 35m, alertname: RolloutRunSlowed}
      - {eval_time: 35m, alertname: RolloutRunStalled}
      - eval_time: 36m
        alertname: RolloutRunSlowed
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: a, url: "http://a", run: r, split: train}
            exp_annotations:
              summary: "r: train steps slowed from 6m 0s to 18m 0s; the trainer may be dropping samples before it dumps"
              runbook_url: http://a/runbook#rolloutrunslowed
              samples_url: http://a/step?run=r&split=train&step=9
              dashboard_url: http://localhost:3000/d/rollout-step?var-run=r&var-split=train&var-step=9

  - name: A7, steps of 2 s may jitter but not triple
    interval: 1m
    input_series: [*run, *train, {<<: *usual, values: 2x10}, {<<: *recent, values: 4.5x4 6x5}]
    promql_expr_test:
      - {eval_time: 4m, expr: *firing}
      - eval_time: 5m
        expr: *firing
        exp_samples: [{labels: '{alertname="RolloutRunSlowed"}', value: 1}]
