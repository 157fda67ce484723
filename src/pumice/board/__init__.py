"""Tools that examine a board: its set-up, its speed, and what it makes of recorded programs."""
