"""The release's number, which holds in a checkout too. A test keeps it equal to pyproject's."""

VERSION = "0.2.0"
