"""Lists as people type and paste them. These are imported late, as their library would slow every start."""
