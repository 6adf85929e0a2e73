"""The commands: arguments and console output only. Heavy imports wait until a command runs."""
