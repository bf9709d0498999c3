"""Main loops and their shared parts. Each template writes the text of a TileLang program."""
