"""The independent random streams of a checkpoint's samples. Those of TRIGGER have the bare trigger as their prompt."""

SCREENING, CONFIRMATION, TRIGGER = range(3)
