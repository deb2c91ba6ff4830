"""Our cost per step against the peers'. docs/performance.md gives the method."""
