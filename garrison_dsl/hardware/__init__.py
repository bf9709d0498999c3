"""Hardware as data: one frozen row for each instruction and each target."""
