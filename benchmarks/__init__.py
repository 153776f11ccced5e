"""Speed and tightness beside peers, for docs/performance.md and docs/results.md."""
