# Alerts for rollout-exporter. docs/alerts.md explains them, docs/runbook.md says what to do.
# One group, because each rule reads what the rules above it have just recorded.
groups:
  - name: rollout-exporter
    rules:
      # ---- Settings. The size of a shift is the exporter's: `shifts:` in its config file. ----

      # Grafana's address as a browser sees it, without a trailing slash.
      - record: rollout:grafana
        expr: vector(1)
        labels:
          url: http://localhost:3000

      # The share of samples above which an abnormal ending is high.
      - record: rollout:threshold:high_ratio
        expr: vector(0.35)

      # A run is silent after this many usual steps without a dump, and at least this long.
      - record: rollout:threshold:silent_steps
        expr: vector(4)
      - record: rollout:threshold:silent_seconds
        expr: vector(600)

      # A run has slowed when its steps take this many times the usual, and at least this long.
      - record: rollout:threshold:slow_factor
        expr: vector(2)
      - record: rollout:threshold:slow_seconds
        expr: vector(5)

      # Storage is unreachable after this long without a good scan. Keep it under silent_seconds.
      - record: rollout:threshold:unreachable_seconds
        expr: vector(300)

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

      - record: rollout:path_unreachable:seconds
        expr: |
          time() - rollout_exporter_last_scan_timestamp_seconds
          > scalar(rollout:threshold:unreachable_seconds)

      - record: rollout:run_unretired
        expr: |
          max without (trainer, folder) (rollout_run_info)
          unless on (job, instance, run) rollout_run_retired == 1

      - record: rollout:split_silent:seconds
        expr: |
          time() - rollout_last_dump_timestamp_seconds
          > on (job, instance, run, split) clamp_min(
            rollout_usual_step_duration_seconds * scalar(rollout:threshold:silent_steps),
            scalar(rollout:threshold:silent_seconds)
          )

      # The splits whose numbers describe the present.
      - record: rollout:split_live
        expr: |
          group by (job, instance, run, split) (rollout_current_step)
          * on (job, instance, run) group_left (url) rollout:run_unretired
          unless on (job, instance, run, split) rollout:split_silent:seconds

      - record: rollout:shift:current
        expr: |
          round(rollout_shift_active * (rollout_shift_current_ratio or rollout_shift_current_turns), 0.001)
          * on (job, instance, run, split) group_left (url) rollout:split_live

      - record: rollout:shift:baseline
        expr: round(rollout_shift_baseline_ratio or rollout_shift_baseline_turns, 0.001)

      - record: rollout:ending:latest_ratio
        expr: |
          max without (reason, status) (
            label_replace(label_replace(rollout_latest_stop_reason_ratio,
              "name", "$1", "reason", "(?s)(.*)"), "signal", "stop_reason", "", "")
            or
            label_replace(label_replace(rollout_latest_status_ratio,
              "name", "$1", "status", "(?s)(.*)"), "signal", "status", "", "")
          )

      # A mean over the exporter's window of steps, not over time. A run that has dropped out of
      # the step series falls back on its latest step.
      - record: rollout:ending:mean_ratio
        expr: |
          avg without (step, reason, status) (
            label_replace(label_replace(rollout_step_stop_reason_ratio,
              "name", "$1", "reason", "(?s)(.*)"), "signal", "stop_reason", "", "")
            or
            label_replace(label_replace(rollout_step_status_ratio,
              "name", "$1", "status", "(?s)(.*)"), "signal", "status", "", "")
          )
          or rollout:ending:latest_ratio

      # ---- How episodes end. The exporter has judged these per step, so none waits on a clock. ----

      - alert: RolloutStopReasonShift
        expr: |
          rollout:shift:current{signal="stop_reason"}
          unless on (job, instance, run, split, signal, name) rollout_ending_normal
        # Outlasts a restart of the exporter, which would otherwise page a second time.
        keep_firing_for: &restart 2m
        labels:
          severity: critical
        annotations:
          summary: &ending_rose >-
            {{ $labels.run }}: {{ if eq $labels.signal "status" }}status {{ end }}{{ $labels.name }} rose from
            {{ range printf "rollout:shift:baseline{job=%q,instance=%q,run=%q,split=%q,signal=%q,name=%q,start_step=%q}"
            $labels.job $labels.instance $labels.run $labels.split $labels.signal $labels.name $labels.start_step
            | query }}{{ .Value | humanizePercentage }}{{ end }}
            to {{ $value | humanizePercentage }} of samples since {{ $labels.split }} step {{ $labels.start_step }}
          runbook_url: "{{ $labels.url }}/runbook#rolloutstopreasonshift"
          # Both links open the step at which a shift was detected, or else the current step.
          samples_url: &samples_url >-
            {{ $labels.url }}/step?run={{ urlquery $labels.run }}&split={{ $labels.split }}&step=
            {{- with $labels.detected_step }}{{ . }}{{ else }}
            {{- range printf "rollout_current_step{job=%q,instance=%q,run=%q,split=%q}"
            $labels.job $labels.instance $labels.run $labels.split | query }}{{ printf "%.0f" .Value }}{{ end }}{{ end }}
            {{- if eq $labels.signal "stop_reason" }}&reason={{ urlquery $labels.name }}{{ end }}
            {{- if eq $labels.signal "status" }}&status={{ urlquery $labels.name }}{{ end }}
          dashboard_url: &dashboard_url >-
            {{ range query "topk(1, rollout:grafana)" }}{{ .Labels.url }}{{ end -}}
            /d/rollout-step?var-run={{ urlquery $labels.run }}&var-split={{ $labels.split }}&var-step=
            {{- with $labels.detected_step }}{{ . }}{{ else }}
            {{- range printf "rollout_current_step{job=%q,instance=%q,run=%q,split=%q}"
            $labels.job $labels.instance $labels.run $labels.split | query }}{{ printf "%.0f" .Value }}{{ end }}{{ end }}
            {{- if eq $labels.signal "stop_reason" }}&var-reason={{ urlquery $labels.name }}{{ end }}
            {{- if eq $labels.signal "status" }}&var-status={{ urlquery $labels.name }}{{ end }}

      - alert: RolloutStatusShift
        expr: |
          rollout:shift:current{signal="status"}
          unless on (job, instance, run, split, signal, name) rollout_ending_normal
        keep_firing_for: *restart
        labels:
          severity: critical
        annotations:
          summary: *ending_rose
          runbook_url: "{{ $labels.url }}/runbook#rolloutstatusshift"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      - alert: RolloutTurnsShift
        expr: round(rollout:shift:current{signal="turns"}, 0.1)
        keep_firing_for: *restart
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.run }}: {{ $labels.name }} turns {{ if eq $labels.direction "up" }}rose{{ else }}fell{{ end }} from
            {{ range printf "round(rollout:shift:baseline{job=%q,instance=%q,run=%q,split=%q,signal='turns',start_step=%q}, 0.1)"
            $labels.job $labels.instance $labels.run $labels.split $labels.start_step
            | query }}{{ .Value | humanize }}{{ end }}
            to {{ $value | humanize }} since {{ $labels.split }} step {{ $labels.start_step }}
          runbook_url: "{{ $labels.url }}/runbook#rolloutturnsshift"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      - alert: RolloutNormalEndingShift
        expr: |
          rollout:shift:current
          and on (job, instance, run, split, signal, name) rollout_ending_normal
        labels:
          severity: info
        annotations:
          summary: *ending_rose
          runbook_url: "{{ $labels.url }}/runbook#rolloutnormalendingshift"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      # The mean ignores one bad step; the latest step ends the alert as soon as the cause is fixed.
      - alert: RolloutAbnormalEndingHigh
        expr: |
          round(rollout:ending:mean_ratio{name!="unknown"} > scalar(rollout:threshold:high_ratio), 0.001)
          * on (job, instance, run, split) group_left (url) rollout:split_live
          and on (job, instance, run, split, signal, name)
            rollout:ending:latest_ratio > scalar(rollout:threshold:high_ratio) / 2
          unless on (job, instance, run, split, signal, name) rollout_ending_normal
        keep_firing_for: *restart
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.run }}: {{ if eq $labels.signal "status" }}status {{ end }}{{ $labels.name }}
            ends {{ $value | humanizePercentage }} of samples in recent {{ $labels.split }} steps
          runbook_url: "{{ $labels.url }}/runbook#rolloutabnormalendinghigh"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      # ---- The pace of training ----

      # Silence is the trainer's only if the exporter could have seen a dump.
      - alert: RolloutRunStalled
        expr: |
          rollout:split_silent:seconds{split="train"}
          * on (job, instance, run) group_left (url) (
            rollout:run_unretired
            unless on (job, instance, path) rollout:path_unreachable:seconds
            unless on (job, instance, path) (
              rollout_exporter_pending_files > 0 and on (job, instance) rollout_exporter_ready == 0
            )
          )
          unless on (job, instance) rollout_exporter_index_writable == 0
        # Time for a restart to finish, or for the exporter to catch up.
        for: &patience 5m
        keep_firing_for: *restart
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.run }}: no train dump for {{ $value | humanizeDuration }}; a step usually takes
            {{ range printf "rollout_usual_step_duration_seconds{job=%q,instance=%q,run=%q,split='train'}"
            $labels.job $labels.instance $labels.run | query }}{{ .Value | humanizeDuration }}{{ end }}
          runbook_url: "{{ $labels.url }}/runbook#rolloutrunstalled"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      - alert: RolloutRunSlowed
        expr: |
          (
            rollout_recent_step_duration_seconds{split="train"}
            > on (job, instance, run, split) clamp_min(
              rollout_usual_step_duration_seconds * scalar(rollout:threshold:slow_factor),
              scalar(rollout:threshold:slow_seconds)
            )
          )
          * on (job, instance, run, split) group_left (url) rollout:split_live
        keep_firing_for: *restart
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.run }}: train steps slowed from
            {{ range printf "rollout_usual_step_duration_seconds{job=%q,instance=%q,run=%q,split='train'}"
            $labels.job $labels.instance $labels.run | query }}{{ .Value | humanizeDuration }}{{ end }}
            to {{ $value | humanizeDuration }}; the trainer may be dropping samples before it dumps
          runbook_url: "{{ $labels.url }}/runbook#rolloutrunslowed"
          samples_url: *samples_url
          dashboard_url: *dashboard_url

      # ---- Whether the runs are being watched ----

      - alert: RolloutDumpUnreadable
        expr: (rollout_exporter_unreadable_files > 0) * on (job, instance) group_left (url) rollout:exporter
        keep_firing_for: *restart
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} cannot read {{ $value }} {{ if eq $value 1.0 }}dump{{ else }}dumps{{ end }}
            under {{ $labels.path }}
          runbook_url: "{{ $labels.url }}/runbook#rolloutdumpunreadable"

      - alert: RolloutStorageUnreachable
        expr: rollout:path_unreachable:seconds * on (job, instance) group_left (url) rollout:exporter
        labels:
          severity: critical
        annotations:
          summary: >-
            The storage under {{ $labels.path }} has not answered {{ $labels.instance }}
            for {{ $value | humanizeDuration }}; its runs are not being watched
          runbook_url: "{{ $labels.url }}/runbook#rolloutstorageunreachable"

      - alert: RolloutIndexUnwritable
        expr: (rollout_exporter_index_writable == 0) * on (job, instance) group_left (url) rollout:exporter
        for: *patience
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot write its index; new steps are not being counted"
          runbook_url: "{{ $labels.url }}/runbook#rolloutindexunwritable"

      - alert: RolloutExporterDown
        expr: (up == 0) * on (job, instance) group_left (url) rollout:exporter
        for: *patience
        labels:
          severity: critical
        annotations:
          summary: "The exporter at {{ $labels.instance }} is down; its runs are not being watched"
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
