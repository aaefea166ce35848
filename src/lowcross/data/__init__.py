"""From files and frames to encoded rows: one path for small and large tables, training and scoring."""
