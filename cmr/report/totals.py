"""What the results of a job's tasks add up to."""

from collections import Counter, defaultdict

from cmr.protocol.records import Commit, Result, Skipped, StagePlan, each_file_once

LISTED = 50


class StageTotals:
    def __init__(self) -> None:
        self.plan: StagePlan | None = None
        self.planned_by = ""
        """The earlier job that made its plan, if that was adopted."""
        self.splits = self.children = self.adopted = 0
        self.seconds: defaultdict[str, float] = defaultdict(float)
        """By activity, in the tasks that this job ran."""
        self.partition_bytes: Counter[int] = Counter()
        self.key_rows: Counter[tuple[str, int]] = Counter()
        self.key_bytes: Counter[tuple[str, int]] = Counter()
        """By a heavy key's name and partition."""

    def add(self, commit: Commit, result: Result) -> None:
        self.plan = result.plan or self.plan
        if output := result.shuffled:
            self.partition_bytes.update(dict(enumerate(map(int, output.sizes), output.first)))
        for name, partition, rows, size_bytes in result.heavy_keys:
            self.key_rows[name, partition] += rows
            self.key_bytes[name, partition] += size_bytes
        if commit.is_adopted:
            if result.plan:
                self.planned_by = commit.attempt.partition("/")[0]
            else:
                self.adopted += 1
            return
        self.splits += bool(commit.children)
        self.children += commit.children
        for activity, milliseconds in result.activities.items():
            self.seconds[activity] += milliseconds / 1000
        # What no sample saw went on the claim, a process or the commit. cmr 0.1.0 took none.
        rest = "starting" if "activities" in result.model_fields_set else "unsampled"
        self.seconds[rest] += max(commit.seconds - sum(result.activities.values()) / 1000, 0)


class JobTotals:
    def __init__(self, stages: int) -> None:
        self.stages = [StageTotals() for _ in range(stages)]
        self.counters: Counter[str] = Counter()
        self.metrics: Counter[str] = Counter()
        self.stacks: Counter[str] = Counter()
        self.skipped_records = 0
        self._skipped: list[Skipped] = []
        self._damaged_files: list[Skipped] = []

    def add(self, stage: int, commit: Commit, result: Result) -> None:
        self.stages[stage].add(commit, result)
        self.counters.update(result.counters)
        self.metrics.update(result.metrics)
        self.stacks.update(result.stacks)
        self._skipped += result.skipped[: LISTED - len(self._skipped)]
        self.skipped_records += len(result.skipped)
        self._damaged_files += result.damaged_files

    @property
    def skipped_files(self) -> list[Skipped]:
        return each_file_once(self._damaged_files)

    @property
    def first_skipped(self) -> list[Skipped]:
        return self.skipped_files[:LISTED] + self._skipped
