"""Every metric's name, type and help, and how samples of them become lines."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from exporter.masking import masked, masked_link

Fragments = dict[str, bytes]
"""Sample lines by family. They are the same in the text format and in OpenMetrics."""

Encoder = Callable[[Collector], bytes]


class Family(NamedTuple):
    """A metric's type and help text."""

    type: str
    help: str


FAMILIES = {
    "rollout_run_info": Family(
        "gauge", "A run's trainer, watched path, folder and exporter address."
    ),
    "rollout_attempt": Family("gauge", "Starts at 1 and rises each time the run resumes."),
    "rollout_run_retired": Family("gauge", "1 for a run that is finished or has long been silent."),
    "rollout_run_state": Family("gauge", "1, with the verdict on the run in its labels."),
    "rollout_finding": Family("gauge", "1 for each thing to say about a run or a watched path."),
    "rollout_finding_info": Family("gauge", "A finding's sentence and the link to its samples."),
    "rollout_finding_baseline": Family("gauge", "The level before a shift or a slowdown."),
    "rollout_finding_current": Family("gauge", "The level that a finding is about."),
    "rollout_note": Family("gauge", "1 for each step at which someone has written a note."),
    "rollout_stop_reason": Family("counter", "Samples of settled steps, by stop reason."),
    "rollout_status": Family("counter", "Samples of settled steps, by the trainer's status."),
    "rollout_latest_stop_reason_ratio": Family(
        "gauge", "Share of the latest step, by stop reason."
    ),
    "rollout_latest_status_ratio": Family("gauge", "Share of the latest step, by status."),
    "rollout_ending_normal": Family("gauge", "1 for a stop reason or status not worth a page."),
    "rollout_current_step": Family("gauge", "The highest step that is not superseded."),
    "rollout_last_dump_timestamp_seconds": Family("gauge", "When a dump last gained samples."),
    "rollout_last_step_duration_seconds": Family("gauge", "Time between the last two dumps."),
    "rollout_recent_step_duration_seconds": Family("gauge", "Median time of the last 3 steps."),
    "rollout_usual_step_duration_seconds": Family("gauge", "Median time of the last 50 steps."),
    "rollout_dataset_stop_reason": Family("counter", "A dataset's samples, by stop reason."),
    "rollout_dataset_status": Family("counter", "A dataset's samples, by status."),
    "rollout_dataset_recent_samples": Family("gauge", "A dataset's samples in the last 10 steps."),
    "rollout_dataset_recent_stop_reason_ratio": Family(
        "gauge", "Share of a dataset's recent samples, by stop reason."
    ),
    "rollout_dataset_recent_status_ratio": Family(
        "gauge", "Share of a dataset's recent samples, by status."
    ),
    "rollout_dataset_recent_reward_mean": Family("gauge", "Mean reward of those samples."),
    "rollout_dataset_recent_turns_mean": Family("gauge", "Mean turns of those samples."),
    "rollout_dataset_recent_signal_mean": Family("gauge", "A signal's mean over those samples."),
    "rollout_dataset_recent_signal_ratio": Family(
        "gauge", "Share of those samples, by the value of a category."
    ),
    "rollout_latest_signal_mean": Family("gauge", "A signal's mean in the latest step."),
    "rollout_latest_signal_ratio": Family(
        "gauge", "Share of the latest step, by the value of a category."
    ),
    "rollout_step_signal_mean": Family("gauge", "A number's mean or a flag's share in the step."),
    "rollout_step_signal_ratio": Family("gauge", "Share of the step, by the value of a category."),
    "rollout_step_samples": Family("gauge", "Samples in the step."),
    "rollout_step_attempt": Family("gauge", "The attempt of the run that wrote the step."),
    "rollout_step_stop_reason": Family(
        "counter", "Samples in the step by stop reason; a rewrite starts it over."
    ),
    "rollout_step_stop_reason_ratio": Family("gauge", "Share of the step, by stop reason."),
    "rollout_step_status_ratio": Family("gauge", "Share of the step, by status."),
    "rollout_step_turns": Family("summary", "Turns per sample; 1 where none are recorded."),
    "rollout_step_turns_min": Family("gauge", "Fewest turns of a sample in the step."),
    "rollout_step_turns_mean": Family("gauge", "Mean turns of the samples in the step."),
    "rollout_step_turns_max": Family("gauge", "Most turns of a sample in the step."),
    "rollout_step_response_tokens": Family("summary", "Response length of the step's samples."),
    "rollout_step_response_characters_mean": Family("gauge", "Mean length of the response text."),
    "rollout_step_reward_mean": Family("gauge", "Mean reward of the step's scored samples."),
    "rollout_step_flat_group_ratio": Family("gauge", "Share of groups with equal rewards only."),
    "rollout_step_recorded_ratio": Family("gauge", "Share of the step that recorded the field."),
    "rollout_exporter_build_info": Family("gauge", "The exporter's version."),
    "rollout_exporter_ready": Family(
        "gauge", "1 once the dumps found at the start have been read."
    ),
    "rollout_exporter_index_writable": Family("gauge", "0 while the index cannot be written."),
    "rollout_exporter_config_last_reload_successful": Family(
        "gauge", "0 if the config was refused when it was last read."
    ),
    "rollout_exporter_config_last_reload_success_timestamp_seconds": Family(
        "gauge", "When the config was last read and accepted."
    ),
    "rollout_exporter_path_fault": Family("gauge", "1 while the watched path has this fault."),
    "rollout_exporter_pending_files": Family(
        "gauge", "Files not read yet, or still being written."
    ),
    "rollout_exporter_unreadable_files": Family("gauge", "Dumps and folders that cannot be read."),
    "rollout_exporter_listing_requests": Family("counter", "Requests made to list a bucket."),
    "rollout_exporter_bad_rows": Family("counter", "Rows of dumps that were skipped."),
    "rollout_exporter_last_scan_timestamp_seconds": Family(
        "gauge", "When the path was last scanned without a storage fault."
    ),
    "rollout_exporter_ingest_seconds": Family("summary", "Time spent on reading files."),
}

