# promtool test rules prometheus/tests/*.yml
rule_files: [../rules.yml]
evaluation_interval: 1m

tests:
  - name: a stop reason rises, in a run whose name needs escaping
    interval: 1m
    input_series:
      - series: rollout_run_info{job="j",instance="a",run='r&d/"v 2"',path="/d",folder="/d/r",trainer="miles",url="http://a"}
        values: 1x20
      - series: rollout_current_step{job="j",instance="a",run='r&d/"v 2"',split="train"}
        values: 125x20
      - series: rollout_shift_active{job="j",instance="a",run='r&d/"v 2"',split="train",signal="stop_reason",name="tool:limit#1",direction="up",start_step="120",detected_step="121"}
        values: _x5 1x15
      - series: rollout_shift_baseline_ratio{job="j",instance="a",run='r&d/"v 2"',split="train",signal="stop_reason",name="tool:limit#1",direction="up",start_step="120",detected_step="121"}
        values: _x5 0.01171875x15
      - series: rollout_shift_current_ratio{job="j",instance="a",run='r&d/"v 2"',split="train",signal="stop_reason",name="tool:limit#1",direction="up",start_step="120",detected_step="121"}
        values: _x5 0.1484375x15
    alert_rule_test:
      - {eval_time: 4m, alertname: RolloutStopReasonShift}
      - eval_time: 5m
        alertname: RolloutStopReasonShift
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: a, url: "http://a", run: 'r&d/"v 2"', split: train,
              signal: stop_reason, name: "tool:limit#1", direction: up, start_step: 120, detected_step: 121}
            exp_annotations:
              summary: 'r&d/"v 2": tool:limit#1 rose from 1.2% to 14.8% of samples since train step 120'
              runbook_url: http://a/runbook#rolloutstopreasonshift
              samples_url: http://a/step?run=r%26d%2F%22v+2%22&split=train&step=121&reason=tool%3Alimit%231
              dashboard_url: http://localhost:3000/d/rollout-step?var-run=r%26d%2F%22v+2%22&var-split=train&var-step=121&var-reason=tool%3Alimit%231
      - {eval_time: 5m, alertname: RolloutStatusShift}
      - {eval_time: 5m, alertname: RolloutNormalEndingShift}

  - name: a status rises in eval, from nothing
    interval: 1m
    input_series:
      - &run
        series: rollout_run_info{job="j",instance="a",run="r",path="/d",url="http://a"}
        values: 1x60
      - series: rollout_current_step{job="j",instance="a",run="r",split="eval"}
        values: 40x20
      - series: rollout_shift_active{job="j",instance="a",run="r",split="eval",signal="status",name="aborted",direction="up",start_step="40",detected_step="40"}
        values: _x5 1x15
      - series: rollout_shift_baseline_ratio{job="j",instance="a",run="r",split="eval",signal="status",name="aborted",direction="up",start_step="40",detected_step="40"}
        values: _x5 0x15
      - series: rollout_shift_current_ratio{job="j",instance="a",run="r",split="eval",signal="status",name="aborted",direction="up",start_step="40",detected_step="40"}
        values: _x5 0.25x15
    alert_rule_test:
      - {eval_time: 4m, alertname: RolloutStatusShift}
      - eval_time: 5m
        alertname: RolloutStatusShift
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: a, url: "http://a", run: r, split: eval,
              signal: status, name: aborted, direction: up, start_step: 40, detected_step: 40}
            exp_annotations:
              summary: "r: status aborted rose from 0% to 25% of samples since eval step 40"
              runbook_url: http://a/runbook#rolloutstatusshift
              samples_url: http://a/step?run=r&split=eval&step=40&status=aborted
              dashboard_url: http://localhost:3000/d/rollout-step?var-run=r&var-split=eval&var-step=40&var-status=aborted

  - name: A5, turns fall
    interval: 1m
    input_series:
      - *run
      - &train
        series: rollout_current_step{job="j",instance="a",run="r",split="train"}
        values: 9x60
      - series: rollout_shift_active{job="j",instance="a",run="r",split="train",signal="turns",name="mean",direction="down",start_step="8",detected_step="8"}
        values: _x5 1x15
      - series: rollout_shift_baseline_turns{job="j",instance="a",run="r",split="train",signal="turns",name="mean",direction="down",start_step="8",detected_step="8"}
        values: _x5 8.3125x15
      - series: rollout_shift_current_turns{job="j",instance="a",run="r",split="train",signal="turns",name="mean",direction="down",start_step="8",detected_step="8"}
        values: _x5 2.0625x15
    alert_rule_test:
      - {eval_time: 4m, alertname: RolloutTurnsShift}
      - eval_time: 5m
        alertname: RolloutTurnsShift
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: a, url: "http://a", run: r, split: train,
              signal: turns, name: mean, direction: down, start_step: 8, detected_step: 8}
            exp_annotations:
              summary: "r: mean turns fell from 8.3 to 2.1 since train step 8"
              runbook_url: http://a/runbook#rolloutturnsshift
              samples_url: http://a/step?run=r&split=train&step=8
              dashboard_url: http://localhost:3000/d/rollout-step?var-run=r&var-split=train&var-step=8

  - name: a rise of a normal ending is information, and a rise of unknown pages
    interval: 1m
    input_series:
      - *run
      - *train
      - series: rollout_ending_normal{job="j",instance="a",run="r",split="train",signal="stop_reason",name="env_done"}
        values: 1x20
      - series: rollout_ending_normal{job="j",instance="a",run="r",split="train",signal="status",name="completed"}
        values: 1x20
      - series: rollout_shift_active{job="j",instance="a",run="r",split="train",signal="stop_reason",name="env_done",direction="up",start_step="7",detected_step="8"}
        values: _x5 1x15
      - series: rollout_shift_baseline_ratio{job="j",instance="a",run="r",split="train",signal="stop_reason",name="env_done",direction="up",start_step="7",detected_step="8"}
        values: _x5 0.4x15
      - series: rollout_shift_current_ratio{job="j",instance="a",run="r",split="train",signal="stop_reason",name="env_done",direction="up",start_step="7",detected_step="8"}
        values: _x5 0.7x15
      - series: rollout_shift_active{job="j",instance="a",run="r",split="train",signal="status",name="completed",direction="up",start_step="7",detected_step="8"}
        values: _x10 1x10
      - series: rollout_shift_current_ratio{job="j",instance="a",run="r",split="train",signal="status",name="completed",direction="up",start_step="7",detected_step="8"}
        values: _x10 0.7x10
      - series: rollout_shift_active{job="j",instance="a",run="r",split="train",signal="stop_reason",name="unknown",direction="up",start_step="9",detected_step="9"}
        values: _x10 1x10
      - series: rollout_shift_current_ratio{job="j",instance="a",run="r",split="train",signal="stop_reason",name="unknown",direction="up",start_step="9",detected_step="9"}
        values: _x10 0.2x10
    alert_rule_test:
      - {eval_time: 4m, alertname: RolloutNormalEndingShift}
      - eval_time: 5m
        alertname: RolloutNormalEndingShift
        exp_alerts:
          - exp_labels: {severity: info, job: j, instance: a, url: "http://a", run: r, split: train,
              signal: stop_reason, name: env_done, direction: up, start_step: 7, detected_step: 8}
            exp_annotations:
              summary: "r: env_done rose from 40% to 70% of samples since train step 7"
              runbook_url: http://a/runbook#rolloutnormalendingshift
              samples_url: http://a/step?run=r&split=train&step=8&reason=env_done
              dashboard_url: http://localhost:3000/d/rollout-step?var-run=r&var-split=train&var-step=8&var-reason=env_done
    promql_expr_test:
      - eval_time: 10m
        expr: count by (name, severity) (ALERTS)
        exp_samples:
          - {labels: '{name="env_done",severity="info"}', value: 1}
          - {labels: '{name="completed",severity="info"}', value: 1}
          - {labels: '{name="unknown",severity="critical"}', value: 1}

  - name: A8, a run that ends at 60% timeouts stops paging for them once its data is stale
    interval: 1m
    input_series:
      - *run
      - *train
      - &last_dump
        series: rollout_last_dump_timestamp_seconds{job="j",instance="a",run="r",split="train"}
        values: 0x60
      - series: rollout_usual_step_duration_seconds{job="j",instance="a",run="r",split="train"}
        values: 360x60
      - &active
        series: rollout_shift_active{job="j",instance="a",run="r",split="train",signal="stop_reason",name="timeout",direction="up",start_step="9",detected_step="9"}
        values: 1x60
      - &current
        series: rollout_shift_current_ratio{job="j",instance="a",run="r",split="train",signal="stop_reason",name="timeout",direction="up",start_step="9",detected_step="9"}
        values: 0.6x60
    promql_expr_test:
      - eval_time: 24m
        expr: &paging count(ALERTS{alertname="RolloutStopReasonShift",alertstate="firing"})
        exp_samples: &one [{labels: "{}", value: 1}]
      - {eval_time: 28m, expr: *paging}

  - name: A1, with steps of 2 s the shift pages at once and stays for its five minutes
    interval: 1m
    input_series:
      - *run
      - *train
      - *last_dump
      - series: rollout_usual_step_duration_seconds{job="j",instance="a",run="r",split="train"}
        values: 2x60
      - *active
      - *current
    promql_expr_test:
      - {eval_time: 0m, expr: *paging, exp_samples: *one}
      - {eval_time: 5m, expr: *paging, exp_samples: *one}

  - name: A1, with steps of an hour the shift pages at once and stays until the next step
    interval: 1m
    input_series:
      - *run
      - *train
      - *last_dump
      - series: rollout_usual_step_duration_seconds{job="j",instance="a",run="r",split="train"}
        values: 3600x60
      - *active
      - *current
    promql_expr_test:
      - {eval_time: 0m, expr: *paging, exp_samples: *one}
      - {eval_time: 60m, expr: *paging, exp_samples: *one}

  - name: a short restart of the exporter does not end the alert
    interval: 1m
    input_series:
      - {<<: *run, values: 1x4 stale 1x10}
      - {<<: *train, values: 9x4 stale 9x10}
      - {<<: *active, values: 1x4 stale 1x10}
      - {<<: *current, values: 0.6x4 stale 0.6x10}
    promql_expr_test:
      - {eval_time: 5m, expr: *paging, exp_samples: *one}

  - name: a run of the same name that is retired on another exporter does not mute this one
    interval: 1m
    input_series:
      - *run
      - *train
      - *active
      - *current
      - series: rollout_run_info{job="j",instance="b",run="r",path="/d",url="http://b"}
        values: 1x10
      - series: rollout_current_step{job="j",instance="b",run="r",split="train"}
        values: 3x10
      - series: rollout_run_retired{job="j",instance="b",run="r"}
        values: 1x10
    promql_expr_test:
      - eval_time: 10m
        expr: count by (alertname, url) (ALERTS)
        exp_samples: [{labels: '{alertname="RolloutStopReasonShift",url="http://a"}', value: 1}]
