"""Our messages inside Flower's."""

from flwr.app import Array, ArrayRecord, RecordDict

from rewriter.deployment.protocol import Message

_RECORD = "rewriter"


def to_records(message: Message) -> RecordDict:
    """As arrays, which Flower sends in chunks, and stores once however many sites they go to."""
    parts = {name: Array("uint8", (len(part),), "bytes", part) for name, part in message.items()}
    return RecordDict({_RECORD: ArrayRecord(parts)})


def from_records(records: RecordDict) -> Message | None:
    if list(records) != [_RECORD] or _RECORD not in records.array_records:
        return None
    return {name: array.data for name, array in records.array_records[_RECORD].items()}
