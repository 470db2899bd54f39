# Turns each incident into one notification. Nothing is sent until the receivers have an
# integration: docs/alerts.md has examples.
receivers:
  - name: page
  - name: warn
  - name: nobody

route:
  receiver: page
  # Each incident is a group. A run's other alerts form one more, and so do those about exporters.
  group_by: [run, split, incident]
  # Two rule evaluations, so that an incident's leading shift can arrive and mute the others.
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 12h
  routes:
    - matchers: [severity="warning"]
      receiver: warn
    - matchers: [severity="info"]
      receiver: nobody

inhibit_rules:
  # An incident moves several signals, and not always in one step. The exporter picks the shift
  # that speaks for it, so that one which is found later sends no second notification.
  - source_matchers: [role="lead"]
    target_matchers: [role="follower"]
    equal: [job, instance, run, split, incident]

  # An ending that has shifted need not be reported again for being high.
  - source_matchers: [incident!="", severity!="info"]
    target_matchers: [alertname="RolloutAbnormalEndingHigh"]
    equal: [job, instance, run, split, signal, name]

  - source_matchers: [alertname="RolloutStorageUnreachable"]
    target_matchers: [alertname="RolloutDumpUnreadable"]
    equal: [job, instance, path]
