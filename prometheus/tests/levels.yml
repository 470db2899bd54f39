rule_files: [../rules.yml]
evaluation_interval: 1m

tests:
  - name: A4, 46% truncated from step 0 on is a warning, which ends with the first good step
    interval: 1m
    input_series:
      - &run
        series: rollout_run_info{job="j",instance="a",run="r",path="/d",url="http://a"}
        values: 1x30
      - &train
        series: rollout_current_step{job="j",instance="a",run="r",split="train"}
        values: 1x30
      - series: rollout_step_status_ratio{job="j",instance="a",run="r",split="train",step="0",status="truncated"}
        values: 0.44x30
      - series: rollout_step_status_ratio{job="j",instance="a",run="r",split="train",step="1",status="truncated"}
        values: 0.48x30
      - series: rollout_latest_status_ratio{job="j",instance="a",run="r",split="train",status="truncated"}
        values: _x5 0.48x4 0.05x20
    alert_rule_test:
      - {eval_time: 4m, alertname: RolloutAbnormalEndingHigh}
      - eval_time: 5m
        alertname: RolloutAbnormalEndingHigh
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: a, url: "http://a", run: r, split: train,
              signal: status, name: truncated}
            exp_annotations:
              summary: "r: status truncated ends 46% of samples in recent train steps"
              runbook_url: http://a/runbook#rolloutabnormalendinghigh
              samples_url: http://a/step?run=r&split=train&step=1&status=truncated
              dashboard_url: http://localhost:3000/d/rollout-step?var-run=r&var-split=train&var-step=1&var-status=truncated
      - {eval_time: 13m, alertname: RolloutAbnormalEndingHigh}

  - name: a run without step series is judged by its latest step, until it retires
    interval: 1m
    input_series:
      - *run
      - {<<: *train, values: 1234567x30}
      - series: rollout_latest_stop_reason_ratio{job="j",instance="a",run="r",split="train",reason="max_turns"}
        values: 0.3x4 0.5x25
      - series: rollout_run_retired{job="j",instance="a",run="r"}
        values: 0x9 1x20
    alert_rule_test:
      - {eval_time: 4m, alertname: RolloutAbnormalEndingHigh}
      - eval_time: 5m
        alertname: RolloutAbnormalEndingHigh
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: a, url: "http://a", run: r, split: train,
              signal: stop_reason, name: max_turns}
            exp_annotations:
              summary: "r: max_turns ends 50% of samples in recent train steps"
              runbook_url: http://a/runbook#rolloutabnormalendinghigh
              samples_url: http://a/step?run=r&split=train&step=1234567&reason=max_turns
              dashboard_url: http://localhost:3000/d/rollout-step?var-run=r&var-split=train&var-step=1234567&var-reason=max_turns
      - {eval_time: 13m, alertname: RolloutAbnormalEndingHigh}

  - name: unknown, a normal ending and one bad step are no high level
    interval: 1m
    input_series:
      - *run
      - *train
      - series: rollout_latest_stop_reason_ratio{job="j",instance="a",run="r",split="train",reason="unknown"}
        values: 1x30
      - series: rollout_latest_status_ratio{job="j",instance="a",run="r",split="train",status="completed"}
        values: 0.5x30
      - series: rollout_ending_normal{job="j",instance="a",run="r",split="train",signal="status",name="completed"}
        values: 1x30
      - series: rollout_step_status_ratio{job="j",instance="a",run="r",split="train",step="0",status="aborted"}
        values: 0x30
      - series: rollout_step_status_ratio{job="j",instance="a",run="r",split="train",step="1",status="aborted"}
        values: 0.5x30
      - series: rollout_latest_status_ratio{job="j",instance="a",run="r",split="train",status="aborted"}
        values: 0.5x30
    alert_rule_test:
      - {eval_time: 20m, alertname: RolloutAbnormalEndingHigh}
