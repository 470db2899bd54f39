# Turns one incident into one notification. Nothing is sent until the receivers have an
# integration: docs/alerts.md has examples.
receivers:
  - name: page
  - name: warn
  - name: nobody

route:
  receiver: page
  # A run's alerts travel together. Those about an exporter have no run, and so do too.
  group_by: [run]
  # Two rule evaluations, so that a cause can arrive and mute its symptoms.
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 12h
  routes:
    - matchers: [severity="warning"]
      receiver: warn
    - matchers: [severity="info"]
      receiver: nobody

inhibit_rules:
  # An incident moves the stop reason, the status and the turns, though not always in one step.
  # The stop reason says most.
  - source_matchers: [alertname="RolloutStopReasonShift"]
    target_matchers: [alertname="RolloutStatusShift"]
    equal: [job, instance, run, split]

  - source_matchers: [alertname=~"Rollout(StopReasonShift|StatusShift|RunStalled)"]
    target_matchers: [alertname=~"Rollout(TurnsShift|AbnormalEndingHigh|RunSlowed)"]
    equal: [job, instance, run, split]

  - source_matchers: [alertname="RolloutStorageUnreachable"]
    target_matchers: [alertname="RolloutDumpUnreadable"]
    equal: [job, instance, path]
