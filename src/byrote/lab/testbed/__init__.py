"""The testbed builder: a captioned dataset with duplicates, a pipeline trained on it, and its labels."""
