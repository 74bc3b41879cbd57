"""Prints the scalars that TensorBoard reads from a directory, as JSON: tag to [step, value] pairs."""

import json
import sys

from tensorboard.backend.event_processing.event_accumulator import (  # type: ignore[import-untyped]
    EventAccumulator,
)


def main() -> None:
    events = EventAccumulator(sys.argv[1]).Reload()
    scalars = {
        tag: [[event.step, event.value] for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }
    print(json.dumps(scalars))


if __name__ == "__main__":
    main()
