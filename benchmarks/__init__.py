"""Speed and tightness, each as a ratio to a peer in the same run. See docs/performance.md."""
