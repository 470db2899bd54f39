# Alerts for rollout-exporter. docs/alerts.md explains them, and docs/runbook.md says what to do.
# The exporter decides what is wrong and how bad it is, and its config file has the thresholds.
# Here each of its findings becomes an alert, with the finding's severity, sentence and link.
# There is one group, because each rule reads what the rules above it have just recorded.
groups:
  - name: rollout-exporter
    rules:
      # Grafana's address as a browser sees it, without a trailing slash.
      # Leave it empty if there is no Grafana, and alerts will have no dashboard_url.
      - record: rollout:grafana
        expr: vector(1)
        labels:
          url: http://localhost:3000

      # ---- What the alerts share ----

      # Every exporter and its address. It reads itself, to remember one that has gone down.
      - record: rollout:exporter
        expr: |
          topk by (job, instance) (1,
            group by (job, instance, url) (rollout_run_info)
            or on (job, instance) rollout:exporter
            or on (job, instance) label_replace(
              group by (job, instance) (rollout_exporter_build_info or up{job="rollout-exporter"}),
              "url", "http://$1", "instance", "(.*)"
            )
          )
          and on (job, instance) up

      # One that has left the targets is missed for 6 hours, if no exporter is left or if it had a
      # live run that no other has taken over. So a pod may come back under a new address.
      - record: rollout:exporter_gone
        expr: |
          (topk by (job, instance) (1, last_over_time(rollout:exporter[6h])) unless on (job, instance) up)
          unless on (job, instance) (
            (last_over_time(rollout:exporter[6h]) and on () rollout:exporter)
            unless on (job, instance) (
              last_over_time(rollout_run_info[6h])
              unless on (job, instance, run) last_over_time(rollout_run_retired[6h]) == 1
              unless on (run) rollout_run_info
            )
          )

      - record: rollout:run_unretired
        expr: |
          max without (trainer, folder) (rollout_run_info)
          unless on (job, instance, run) rollout_run_retired == 1

      # Without `state`, which changes when a shift recovers: that must not make a new alert.
      - record: rollout:run_finding
        expr: |
          max without (state) (rollout_finding{run!="", alert!=""})
          * on (job, instance, run) group_left (url) rollout_run_info

      - record: rollout:path_finding
        expr: |
          max without (state) (rollout_finding{run="", alert!=""})
          * on (job, instance) group_left (url) rollout:exporter

      # ---- Shifts. The exporter has judged these step by step, so none waits on a clock. ----

      - alert: RolloutStopReasonShift
        expr: max without (alert) (rollout:run_finding{alert="RolloutStopReasonShift"})
        # Outlasts a restart of the exporter, which would otherwise page a second time.
        keep_firing_for: &restart 2m
        annotations:
          summary: &summary >-
            {{ or $labels.run $labels.instance }}:
            {{ range printf "rollout_finding_info{job=%q,instance=%q,key=%q}"
            $labels.job $labels.instance $labels.key | query }}{{ .Labels.summary }}{{ end }}
          runbook_url: "{{ $labels.url }}/runbook#rolloutstopreasonshift"
          samples_url: &samples_url >-
            {{ range printf "rollout_finding_info{job=%q,instance=%q,key=%q}"
            $labels.job $labels.instance $labels.key | query }}{{ .Labels.link }}{{ end }}
          # The Step dashboard's variables have the names of the step page's parameters.
          dashboard_url: &dashboard_url >-
            {{ range query "topk(1, rollout:grafana{url!=''})" }}{{ .Labels.url }}/d/rollout-step?var-
            {{- range printf "rollout_finding_info{job=%q,instance=%q,key=%q}"
            $labels.job $labels.instance $labels.key | query }}
            {{- .Labels.link | reReplaceAll "^[^?]*[?]" "" | reReplaceAll "&" "&var-" }}{{ end }}{{ end }}

      - alert: RolloutStatusShift
        expr: max without (alert) (rollout:run_finding{alert="RolloutStatusShift"})
        keep_firing_for: *restart
        annotations:
          summary: *summary
          runbook_url: "{{ $labels.url }}/runbook#rolloutstatusshift"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      - alert: RolloutUnscoredShift
        expr: max without (alert) (rollout:run_finding{alert="RolloutUnscoredShift"})
        keep_firing_for: *restart
        annotations:
          summary: *summary
          runbook_url: "{{ $labels.url }}/runbook#rolloutunscoredshift"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      - alert: RolloutRewardShift
        expr: max without (alert) (rollout:run_finding{alert="RolloutRewardShift"})
        keep_firing_for: *restart
        annotations:
          summary: *summary
          runbook_url: "{{ $labels.url }}/runbook#rolloutrewardshift"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      - alert: RolloutTurnsShift
        expr: max without (alert) (rollout:run_finding{alert="RolloutTurnsShift"})
        keep_firing_for: *restart
        annotations:
          summary: *summary
          runbook_url: "{{ $labels.url }}/runbook#rolloutturnsshift"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      - alert: RolloutLengthShift
        expr: max without (alert) (rollout:run_finding{alert="RolloutLengthShift"})
        keep_firing_for: *restart
        annotations:
          summary: *summary
          runbook_url: "{{ $labels.url }}/runbook#rolloutlengthshift"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      - alert: RolloutFlatGroupsShift
        expr: max without (alert) (rollout:run_finding{alert="RolloutFlatGroupsShift"})
        keep_firing_for: *restart
        annotations:
          summary: *summary
          runbook_url: "{{ $labels.url }}/runbook#rolloutflatgroupsshift"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      - alert: RolloutSignalShift
        expr: max without (alert) (rollout:run_finding{alert="RolloutSignalShift"})
        keep_firing_for: *restart
        annotations:
          summary: *summary
          runbook_url: "{{ $labels.url }}/runbook#rolloutsignalshift"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      - alert: RolloutCreep
        expr: max without (alert) (rollout:run_finding{alert="RolloutCreep"})
        keep_firing_for: *restart
        annotations:
          summary: *summary
          runbook_url: "{{ $labels.url }}/runbook#rolloutcreep"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      - alert: RolloutNormalEndingShift
        expr: max without (alert) (rollout:run_finding{alert="RolloutNormalEndingShift"})
        keep_firing_for: *restart
        annotations:
          summary: *summary
          runbook_url: "{{ $labels.url }}/runbook#rolloutnormalendingshift"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      - alert: RolloutHarmlessShift
        expr: max without (alert) (rollout:run_finding{alert="RolloutHarmlessShift"})
        keep_firing_for: *restart
        annotations:
          summary: *summary
          runbook_url: "{{ $labels.url }}/runbook#rolloutharmlessshift"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      # ---- Levels, and the pace of training ----

      - alert: RolloutRunBroken
        expr: max without (alert) (rollout:run_finding{alert="RolloutRunBroken"})
        keep_firing_for: *restart
        annotations:
          summary: *summary
          runbook_url: "{{ $labels.url }}/runbook#rolloutrunbroken"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      - alert: RolloutRewardSaturated
        expr: max without (alert) (rollout:run_finding{alert="RolloutRewardSaturated"})
        keep_firing_for: *restart
        annotations:
          summary: *summary
          runbook_url: "{{ $labels.url }}/runbook#rolloutrewardsaturated"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      - alert: RolloutAbnormalEndingHigh
        expr: max without (alert) (rollout:run_finding{alert="RolloutAbnormalEndingHigh"})
        keep_firing_for: *restart
        annotations:
          summary: *summary
          runbook_url: "{{ $labels.url }}/runbook#rolloutabnormalendinghigh"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      - alert: RolloutRunStalled
        expr: max without (alert) (rollout:run_finding{alert="RolloutRunStalled"})
        keep_firing_for: *restart
        annotations:
          summary: *summary
          runbook_url: "{{ $labels.url }}/runbook#rolloutrunstalled"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      - alert: RolloutRunSlowed
        expr: max without (alert) (rollout:run_finding{alert="RolloutRunSlowed"})
        keep_firing_for: *restart
        annotations:
          summary: *summary
          runbook_url: "{{ $labels.url }}/runbook#rolloutrunslowed"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      # ---- Whether the runs are being watched ----

      - alert: RolloutDumpUnreadable
        expr: |
          (
            rollout_exporter_unreadable_files > 0
            unless on (job, instance, path) rollout_exporter_unreadable_files <= on (job, instance, path) sum by (job, instance, path) (
              rollout_finding_current{state="unreadable", name="", acknowledged="true"}
              * on (job, instance, run) group_left (path) rollout_run_info
            )
          ) * on (job, instance) group_left (url) rollout:exporter
        keep_firing_for: *restart
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} cannot read {{ $value }} {{ if eq $value 1.0 }}dump{{ else }}dumps{{ end }}
            under {{ $labels.path }}
          runbook_url: "{{ $labels.url }}/runbook#rolloutdumpunreadable"

      - alert: RolloutPathFault
        expr: max without (alert) ({__name__=~"rollout:(path|run)_finding", alert="RolloutPathFault"})
        # Time for a trainer to create its folder. A path with live runs pages sooner, below.
        for: 10m
        annotations:
          summary: *summary
          runbook_url: "{{ $labels.url }}/runbook#rolloutpathfault"

      - alert: RolloutStorageUnreachable
        expr: max without (alert) (rollout:path_finding{alert="RolloutStorageUnreachable"})
        annotations:
          summary: *summary
          runbook_url: "{{ $labels.url }}/runbook#rolloutstorageunreachable"

      - alert: RolloutIndexUnwritable
        expr: (rollout_exporter_index_writable == 0) * on (job, instance) group_left (url) rollout:exporter
        # Time for a restart to finish, or for a passing fault to pass.
        for: &patience 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot write its index; new steps are not being counted"
          runbook_url: "{{ $labels.url }}/runbook#rolloutindexunwritable"

      - alert: RolloutExporterDown
        # Its scrapes fail, or it is no longer a target, or this Prometheus knows of no exporter.
        expr: |
          (up == 0) * on (job, instance) group_left (url) rollout:exporter
          or rollout:exporter_gone
          or absent(last_over_time(rollout:exporter[6h]) or rollout_run_info)
        for: *patience
        labels:
          severity: critical
        annotations:
          summary: >-
            The exporter {{ with $labels.instance }}at {{ . }} {{ end }}is down; its runs are not being watched
          # The runbook is served by the exporter, so its link may be dead just now.
          description: >-
            Check that the process runs and that Prometheus can reach it; the Targets page in
            Prometheus shows why the scrape fails. Once started again, it catches up by itself.
          runbook_url: "{{ $labels.url }}/runbook#rolloutexporterdown"

      - alert: RolloutRunNameDuplicated
        expr: rollout:run_unretired and on (run) count by (run) (rollout:run_unretired) > 1
        for: *patience
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.run }}: more than one exporter has a run of this name;
            {{ $labels.instance }} has it under {{ $labels.path }}
          runbook_url: "{{ $labels.url }}/runbook#rolloutrunnameduplicated"
