"""The programs that we are compared with."""
