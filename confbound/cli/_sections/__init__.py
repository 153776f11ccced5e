"""The sections of a report that several kinds of source fill in the same way."""
