rule_files: [../rules.yml]
evaluation_interval: 1m

tests:
  - name: a dump is unreadable
    interval: 1m
    input_series:
      - &up
        series: up{job="j",instance="a"}
        values: 1x30
      - &run
        series: rollout_run_info{job="j",instance="a",run="r",path="/d",url="https://dumps/a"}
        values: 1x30
      - series: rollout_run_info{job="j",instance="a",run="second",path="/d",url="https://dumps/a"}
        values: 1x30
      - series: rollout_exporter_unreadable_files{job="j",instance="a",path="/d"}
        values: 0x4 1x25
    alert_rule_test:
      - {eval_time: 4m, alertname: RolloutDumpUnreadable}
      - eval_time: 5m
        alertname: RolloutDumpUnreadable
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: a, url: "https://dumps/a", path: /d}
            exp_annotations:
              summary: a cannot read 1 dump under /d
              runbook_url: https://dumps/a/runbook#rolloutdumpunreadable

  - name: storage blocks before any run has been found
    interval: 1m
    input_series:
      - *up
      - series: rollout_exporter_build_info{job="j",instance="a",version="1"}
        values: 1x30
      - series: rollout_finding{job="j",instance="a",path="/d",key="k",alert="RolloutStorageUnreachable",state="unreachable",severity="critical"}
        values: _x6 1x20
      - series: rollout_finding_info{job="j",instance="a",key="k",summary="/d has not answered"}
        values: _x6 1x20
    alert_rule_test:
      - {eval_time: 5m, alertname: RolloutStorageUnreachable}
      - eval_time: 6m
        alertname: RolloutStorageUnreachable
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: a, url: "http://a", path: /d, key: k}
            exp_annotations:
              summary: "a: /d has not answered"
              runbook_url: http://a/runbook#rolloutstorageunreachable

  - name: a path that the trainer never creates
    interval: 1m
    input_series:
      - *up
      - *run
      - series: rollout_finding{job="j",instance="a",path="/typo",key="k",alert="RolloutPathFault",state="unreachable",severity="warning"}
        values: 1x30
      - series: rollout_finding_info{job="j",instance="a",key="k",summary="/typo does not exist"}
        values: 1x30
    alert_rule_test:
      - {eval_time: 9m, alertname: RolloutPathFault}
      - eval_time: 10m
        alertname: RolloutPathFault
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: a, url: "https://dumps/a", path: /typo, key: k}
            exp_annotations:
              summary: "a: /typo does not exist"
              runbook_url: https://dumps/a/runbook#rolloutpathfault

  - name: the index cannot be written
    interval: 1m
    input_series:
      - *up
      - *run
      - series: rollout_exporter_index_writable{job="j",instance="a"}
        values: 1x4 0x25
    alert_rule_test:
      - {eval_time: 9m, alertname: RolloutIndexUnwritable}
      - eval_time: 10m
        alertname: RolloutIndexUnwritable
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: a, url: "https://dumps/a"}
            exp_annotations:
              summary: a cannot write its index; new steps are not being counted
              runbook_url: https://dumps/a/runbook#rolloutindexunwritable

  - name: an exporter goes down, whatever its job is called, and is then taken out of the config
    interval: 1m
    input_series:
      - {<<: *up, values: 1x4 0x19 stale}
      - {<<: *run, values: 1x4 stale}
      - series: up{job="node",instance="a"}
        values: 0x30
    alert_rule_test:
      - {eval_time: 9m, alertname: RolloutExporterDown}
      - eval_time: 20m
        alertname: RolloutExporterDown
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: a, url: "https://dumps/a"}
            exp_annotations:
              summary: The exporter at a is down; its runs are not being watched
              description: >-
                Check that the process runs and that Prometheus can reach it; the Targets page in
                Prometheus shows why the scrape fails. Once started again, it catches up by itself.
              runbook_url: https://dumps/a/runbook#rolloutexporterdown
    promql_expr_test:
      - &one_is_down
        eval_time: 26m
        expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="RolloutExporterDown",instance="a"}', value: 1}]

  - name: of four exporters that leave the targets, only the one that leaves a live run behind is missed
    interval: 1m
    input_series:
      - {<<: *up, values: 1x4 stale}
      - {<<: *run, values: 1x4 stale}
      - {series: 'up{job="j",instance="moved"}', values: 1x4 stale}
      - {series: 'rollout_run_info{job="j",instance="moved",run="s",url="u"}', values: 1x4 stale}
      - {series: 'up{job="j",instance="new"}', values: _x7 1x400}
      - {series: 'rollout_run_info{job="j",instance="new",run="s",url="u"}', values: _x7 1x400}
      - {series: 'up{job="j",instance="done"}', values: 1x4 stale}
      - {series: 'rollout_run_info{job="j",instance="done",run="t",url="u"}', values: 1x4 stale}
      - {series: 'rollout_run_retired{job="j",instance="done",run="t"}', values: 0 0 1 1 1 stale}
      - {series: 'up{job="rollout-exporter",instance="idle"}', values: 1x4 stale}
    promql_expr_test:
      - *one_is_down
      - {eval_time: 370m, expr: ALERTS}

  - name: no exporter has ever been a target
    promql_expr_test:
      - eval_time: 5m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="RolloutExporterDown"}', value: 1}]

  - name: an exporter has never been up
    interval: 1m
    input_series:
      - series: up{job="rollout-exporter",instance="a"}
        values: 0x30
    promql_expr_test:
      - eval_time: 5m
        expr: count by (alertname, url) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="RolloutExporterDown",url="http://a"}', value: 1}]

  - name: two exporters have one run name
    interval: 1m
    input_series:
      - *run
      - series: rollout_run_info{job="j",instance="b",run="r",path="/e",url="https://dumps/b"}
        values: _x5 1x25
    alert_rule_test:
      - {eval_time: 9m, alertname: RolloutRunNameDuplicated}
      - eval_time: 10m
        alertname: RolloutRunNameDuplicated
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: a, url: "https://dumps/a", run: r, path: /d}
            exp_annotations:
              summary: "r: more than one exporter has a run of this name; a has it under /d"
              runbook_url: https://dumps/a/runbook#rolloutrunnameduplicated
          - exp_labels: {severity: warning, job: j, instance: b, url: "https://dumps/b", run: r, path: /e}
            exp_annotations:
              summary: "r: more than one exporter has a run of this name; b has it under /e"
              runbook_url: https://dumps/b/runbook#rolloutrunnameduplicated
