# promtool test rules prometheus/tests/*.yml
# What counts as a finding is the exporter's decision, which tests/alerts/test_state.py checks.
rule_files: [../rules.yml]
evaluation_interval: 1m

tests:
  - name: a stop reason rises in one dataset, in a run whose name needs escaping
    interval: 1m
    input_series:
      - series: rollout_run_info{job="j",instance="a",run='r&d/"v 2"',path="/d",folder="/d/r",trainer="miles",url="http://a"}
        values: 1x20
      - series: rollout_finding{job="j",instance="a",run='r&d/"v 2"',split="train",key="k",alert="RolloutStopReasonShift",state="shifted",severity="critical",signal="stop_reason",name="oom#1",dataset="swe",kind="jump",direction="up",start_step="120",detected_step="121",incident="120",role="lead"}
        values: _x5 1x15
      - series: rollout_finding_info{job="j",instance="a",run='r&d/"v 2"',key="k",summary="oom#1 rose to 15%",link="http://a/step?run=r%26d&step=121&reason=oom%231&dataset=swe"}
        values: _x5 1x15
      - series: rollout_finding_info{job="j",instance="b",run='r&d/"v 2"',key="k",summary="of another exporter",link="http://b"}
        values: 1x20
    alert_rule_test:
      - {eval_time: 4m, alertname: RolloutStopReasonShift}
      - eval_time: 5m
        alertname: RolloutStopReasonShift
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: a, url: "http://a", run: 'r&d/"v 2"', split: train,
              key: k, signal: stop_reason, name: "oom#1", dataset: swe, kind: jump, direction: up,
              start_step: 120, detected_step: 121, incident: 120, role: lead}
            exp_annotations:
              summary: 'r&d/"v 2": oom#1 rose to 15%'
              runbook_url: http://a/runbook#rolloutstopreasonshift
              samples_url: http://a/step?run=r%26d&step=121&reason=oom%231&dataset=swe
              dashboard_url: http://localhost:3000/d/rollout-step?var-run=r%26d&var-step=121&var-reason=oom%231&var-dataset=swe
      - {eval_time: 5m, alertname: RolloutStatusShift}

  - name: each finding raises its own alert, with the exporter's severity
    interval: 1m
    input_series:
      - &run
        series: rollout_run_info{job="j",instance="a",run="r",path="/d",url="http://a"}
        values: 1x30
      - &words
        series: rollout_finding_info{job="j",instance="a",run="r",key="k",summary="what happened",link="http://a/step?step=9"}
        values: 1x30
      - series: rollout_finding{job="j",instance="a",run="r",key="k",alert="RolloutStatusShift",severity="critical"}
        values: _ 1x15
      - series: rollout_finding{job="j",instance="a",run="r",key="k",alert="RolloutUnscoredShift",severity="critical"}
        values: _x2 1x15
      - series: rollout_finding{job="j",instance="a",run="r",key="k",alert="RolloutRewardShift",severity="critical"}
        values: _x3 1x15
      - series: rollout_finding{job="j",instance="a",run="r",key="k",alert="RolloutTurnsShift",severity="warning"}
        values: _x4 1x15
      - series: rollout_finding{job="j",instance="a",run="r",key="k",alert="RolloutLengthShift",severity="warning"}
        values: _x5 1x15
      - series: rollout_finding{job="j",instance="a",run="r",key="k",alert="RolloutFlatGroupsShift",severity="warning"}
        values: _x6 1x15
      - series: rollout_finding{job="j",instance="a",run="r",key="k",alert="RolloutCreep",severity="warning"}
        values: _x7 1x15
      - series: rollout_finding{job="j",instance="a",run="r",key="k",alert="RolloutNormalEndingShift",severity="info"}
        values: _x8 1x15
      - series: rollout_finding{job="j",instance="a",run="r",key="k",alert="RolloutHarmlessShift",severity="info"}
        values: _x9 1x15
      - series: rollout_finding{job="j",instance="a",run="r",key="k",alert="RolloutAbnormalEndingHigh",severity="warning"}
        values: _x10 1x15
      - series: rollout_finding{job="j",instance="a",run="r",key="k",alert="RolloutRunStalled",severity="critical"}
        values: _x11 1x15
      - series: rollout_finding{job="j",instance="a",run="r",key="k",alert="RolloutRunSlowed",severity="warning"}
        values: _x12 1x15
      - series: rollout_finding{job="j",instance="a",run="r",key="k",alert="RolloutSignalShift",severity="warning"}
        values: _x13 1x15
      - series: rollout_finding{job="j",instance="a",run="r",key="k",alert="RolloutRunBroken",severity="critical"}
        values: _x14 1x15
      - series: rollout_finding{job="j",instance="a",run="r",key="k",alert="RolloutRewardSaturated",severity="warning"}
        values: _x15 1x15
    alert_rule_test:
      - {eval_time: 0m, alertname: RolloutStatusShift}
      - eval_time: 1m
        alertname: RolloutStatusShift
        exp_alerts:
          - exp_labels: {<<: &labels {job: j, instance: a, url: "http://a", run: r, key: k}, severity: critical}
            exp_annotations:
              runbook_url: http://a/runbook#rolloutstatusshift
              <<: &annotations
                summary: "r: what happened"
                samples_url: http://a/step?step=9
                dashboard_url: http://localhost:3000/d/rollout-step?var-step=9
      - {eval_time: 1m, alertname: RolloutUnscoredShift}
      - eval_time: 2m
        alertname: RolloutUnscoredShift
        exp_alerts:
          - exp_labels: {<<: *labels, severity: critical}
            exp_annotations: {<<: *annotations, runbook_url: "http://a/runbook#rolloutunscoredshift"}
      - {eval_time: 2m, alertname: RolloutRewardShift}
      - eval_time: 3m
        alertname: RolloutRewardShift
        exp_alerts:
          - exp_labels: {<<: *labels, severity: critical}
            exp_annotations: {<<: *annotations, runbook_url: "http://a/runbook#rolloutrewardshift"}
      - {eval_time: 3m, alertname: RolloutTurnsShift}
      - eval_time: 4m
        alertname: RolloutTurnsShift
        exp_alerts:
          - exp_labels: {<<: *labels, severity: warning}
            exp_annotations: {<<: *annotations, runbook_url: "http://a/runbook#rolloutturnsshift"}
      - {eval_time: 4m, alertname: RolloutLengthShift}
      - eval_time: 5m
        alertname: RolloutLengthShift
        exp_alerts:
          - exp_labels: {<<: *labels, severity: warning}
            exp_annotations: {<<: *annotations, runbook_url: "http://a/runbook#rolloutlengthshift"}
      - {eval_time: 5m, alertname: RolloutFlatGroupsShift}
      - eval_time: 6m
        alertname: RolloutFlatGroupsShift
        exp_alerts:
          - exp_labels: {<<: *labels, severity: warning}
            exp_annotations: {<<: *annotations, runbook_url: "http://a/runbook#rolloutflatgroupsshift"}
      - {eval_time: 6m, alertname: RolloutCreep}
      - eval_time: 7m
        alertname: RolloutCreep
        exp_alerts:
          - exp_labels: {<<: *labels, severity: warning}
            exp_annotations: {<<: *annotations, runbook_url: "http://a/runbook#rolloutcreep"}
      - {eval_time: 7m, alertname: RolloutNormalEndingShift}
      - eval_time: 8m
        alertname: RolloutNormalEndingShift
        exp_alerts:
          - exp_labels: {<<: *labels, severity: info}
            exp_annotations: {<<: *annotations, runbook_url: "http://a/runbook#rolloutnormalendingshift"}
      - {eval_time: 8m, alertname: RolloutHarmlessShift}
      - eval_time: 9m
        alertname: RolloutHarmlessShift
        exp_alerts:
          - exp_labels: {<<: *labels, severity: info}
            exp_annotations: {<<: *annotations, runbook_url: "http://a/runbook#rolloutharmlessshift"}
      - {eval_time: 9m, alertname: RolloutAbnormalEndingHigh}
      - eval_time: 10m
        alertname: RolloutAbnormalEndingHigh
        exp_alerts:
          - exp_labels: {<<: *labels, severity: warning}
            exp_annotations: {<<: *annotations, runbook_url: "http://a/runbook#rolloutabnormalendinghigh"}
      - {eval_time: 10m, alertname: RolloutRunStalled}
      - eval_time: 11m
        alertname: RolloutRunStalled
        exp_alerts:
          - exp_labels: {<<: *labels, severity: critical}
            exp_annotations: {<<: *annotations, runbook_url: "http://a/runbook#rolloutrunstalled"}
      - {eval_time: 11m, alertname: RolloutRunSlowed}
      - eval_time: 12m
        alertname: RolloutRunSlowed
        exp_alerts:
          - exp_labels: {<<: *labels, severity: warning}
            exp_annotations: {<<: *annotations, runbook_url: "http://a/runbook#rolloutrunslowed"}
      - {eval_time: 12m, alertname: RolloutSignalShift}
      - eval_time: 13m
        alertname: RolloutSignalShift
        exp_alerts:
          - exp_labels: {<<: *labels, severity: warning}
            exp_annotations: {<<: *annotations, runbook_url: "http://a/runbook#rolloutsignalshift"}
      - {eval_time: 13m, alertname: RolloutRunBroken}
      - eval_time: 14m
        alertname: RolloutRunBroken
        exp_alerts:
          - exp_labels: {<<: *labels, severity: critical}
            exp_annotations: {<<: *annotations, runbook_url: "http://a/runbook#rolloutrunbroken"}
      - {eval_time: 14m, alertname: RolloutRewardSaturated}
      - eval_time: 15m
        alertname: RolloutRewardSaturated
        exp_alerts:
          - exp_labels: {<<: *labels, severity: warning}
            exp_annotations: {<<: *annotations, runbook_url: "http://a/runbook#rolloutrewardsaturated"}

  - name: neither a short restart nor a recovery makes a second alert, and the alert ends
    interval: 1m
    input_series:
      - {<<: *run, values: 1x4 stale 1x20}
      - {<<: *words, values: 1x4 stale 1x8 stale}
      - series: rollout_finding{job="j",instance="a",run="r",key="k",alert="RolloutRewardShift",state="shifted"}
        values: 1x4 stale 1x3 stale
      - series: rollout_finding{job="j",instance="a",run="r",key="k",alert="RolloutRewardShift",state="recovered"}
        values: _x10 1x4 stale
    promql_expr_test:
      - eval_time: 5m
        expr: &firing count(ALERTS{alertstate="firing"})
        exp_samples: &one [{labels: "{}", value: 1}]
      - {eval_time: 11m, expr: *firing, exp_samples: *one}
      - {eval_time: 18m, expr: *firing}

  - name: a finding that names no alert raises none
    interval: 1m
    input_series:
      - *run
      - series: rollout_finding{job="j",instance="a",run="r",key="k",state="silent",severity="info"}
        values: 1x30
    promql_expr_test:
      - {eval_time: 20m, expr: ALERTS}
