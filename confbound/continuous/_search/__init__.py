"""The search for better params. Nothing here is trusted, since a judge tests every candidate."""
