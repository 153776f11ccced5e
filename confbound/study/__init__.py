"""Tools built on the bounds: ranking alternatives, measuring tightness, hunting violations."""
