"""Safe updates: the ascent on a certificate, one update, and the loop over updates."""
