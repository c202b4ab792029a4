"""What can keep a run from taking its steps as it was meant to."""

import enum


class Setback(enum.Enum):
    """Why a run does not show that its batch fits."""

    OUT_OF_MEMORY = "ran out of memory"
    ERROR = "ended with an error"
    NO_STEP = "took no step"
    NO_GROWTH = "took no more memory than a smaller one"
    HOST_MEMORY = "was stopped before it filled the host's memory"