# Names are masked as they are read, but an index may hold some that were stored before that.
_MASKS: dict[str, Callable[[str], str]] = {
    **dict.fromkeys(("reason", "status", "dataset", "name", "value", "tool", "summary"), masked),
    **dict.fromkeys(("link", "url"), masked_link),
}
_SUMMED = ("_stop_reason", "_status", "_ratio", "_samples")


class Series:
    """Gathers samples under common labels."""

    def __init__(self, **common: str) -> None:
        self.common = common
        self._samples: dict[str, dict[object, Sample]] = defaultdict(dict)

    def add(self, family: str, value: float | None, suffix: str = "", /, **labels: str) -> None:
        """None leaves the series out: what is not known is never shown as 0."""
        if value is not None:
            suffix = "_total" if FAMILIES[family].type == "counter" else suffix
            labels = self.common | labels
            for name in _MASKS.keys() & labels.keys():
                labels[name] = _MASKS[name](labels[name])
            samples, key = self._samples[family], (suffix, *labels.items())
            # Names that differ only in a secret are one label.
            if (twin := samples.get(key)) and family.endswith(_SUMMED):
                value += twin.value
            samples[key] = Sample(family + suffix, labels, value)

    def encode(self) -> Fragments:
        families = ((family, [*samples.values()]) for family, samples in self._samples.items())
        blocks = generate_latest(_Families(families)).split(b"\n# HELP ")
        return {
            family: block.split(b"\n", 2)[2].removesuffix(b"\n") + b"\n"
            for family, block in zip(self._samples, blocks, strict=False)
        }


def header(family: str, encoder: Encoder) -> bytes:
    return encoder(_Families([(family, [])])).removesuffix(footer(encoder))


def footer(encoder: Encoder) -> bytes:
    return encoder(_Families([]))


class _Families:
    """Hands ready samples to the library's encoders, which take only a collector."""

    def __init__(self, samples: Iterable[tuple[str, list[Sample]]]) -> None:
        self._samples = samples

    def collect(self) -> Iterable[Metric]:
        for name, samples in self._samples:
            metric = Metric(name, FAMILIES[name].help, FAMILIES[name].type)
            metric.samples = samples
            yield metric
