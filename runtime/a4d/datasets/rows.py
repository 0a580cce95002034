"""A row of a scan, and the totals of many."""

from dataclasses import dataclass

from a4d.datasets.images import format_image_name
from a4d.result import Result


@dataclass(frozen=True, slots=True)
class Row:
    """The outcome for one image or video frame, or for a file that could not be read.

    Attributes:
        path: The file or shard.
        result: The verdict or the error.
        member: Within a shard, the member's name or the Parquet row index.
        column: The Parquet cell, if a row can hold several images.
        checksum: The CRC-32 of a member's bytes.
        frame: The index of a video frame.
        timestamp: Its presentation time in seconds.
        figure: The file that explains the verdict, if one was written.
    """

    path: str
    result: Result
    member: str | int | None = None
    column: str | None = None
    checksum: str | None = None
    frame: int | None = None
    timestamp: float | None = None
    figure: str | None = None

    @property
    def name(self) -> str:
        return format_image_name(self.path, self.member, self.column)

    @property
    def is_flagged(self) -> bool:
        return self.result.error is None and self.result.adversarial

    @property
    def is_clean(self) -> bool:
        return self.result.error is None and not self.result.adversarial

    def to_dict(self) -> dict[str, object]:
        fields: dict[str, object] = {"path": self.path}
        if self.member is not None:
            fields["member"] = self.member
        if self.column is not None:
            fields["column"] = self.column
        if self.frame is not None:
            fields |= {"frame": self.frame, "timestamp": self.timestamp}
        fields["status"] = "ok" if self.result.error is None else "error"
        fields |= self.result.to_dict()
        if self.checksum is not None:
            fields["checksum"] = self.checksum
        if self.figure is not None:
            fields["figure"] = self.figure
        return fields


@dataclass
class Totals:
    """The number of rows by outcome. `scored_count` includes the flagged rows."""

    scored_count: int = 0
    flagged_count: int = 0
    error_count: int = 0

    def add_row(self, row: Row) -> None:
        if row.result.error is None:
            self.scored_count += 1
            self.flagged_count += row.result.adversarial
        else:
            self.error_count += 1

    def format_summary(self, false_alarm: float | None) -> str:
        counts = f"images scored: {self.scored_count}, errors: {self.error_count}, flagged: {self.flagged_count}"
        if false_alarm is None:
            return counts
        expected = f"{false_alarm * self.scored_count:.1f} ({false_alarm * 100:g}% of the images)"
        return f"{counts}, expected false alarms: {expected}"
