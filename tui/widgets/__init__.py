"""What the screens are built from: pages, background jobs, pacing and language."""
